"""Scoring a reply again as if the engine had prepared its images in another way."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from parity.engines.transcripts.spelling import LeftOut
from parity.explain.replies.fitting import closeness, likelihood
from parity.explain.replies.judged import JudgedReply
from parity.judge.constants import FALSE_ALARMS
from parity.judge.noise import drift_of
from parity.judge.replies.evidence import ReplyEvidence
from parity.judge.replies.leaning import lean
from parity.judge.replies.scored import ScoredReply
from parity.reference.images.passes import IdsWithImages, Variants
from parity.reference.images.variants import ALSO_RIGHT, ROUNDED_DOWN
from parity.reference.transcripts.scorer import Scorer, TokenizedReply
from parity.reference.transcripts.suspects import Suspect

_AS_PROMPTED = Suspect("image-input", "")
"""It changes nothing, and keeps the pass from counting toward the noise."""
_QUIET_LOUDNESS, _QUIET_EVIDENCE = 1.4, 2


@dataclass(frozen=True)
class ImageTrial:
    """A reply to images, scored under the variants that its prompt has."""

    reply: TokenizedReply
    scored: ScoredReply
    tried: dict[tuple[object, ...], ScoredReply] = field(default_factory=dict)
    """The scores that the same reply has had, by its prompt and its pixels."""

    @cached_property
    def judged(self) -> JudgedReply:
        return JudgedReply(self.reply, ReplyEvidence(FALSE_ALARMS).add(self.scored))

    @property
    def ids(self) -> IdsWithImages:
        assert isinstance(self.reply.prompt.ids, IdsWithImages)
        return self.reply.prompt.ids

    @cached_property
    def listed(self) -> int:
        """How many positions have log-probabilities."""
        return int((~np.isnan(self.judged.weighed.errors)).sum())

    @cached_property
    def drift(self) -> float:
        return drift_of(self.judged.weighed.errors) if self.listed else 0

    @property
    def loudness(self) -> float:
        """The errors of its log-probabilities, as a multiple of the noise."""
        return self.drift / float(self.scored.rounding.level.max())

    @cached_property
    def fit(self) -> float:
        return float((likelihood(self.scored) + closeness(self.scored))[self.scored.judged].sum())

    @cached_property
    def is_quiet(self) -> bool:
        """Whether nothing is left to explain."""
        is_close = self.loudness <= _QUIET_LOUDNESS and self.judged.weighed.evidence < _QUIET_EVIDENCE
        return is_close and not self.judged.has_wrong_prompt

    def under(self, scorer: Scorer, variants: Variants, *, needs_count: bool = False) -> "ImageTrial":
        """Return this same trial if the variants change nothing, or with `needs_count` if their prompt is wrong."""
        try:
            prompt = scorer.prompter.of_transcript(self.reply.transcript, variants)
        except LeftOut:  # an engine with these variants could not have answered
            return self
        reply = replace(self.reply, prompt=prompt)
        if prompt.ids == self.ids or (needs_count and replace(self.judged, reply=reply).has_wrong_prompt):
            return self
        self.tried[_key(self.reply)] = self.scored
        if _key(reply) not in self.tried:
            [scored] = scorer.scored([reply], _AS_PROMPTED)
            kept = {name: getattr(self.scored, name) for name in ("rounding", "repeated", "judged")}
            self.tried[_key(reply)] = replace(scored, **kept)
        return ImageTrial(reply, self.tried[_key(reply)], self.tried)

    def evidence_of(self, scorer: Scorer, fault: Variants) -> tuple[float, float]:
        """Return the evidence for a fault and that against it, in nats."""
        if (faulty := self.under(scorer, (*self.ids.images.variants, *fault))) is self:
            return 0, 0
        if self.listed:
            return lean(self.scored, faulty.scored)
        chances = scorer.chances_under(replace(_AS_PROMPTED, reprompt=lambda *_: faulty.ids), self.reply, self.scored)
        nats = float(self.judged.weighed.band.weigh(chances, 1)[0].sum())
        return nats, -nats


def _key(reply: TokenizedReply) -> tuple[object, ...]:
    return reply.prompt.images_digest, *reply.prompt.ids


def likeliest_reading(scorer: Scorer, reply: TokenizedReply, scored: ScoredReply) -> tuple[TokenizedReply, ScoredReply]:
    """Return the reply under the one of the right ways to read its images that fits it best."""
    best = ImageTrial(reply, scored)
    for reading in ALSO_RIGHT:
        if best.judged.has_wrong_prompt or not (best.is_quiet if best.listed else reading is ROUNDED_DOWN):
            other = best.under(scorer, (*best.ids.images.variants, reading), needs_count=True)
            is_better = other.fit > best.fit + max(_QUIET_EVIDENCE, best.listed) or best.judged.has_wrong_prompt
            best = other if is_better else best
    return best.reply, best.scored
