"""Naming what is wrong with an engine's images. Real engines have several faults at once, so they are added in turn."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from parity.engines.transcripts.images import data_uri, image_urls
from parity.explain.images.trials import ImageTrial
from parity.explain.replies.fitting import CLEAR_GAIN
from parity.explain.replies.judged import JudgedReply
from parity.explain.replies.naming import NamedFault
from parity.judge.constants import FALSE_ALARMS
from parity.judge.replies.evidence import ReplyEvidence
from parity.judge.replies.leaning import signed_errors
from parity.judge.replies.scored import ScoredReply
from parity.reference.images.passes import ImageVariant, Variants, varied
from parity.reference.images.variants import ALSO_RIGHT, image_faults, normalization, stale
from parity.reference.transcripts.scorer import Scorer
from parity.reference.transcripts.suspects import PROMPT_SUSPECTS
from parity.store.host.console import step
from parity.store.host.words import count
from parity.store.records.judgement import Cause, Picture
from parity.store.records.oracle import Floats

_MOST_FAULTS, _FINALISTS, _MOST_REPLIES = 5, 3, 4
_DECISIVE = 3
"""Where a fault makes the errors so many times smaller, and leaves only noise, no other needs to be tried."""
_LEFT_UNEXPLAINED = 0.1
_FITTING_STEPS, _NUDGE, _LONGEST_MOVE = 8, 0.004, 0.3
_WRONG_LENGTH = "the number or the place of the image tokens is wrong"
_ALL_CHANNELS_ALIKE = np.kron(np.eye(2), np.ones(3))


def _with_variant(variants: Variants, new: ImageVariant) -> Variants:
    return (*(each for each in variants if each.kind != new.kind), new)


def stale_variant(replies: list[ImageTrial]) -> ImageVariant:
    """Return the fault under which each of these requests gets the images of the first one with its tokens."""
    first: dict[tuple[int, ...], tuple[str, ...]] = {}
    earlier: dict[tuple[str, ...], tuple[str, ...]] = {}
    for reply in (each.reply for each in replies):
        urls = tuple(image_urls(reply.transcript.request.get("messages")))
        earlier.setdefault(urls, first.setdefault(tuple(reply.prompt.ids), urls))
    return stale(earlier)


class ImageFaultSearch:
    def __init__(self, scorer: Scorer, sample: list[ImageTrial]) -> None:
        self._scorer, prompter = scorer, scorer.prompter
        self._settings = prompter.processor.settings
        known = image_faults(self._settings, prompter.image_marker, getattr(prompter.processor.own, "image_token", ""))
        self._suspects = [stale_variant(sample), *known, *ALSO_RIGHT]

    def under(self, trials: list[ImageTrial], variants: Variants) -> list[ImageTrial]:
        return [each.under(self._scorer, variants) for each in trials]

    def extended(self, trials: list[ImageTrial], found: Variants) -> Variants:
        """Add faults to those `found` for as long as they clearly help, and drop those that no longer do."""
        now = self.under(trials, found)
        for _ in range(_MOST_FAULTS):
            if _are_quiet(now):
                break
            options = [(each, self.under(now, each)) for each in self._finalists(now, found)]
            best, after = max(options, key=lambda each: _merit(each[1]), default=(found, now))
            if _merit(now)[0]:  # another fault may drown those that mend a prompt's length, so the commonest is taken
                best, after = next((each for each in options if not _is_better(after, each[1])), (best, after))
            has_stalled = not _is_better(after, now)
            if has_stalled or best[-1].kind == "normalization":
                best = self._fitted(now[:2], found if has_stalled else best)
                after = self.under(now, best)
            if not _is_better(after, now):
                break
            found, now = best, after
        for variant in found if len(found) > 1 else ():
            fewer = tuple(each for each in found if each is not variant)
            if not _is_better(now, without := self.under(now, fewer)):
                found, now = fewer, without
        return found

    def _finalists(self, trials: list[ImageTrial], found: Variants) -> list[Variants]:
        """Try every suspect on the worst reply, and return the best few, the commonest first."""
        worst, fits = max(trials, key=_badness), {}
        for variants in (_with_variant(found, each) for each in self._suspects):
            trial = worst.under(self._scorer, variants, needs_count=True)
            if trial is not worst:
                if trial.is_quiet and worst.drift > _DECISIVE * trial.drift:
                    return [variants]
                fits[variants] = trial.fit
        best = sorted(fits, key=lambda each: -fits[each])[:_FINALISTS]
        return [each for each in fits if each in best]

    def _fitted(self, trials: list[ImageTrial], found: Variants) -> Variants:
        """Fit the mean and the deviation by Gauss-Newton steps: first alike for all channels, and then for each."""
        settings = self._settings
        trials = start = self.under(trials, found)
        if not (getattr(settings, "do_normalize", False) and all(each.listed for each in trials)) or _merit(trials)[0]:
            return found
        usual = {"image_mean": settings.image_mean, "image_std": settings.image_std}
        point = _point_of(**varied(tuple(each for each in found if each.kind == "normalization"), "options", usual))

        def at(values: Floats) -> Variants:
            return _with_variant(found, normalization(settings, values[:3], np.exp(values[3:])))

        def errors(some: list[ImageTrial]) -> Floats:
            return np.concatenate([signed_errors(each.scored) for each in some])

        for axes in (_ALL_CHANNELS_ALIKE, np.eye(6)):
            for _ in range(_FITTING_STEPS):
                if _are_quiet(trials):
                    break
                slopes = [errors(self.under(trials, at(point + _NUDGE * axis))) - errors(trials) for axis in axes]
                move = np.linalg.lstsq(np.transpose(slopes) / _NUDGE, -errors(trials), rcond=1e-3)[0] @ axes
                move /= max(np.abs(move).max() / _LONGEST_MOVE, 1)
                enough = 0.9 * np.linalg.norm(errors(trials))
                tried = ((each, self.under(trials, at(each))) for each in (point + move, point + move / 3))
                if not (closer := next((each for each in tried if np.linalg.norm(errors(each[1])) < enough), None)):
                    break
                point, trials = closer
        if trials is start:
            return found
        right = _point_of(**usual)
        for simpler in (np.concatenate([point[:3], right[3:]]), np.concatenate([right[:3], point[3:]])):
            if not _is_better(trials, self.under(trials, at(simpler))):
                return at(simpler)
        return at(point)


def _point_of(image_mean: Any, image_std: Any) -> Floats:
    return np.concatenate([np.broadcast_to(image_mean, 3), np.log(np.broadcast_to(image_std, 3))])


def _are_quiet(trials: list[ImageTrial]) -> bool:
    return all(each.is_quiet for each in trials)


def _badness(trial: ImageTrial) -> tuple[bool, float, float]:
    return trial.judged.has_wrong_prompt, trial.loudness, trial.judged.weighed.evidence


def _merit(trials: list[ImageTrial]) -> tuple[int, float]:
    """The right length of a prompt comes before any score."""
    return -sum(each.judged.has_wrong_prompt for each in trials), sum(each.fit for each in trials)


def _is_better(after: list[ImageTrial], before: list[ImageTrial]) -> bool:
    """A clear gain takes at least a fifth off the errors of the log-probabilities that it changes.

    Without those, a few tokens may be all the evidence, and then it is enough to account for every one of them.
    """
    if not any(each.listed for each in before) and _are_quiet(after) and not _are_quiet(before):
        return True
    listed = sum(new.listed for new, old in zip(after, before, strict=True) if new.ids != old.ids)
    lengths, fit = _merit(before)
    return _merit(after) > (lengths, fit + max(CLEAR_GAIN, listed))


def _drift(trials: list[ImageTrial]) -> float:
    return math.sqrt(sum(each.listed * each.drift**2 for each in trials) / max(sum(each.listed for each in trials), 1))


def _accounts_for(before: list[ImageTrial], after: list[ImageTrial]) -> bool:
    evidence = ReplyEvidence(FALSE_ALARMS)
    for each in after:
        evidence.add(each.scored)
    is_small = _drift(after) < _LEFT_UNEXPLAINED * _drift(before)
    return not _merit(after)[0] and (is_small or not evidence.has_failed)


def _are_alike(one: ScoredReply, other: ScoredReply) -> bool:
    if one.ids != other.ids or np.isnan(one.listed).all():
        return False
    return bool(np.allclose(one.listed[:, 0], other.listed[:, 0], rtol=0, atol=1e-4, equal_nan=True))


def name_image_fault(scorer: Scorer, sample: list[ImageTrial], plain: int = 0, favoured: Variants = ()) -> NamedFault:
    """Name the cause of replies to images, which are in the order of their requests. It is `unknown` if none fits.

    The first `plain` ones are to plain colours, whose faults are found first. The `favoured` have evidence already.
    """
    if plain == 2 and not sample[0].is_quiet and _are_alike(sample[0].scored, sample[1].scored):
        summary = "the image makes no difference: it never reaches the model, or a cache ignores it"
        cause = Cause("image-input", summary, "one text with two different images gets the same log-probabilities")
        return NamedFault(cause, pictures=_pictures(scorer, sample[:1], sample[:1]))
    search, found, named = ImageFaultSearch(scorer, sample), favoured, None
    before: list[ImageTrial] = []
    with step("trying faults of the images on the reference"):
        for group in filter(None, (sample[:plain], sorted(sample[plain:], key=_badness)[-_MOST_REPLIES:])):
            before = before + group
            found = search.extended(before, found)
            after, faults = search.under(before, found), [each for each in found if each not in ALSO_RIGHT]
            if not (is_explained := _accounts_for(before, after)):
                break
            if faults and (favoured or _is_better(after, before)):
                named = NamedFault(_cause(faults, before, after), pictures=_pictures(scorer, before, after))
    if named:
        more = "" if is_explained else ". That is for plain colours, and more is wrong with other images"
        return replace(named, cause=replace(named.cause, evidence=named.cause.evidence + more))
    nearest = faults if _drift(after) < _drift(before) / 2 else []
    return NamedFault(_unexplained(before, nearest), pictures=_pictures(scorer, before, before))


def name_either_fault(scorer: Scorer, sample: list[JudgedReply], of_text: Callable[[], NamedFault]) -> NamedFault:
    """Name the cause where every wrong reply is to an image, and nothing shows that the text alone would be right."""
    with_images = {id(each): each for each in sample if each.reply.prompt.images_digest}.values()
    named = name_image_fault(scorer, [ImageTrial(each.reply, each.scored) for each in with_images])
    if named.cause.summary == _WRONG_LENGTH:
        other = of_text()
        return other if any(other.cause.summary == each.words for each in PROMPT_SUSPECTS) else named
    if named.cause.cause == "unknown":
        return replace(of_text(), pictures=named.pictures)
    return named


def _cause(faults: list[ImageVariant], before: list[ImageTrial], after: list[ImageTrial]) -> Cause:
    tokens = count(sum(len(each.reply) for each in before), "token")
    if _drift(before):
        evidence = f"the log-probabilities of {tokens} are {_drift(before):.2g} nats off, and {_drift(after):.2g}"
    else:
        evidence = f"{tokens} are 10^{(_merit(after)[1] - _merit(before)[1]) / math.log(10):.0f} times as likely"
    evidence += " once the reference does the same"
    if wrong := next((each for each in before if each.judged.has_wrong_prompt), None):
        evidence += f". That also explains why {_lengths(wrong)}"
    return Cause("image-input", "; ".join(each.words for each in faults), evidence)


def _lengths(trial: ImageTrial) -> str:
    shown = trial.reply.transcript
    counted = len(shown.prompt_ids or ()) or shown.prompt_count or 0
    return f"the server's prompt has {count(counted, 'token')}, and the model's own has {len(trial.ids):,}"


def _unexplained(trials: list[ImageTrial], nearest: list[ImageVariant]) -> Cause:
    hint = f". The nearest is that {'; '.join(each.words for each in nearest)}" * bool(nearest)
    if wrong := next((each for each in trials if each.judged.has_wrong_prompt), None):
        return Cause("image-input", _WRONG_LENGTH, _lengths(wrong) + hint, wrong.reply.transcript.where)
    evidence = f"their log-probabilities are {_drift(trials):.2g} nats off, and " * bool(_drift(trials))
    evidence += "no known fault of the input accounts for them, so the vision tower or its weights may be wrong"
    return Cause("unknown", "the replies to images are not the model's", evidence + hint)


def _pictures(scorer: Scorer, before: list[ImageTrial], after: list[ImageTrial]) -> list[Picture]:
    """Return the worst reply's images as the model should see them, and as they fit the engine if that differs."""

    def worth(pair: tuple[ImageTrial, ImageTrial]) -> tuple[bool, float]:
        return pair[0].ids.images.digest != pair[1].ids.images.digest, -pair[0].fit

    right, fitting = max(zip(before, after, strict=True), key=worth)
    views = {f"What the model should see in {right.reply.transcript.where}": right.ids.images}
    if fitting.ids.images.digest != right.ids.images.digest:
        views["What fits the engine's reply"] = fitting.ids.images
    pictures = {caption: scorer.prompter.processor.picture(images) for caption, images in views.items()}
    return [Picture(caption, data_uri(image)) for caption, image in pictures.items() if image]
