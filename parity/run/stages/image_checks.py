"""Sending drawn images and the user's own, until a fault shows or the usual ones are ruled out."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from msgspec import structs

from parity.engines.transcripts.client import ChatCall
from parity.engines.transcripts.images import image_urls
from parity.engines.transcripts.transcript import Body, Transcript
from parity.errors import CannotRun, EngineFailure
from parity.explain.images.naming import name_image_fault, stale_variant
from parity.explain.images.trials import ImageTrial, with_variant
from parity.explain.replies.naming import JudgedReply
from parity.explain.replies.reproducer import ScriptPlan, greedy_step, plans_for
from parity.judge.replies.leaning import lean
from parity.reference.images import variants
from parity.reference.images.drawn import DETAIL, ONE_COLOUR, TWO_IMAGES, DrawnImages
from parity.reference.images.passes import ImageVariant
from parity.reference.transcripts.suspects import Suspect
from parity.run.stages.session import NoRoute, Session, StageOutcome
from parity.store.host.console import step
from parity.store.records.judgement import CaughtFault, Stage

_SUSPICIOUS, _RULED_OUT, _MOST_REPEATS = 1, math.log(100), 8
_CONTROL, _STALE = "swapped colour channels", "a cache that ignores the image"
_CLOSE_FILTERS = ("a bilinear filter", "a bicubic filter", "a Lanczos filter", "a bicubic filter without antialiasing")
_ABOUT_LIMITS = re.compile(r"context|too long|too large|longer than|max_model_len|HTTP (413|429|503)", re.IGNORECASE)
_NO_IMAGES = re.compile(r"(image|vision|modal).*not supported|not support.*(image|vision|modal)", re.IGNORECASE)


class ImageChecks:
    """Besides the auditor's judging, each reply is weighed against the faults that rounding could hide."""

    def __init__(self, session: Session, greedy: Body) -> None:
        self._greedy = greedy
        self._session, self._auditor, prompter = session, session.auditor(1 / 3), session.scorer.prompter
        self._drawn = DrawnImages(session.draw, lambda turns: len(prompter.prompt({"messages": turns}).ids))
        self._replies: list[JudgedReply] = []
        self._sent = Counter[str]()
        self._rivals = _rivals(prompter.processor.settings)
        self._for: dict[str, float] = dict.fromkeys([_STALE, *self._rivals], 0)
        self._against = dict(self._for)
        self._limit = -math.log(session.chance / 3 / len(self._for))

    @property
    def _has_failed(self) -> bool:
        return self._auditor.has_failed or max(self._for.values()) > self._limit

    def run(self, own: dict[str, Body]) -> StageOutcome:
        doubtful = []
        for kind in self._drawn.kinds:
            if self._try(kind):
                doubtful.append(kind)
            # A fault of the colours or the tokens would hide that of resizing, which a user wants to know as well.
            if self._has_failed and kind != ONE_COLOUR:
                return self._failure()
        for _ in range(_MOST_REPEATS):
            is_short = self._auditor.evidence.tokens_to_conclude()
            if self._has_failed or not (doubtful or is_short):
                break
            kind = doubtful.pop(0) if doubtful else DETAIL
            doubtful += [kind] * self._try(kind)
        for where, request in own.items():
            if not self._has_failed:
                self._replies += self._auditor.judge([self._ask(where, request, may_refuse=False)])
        return self._failure() if self._has_failed else StageOutcome(self._result())

    def _try(self, kind: str) -> bool:
        """Send new images of a kind, one at a time, and return whether their replies leave a doubt."""
        is_doubtful = False
        with step(f"trying {kind}"):
            for messages in self._drawn.kinds[kind]():
                self._sent[kind] += 1
                where = f"prompt {self._sent.total()}, with {kind}"
                transcript = self._ask(where, {"messages": messages}, may_refuse=kind == TWO_IMAGES)
                for judged in self._auditor.judge([transcript]):
                    self._replies.append(judged)
                    is_doubtful |= max([judged.weighed.evidence, *self._weigh_rivals(judged)]) > _SUSPICIOUS
        return is_doubtful

    def _ask(self, where: str, request: Body, *, may_refuse: bool) -> Transcript:
        session, is_first = self._session, self._sent.total() == 1
        try:
            [transcript] = session.transcripts({where: self._greedy | request})
        except EngineFailure as failure:
            if is_first and failure.code == "server-error" and _NO_IMAGES.search(str(failure)):
                raise NoRoute(f"the server takes no images ({failure})") from None
            raise
        if not (refusal := transcript.left_out) or may_refuse:
            return transcript
        if is_first and not (session.engine.served.takes_images or _ABOUT_LIMITS.search(refusal)):
            raise NoRoute(f"the server takes no images ({refusal})")
        raise CannotRun(f"the model takes {where}, but {refusal}.")

    def _weigh_rivals(self, judged: JudgedReply) -> Iterator[float]:
        """Add the reply's evidence for each rival that is still in doubt, and yield it."""
        scorer, usual = self._session.scorer, ImageTrial(judged.reply, judged.scored)
        is_costly = judged.reply.cost > 2 * max(each.reply.cost for each in self._replies[:3])
        for name, rival in ({_STALE: stale_variant(self._replies)} | self._rivals).items():
            if self._has_failed or self._against[name] > _RULED_OUT or (is_costly and rival.step == "resizing"):
                continue
            faulty = usual.under(scorer, with_variant(usual.ids.images.variants, rival))
            if faulty is usual:
                continue
            if usual.listed:
                towards, away = lean(usual.scored, faulty.scored)
            else:
                suspect = Suspect("image-input", name, partial(_given, faulty.ids))
                chances = scorer.chances_under(suspect, judged.reply, judged.scored)
                towards = float(judged.weighed.band.weigh(chances, 1)[0].sum())
                away = -towards
            self._for[name] += towards
            self._against[name] += away
            yield towards

    def _result(self) -> Stage:
        stage, replies = self._auditor.stage(), [each.reply for each in self._replies]
        caught = [name for name, nats in self._against.items() if nats > _RULED_OUT]
        if stage.verdict == "pass" and _CONTROL not in caught:
            return structs.replace(
                stage, verdict="not-run", summary=f"the replies would not even have shown {_CONTROL}"
            )
        caught += ["an image token more or less"] * any(each.transcript.prompt_count for each in replies)
        readings = {
            each.words for one in self._replies for each in ImageTrial(one.reply, one.scored).ids.images.variants
        }
        notes = [each for each in stage.notes if " replies: " in each]
        notes += [f"{words}, which is allowed" for words in sorted(readings)]
        would_catch = [CaughtFault("image-input", name) for name in caught if stage.verdict == "pass"]
        return structs.replace(stage, notes=notes, would_catch=would_catch, figures=stage.figures | self._figures())

    def _figures(self) -> dict[str, int]:
        replies = [each.reply for each in self._replies]
        images = sum(len(image_urls(each.transcript.request["messages"])) for each in replies)
        return {"images": images, "prompt_tokens": sum(len(each.prompt.ids) for each in replies)}

    def _failure(self) -> StageOutcome:
        leader = max(self._for, key=self._for.__getitem__)
        rivals = {_STALE: stale_variant(self._replies)} | self._rivals
        favoured = () if self._auditor.has_failed else (rivals[leader],)
        fault = name_image_fault(self._session.scorer, self._replies, self._replies[:2], favoured)
        stage = self._auditor.stage(fault)
        return StageOutcome(structs.replace(stage, figures=stage.figures | self._figures()), self._plans)

    def _plans(self) -> Iterator[ScriptPlan]:
        """A cache's fault shows on a new server only after the request that fills the cache."""
        scorer, wrong = self._session.scorer, self._auditor.wrongly_prompted + self._auditor.worst
        # The script knows only the usual way to read an image, and another is right too.
        wrong = [each for each in wrong if not ImageTrial(each.reply, each.scored).ids.images.variants]
        yield ScriptPlan([greedy_step(scorer, ChatCall(each.reply.transcript.request)) for each in self._replies[:2]])
        yield from plans_for(scorer, wrong, [], None)


def _given(ids: list[int], *_: object) -> list[int]:
    return ids


def _rivals(settings: object) -> dict[str, ImageVariant]:
    filters = variants.filters(getattr(settings, "resample", None))
    return {
        _CONTROL: variants.channel_order("BGR"),
        **{name: filters[name] for name in _CLOSE_FILTERS if name in filters},
        "tiles in reverse order": variants.TILES_REVERSED,
        "tiles column by column": variants.TILES_BY_COLUMNS,
        "images in reverse order": variants.IMAGES_REVERSED,
        "the positions of text for an image": variants.IMAGE_AS_TEXT,
    }
