"""Sending drawn images and the user's own, until a fault shows or the usual ones are ruled out."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from msgspec import structs

from parity.engines.transcripts.client import ChatCall
from parity.engines.transcripts.images import image_urls
from parity.engines.transcripts.transcript import Body, Transcript
from parity.errors import CannotRun, EngineFailure
from parity.explain.images.naming import ImageFaultSearch, name_image_fault, stale_variant
from parity.explain.images.trials import ImageTrial
from parity.explain.replies.reproducer import ScriptPlan, greedy_step, plans_for
from parity.reference.images.drawn import DETAIL, ONE_COLOUR, TWO_IMAGES, DrawnImages
from parity.reference.images.passes import Variants
from parity.reference.images.variants import ALSO_RIGHT, CHANNELS_SWAPPED, rivals
from parity.run.stages.session import NoRoute, Session, StageOutcome
from parity.store.host.console import step
from parity.store.records.judgement import CaughtFault, Stage

_SUSPICIOUS, _RULED_OUT = 1, math.log(100)
_MOST_REPEATS = 8
_WORTH_A_SEARCH = 2.5
"""Errors of so many times the noise are no proof, so the fault that fits them is tried on new images."""
_STALE, _SUSPECTED = "a cache that ignores the image", "the suspected fault"
_TOO_LONG = re.compile(r"context|too long|too large|longer than|max_model_len|HTTP 413", re.IGNORECASE)
_BUSY = re.compile(r"HTTP (429|503)")
_NO_IMAGES = re.compile(r"(image|vision|modal).*not supported|not support.*(image|vision|modal)", re.IGNORECASE)


class ImageChecks:
    """Besides the auditor's judging, each reply is weighed against rivals: faults that rounding could hide."""

    def __init__(self, session: Session, greedy: Body) -> None:
        self._session, self._greedy, self._auditor = session, greedy, session.auditor(1 / 3)
        prompter = session.scorer.prompter
        self._drawn = DrawnImages(session.draw, lambda turns: len(prompter.prompt({"messages": turns}).ids))
        self._replies: list[ImageTrial] = []
        self._kinds: dict[str, str] = {}
        """The kind of each drawn image that has been sent, by the words that name its prompt."""
        self._doubtful: list[str] = []
        """The kinds of image to send again."""
        self._rivals: dict[str, Variants] = {
            name: (each,) for name, each in rivals(prompter.processor.settings).items()
        }
        self._for, self._against = defaultdict[str, float](float), defaultdict[str, float](float)
        self._limit = -math.log(session.chance / 3 / (len(self._rivals) + 2))

    @property
    def _has_failed(self) -> bool:
        return self._auditor.has_failed or max(self._for.values(), default=0) > self._limit

    def run(self, own: dict[str, Body]) -> StageOutcome:
        # The first two go together: one measures the noise of resizing, and the other shows faults in spite of it.
        self._try(ONE_COLOUR, DETAIL)
        for kind in list(self._drawn.kinds)[2:]:
            self._try(kind)
        self._suspect_a_fault()
        for _ in range(_MOST_REPEATS):
            # Tokens alone say little of a filter, and some more images may rule one out.
            filters = (self._against[name] for name, rival in self._rivals.items() if rival[0].kind == "filter")
            is_blunt = not self._auditor.evidence.with_logprobs and max(filters) <= _RULED_OUT
            if self._doubtful or is_blunt or self._auditor.evidence.tokens_to_conclude():
                self._try(self._doubtful.pop(0) if self._doubtful else DETAIL)
        for where, request in own.items():
            if not (self._has_failed or self._judge([self._ask(where, request)])):
                raise CannotRun(f"{where} cannot be judged: {list(self._auditor.replies_left_out)[-1]}.")
        return self._failure() if self._has_failed else StageOutcome(self._result())

    def _try(self, *kinds: str) -> None:
        """Send new images of some kinds, one request at a time."""
        if self._has_failed:
            return
        with step(f"trying {' and '.join(kinds)}"):
            transcripts = []
            for kind in kinds:
                for messages in self._drawn.kinds[kind]():
                    where = f"prompt {len(self._kinds) + 1} ({kind})"
                    self._kinds[where] = kind
                    transcripts.append(self._ask(where, {"messages": messages}))
            for trial in self._judge(transcripts):
                evidence = max([trial.judged.weighed.evidence, *self._weigh_rivals(trial)])
                if evidence > _SUSPICIOUS and self._kind_of(trial) not in self._doubtful:
                    self._doubtful.append(self._kind_of(trial))

    def _kind_of(self, trial: ImageTrial) -> str:
        return self._kinds.get(trial.reply.transcript.where, "")

    def _judge(self, transcripts: list[Transcript]) -> list[ImageTrial]:
        trials = [ImageTrial(each.reply, each.scored) for each in self._auditor.judge(transcripts)]
        self._replies += trials
        return trials

    def _ask(self, where: str, request: Body) -> Transcript:
        """A server may limit the length of a prompt, and the number of its images."""
        session, is_first = self._session, len(self._kinds) == 1
        try:
            [transcript] = session.transcripts({where: self._greedy | request})
        except EngineFailure as failure:
            if is_first and failure.code == "server-error" and _NO_IMAGES.search(str(failure)):
                raise NoRoute(f"the server takes no images ({failure})") from None
            raise
        if not (refusal := transcript.left_out) or self._kinds.get(where) == TWO_IMAGES:
            return transcript
        if _TOO_LONG.search(refusal):
            if self._replies:
                return transcript
        elif is_first and not (session.engine.served.takes_images or _BUSY.search(refusal)):
            raise NoRoute(f"the server takes no images ({refusal})")
        raise CannotRun(f"the model takes {where}, but {refusal}.")

    def _weigh_rivals(self, trial: ImageTrial) -> Iterator[float]:
        """Add the reply's evidence for each rival that is still in doubt, and yield it."""
        is_costly = trial.reply.cost > 2 * max(each.reply.cost for each in self._replies[:3])
        self._rivals[_STALE] = (stale_variant(self._replies),)
        for name, rival in self._rivals.items():
            is_worth_it = not is_costly or rival[0].step == "tiles" or self._for[name] > _SUSPICIOUS
            if is_worth_it and not self._has_failed and self._against[name] <= _RULED_OUT:
                towards, away = trial.evidence_of(self._session.scorer, rival)
                self._for[name] += towards
                self._against[name] += away
                yield towards

    def _suspect_a_fault(self) -> None:
        loud = [each for each in self._replies if each.loudness > _WORTH_A_SEARCH]
        if self._has_failed or not loud:
            return
        with step("looking for a fault that fits the errors"):
            found = ImageFaultSearch(self._session.scorer, self._replies).extended(loud[:2], ())
        if faults := tuple(each for each in found if each not in ALSO_RIGHT):
            self._rivals[_SUSPECTED] = faults
            self._doubtful = list(dict.fromkeys([*map(self._kind_of, loud), *self._doubtful]))

    def _result(self) -> Stage:
        stage = self._auditor.stage()
        caught = [name for name, nats in self._against.items() if nats > _RULED_OUT and name != _SUSPECTED]
        if stage.verdict == "pass" and CHANNELS_SWAPPED not in caught:
            stage = structs.replace(stage, verdict="not-run", summary=f"not even {CHANNELS_SWAPPED} would have shown")
        elif stage.verdict == "pass" and (likely := [name for name in self._for if self._for[name] > _RULED_OUT]):
            words = "; ".join(each.words for each in self._rivals[likely[0]])
            stage = structs.replace(stage, verdict="not-run", summary=f"it seems that {words}, but not beyond doubt")
        caught += ["an image token more or less"] * any(each.reply.transcript.prompt_count for each in self._replies)
        readings = {each.words for trial in self._replies for each in trial.ids.images.variants}
        notes = self._auditor.skipped()
        notes += [f"{words}, which is allowed" for words in sorted(readings)]
        would_catch = [CaughtFault("image-input", name) for name in caught if stage.verdict == "pass"]
        return structs.replace(stage, notes=notes, would_catch=would_catch, figures=stage.figures | self._figures())

    def _figures(self) -> dict[str, int]:
        images = sum(len(image_urls(each.reply.transcript.request["messages"])) for each in self._replies)
        return {"images": images, "prompt_tokens": sum(len(each.ids) for each in self._replies)}

    def _failure(self) -> StageOutcome:
        favoured = () if self._auditor.has_failed else self._rivals[max(self._for, key=self._for.__getitem__)]
        plain = sum(self._kind_of(each) == ONE_COLOUR for each in self._replies[:2])
        stage = self._auditor.stage(name_image_fault(self._session.scorer, self._replies, plain, favoured))
        return StageOutcome(structs.replace(stage, figures=stage.figures | self._figures()), self._plans)

    def _plans(self) -> Iterator[ScriptPlan]:
        """A cache's fault shows on a new server only after the request that fills the cache."""
        scorer = self._session.scorer
        yield ScriptPlan([greedy_step(scorer, ChatCall(each.reply.transcript.request)) for each in self._replies[:2]])
        # A script knows only the usual one of the right ways to read an image.
        usual = [each.judged for each in self._replies if not each.ids.images.variants]
        yield from plans_for(scorer, sorted(usual, key=lambda each: -each.weighed.evidence)[:3], [], None)
