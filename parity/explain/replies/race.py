"""Trying many suspects on a few replies, and the better half of them on twice as many, until one is left."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.explain.replies.fitting import CLEAR_GAIN, gain_of
from parity.explain.replies.judged import JudgedReply
from parity.judge.known_faults import LOGIT_SCALE, ROPE_THETA
from parity.judge.replies.scored import ScoredReply
from parity.reference.transcripts.scorer import Scorer
from parity.reference.transcripts.suspects import MODEL_SUSPECTS, PROMPT_SUSPECTS, Suspect, truncations
from parity.store.records.oracle import Floats

LONG_PROMPT = 512
_FIRST_ROUND, _LEAST_TO_WIN = 100, 800
"""In tokens."""
_HOPELESS, DECISIVE = 10, 20
"""In nats: how far behind the leader a suspect drops out, and how far ahead it has won."""


class SuspectRace:
    """The sample has its worst replies first."""

    def __init__(self, scorer: Scorer, sample: Sequence[JudgedReply]) -> None:
        self._scorer, self._sample = scorer, sample
        self._rescored: dict[Suspect, list[ScoredReply]] = defaultdict(list)
        self._gains: dict[Suspect, float] = defaultdict(float)

    def winner(self, to_beat: Floats, favoured: Sequence[Suspect]) -> tuple[Suspect | None, list[ScoredReply], float]:
        """Return the suspect that gains most, the replies that it was tried on as it has them, and that gain.

        `to_beat` has what the best sampler gains on each reply. The `favoured` drop out only when they are hopeless.
        """
        gains, lengths = self._gains, np.cumsum([len(each.reply) for each in self._sample])
        running, end, tokens = self._starters(favoured), 0, _FIRST_ROUND
        while running and end < len(self._sample):
            end = max(int(np.searchsorted(lengths, tokens)), end + 1)
            ranked, by_sampler = self._ranked(running, end), max(to_beat[:end].sum(), 0)
            lead = max(by_sampler, gains[ranked[0]])
            # A constant that is off by another factor than was tried gains only part of what it could.
            hopeful = [each for each in ranked if gains[each] > (lead / 2 if each.constant else lead) - _HOPELESS]
            running = [each for rank, each in enumerate(hopeful) if rank < max(len(ranked) // 2, 1) or each in favoured]
            if len(running) == 1 and gains[running[0]] > by_sampler + DECISIVE and tokens >= _LEAST_TO_WIN:
                break
            tokens *= 2
        if not running:
            return None, [], 0
        best = running[0]
        for power in (1.3, 1.14, 1.07):
            if best.constant and gains[best] > CLEAR_GAIN:
                fault, factor = best.constant
                nearby = [Suspect.of_constant(fault, factor**each) for each in (power, 1 / power)]
                best = self._ranked([best, *nearby], end)[0]
        return best, self._rescored[best], gains[best]

    def _starters(self, favoured: Sequence[Suspect]) -> list[Suspect]:
        sample = self._sample
        wrong = [each for each in sample if each.weighed.evidence >= sample[0].weighed.evidence / 2] or sample
        longest = max(len(each.reply.prompt.ids) for each in wrong)
        has_logprobs = any(not np.isnan(each.weighed.errors).all() for each in sample)
        others = [
            *PROMPT_SUSPECTS,
            *(each for each in MODEL_SUSPECTS if has_logprobs or each.cause != LOGIT_SCALE.cause),
        ]
        if longest > 4 * LONG_PROMPT:  # each pass is dear, so only what matters more with the length is tried
            others = [each for each in others if each.cause == ROPE_THETA.cause][1::2]
        suspects = dict.fromkeys([*truncations(longest), *others, *favoured])
        return [each for each in suspects if any(self._scorer.applies(each, one.reply) for one in sample[:8])]

    def _ranked(self, suspects: list[Suspect], end: int) -> list[Suspect]:
        """Try the suspects on the replies up to `end`, and return them with the best first."""
        for suspect in suspects:
            more = self._sample[len(self._rescored[suspect]) : end]
            changed = {at: each.reply for at, each in enumerate(more) if self._scorer.applies(suspect, each.reply)}
            scored = self._scorer.scored(list(changed.values()), suspect) if changed else []
            by_place = dict(zip(changed, scored, strict=True))
            for at, each in enumerate(more):
                other = replace(by_place.get(at, each.scored), repeated=each.scored.repeated)
                self._rescored[suspect].append(other)
                self._gains[suspect] += gain_of(each.scored, other)
        return sorted(suspects, key=lambda each: -self._gains[each])
