"""The evidence of a fault, as it grows reply by reply, and what a pass would have caught."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from parity.judge.constants import MARGIN
from parity.judge.replies.alternatives import BLURRED, COLDER, HOTTER, JUNK, REPLY_FAULTS, UNCUT, ReplyFault
from parity.judge.replies.band import Band
from parity.judge.replies.logprobs import logprob_errors, logprob_evidence
from parity.judge.replies.scored import GROUPS, SINGLES, Rounding, ScoredReply
from parity.store.records.judgement import CaughtFault
from parity.store.records.oracle import Floats

Bet = tuple[str, float]
"""A fault's name and size."""

_OF_LOGPROBS: list[Bet] = [("sudden-logprobs", 0), ("steady-logprobs", 0)]
_RARE_REPLIES = (0.001, 0.02)
"""Further bets are that these shares of the replies have some fault, and the others none."""
_NAMED = [fault for fault in REPLY_FAULTS if fault.words and fault is not COLDER]
_STRIDE = 4
_MOST_POINTS = 240
_ONE_IN_A_MILLION = 13.8
_LEAST_TOKENS = 128


@dataclass(frozen=True)
class Weighed:
    """One reply with the evidence that it gives by itself."""

    band: Band
    evidence: float
    errors: Floats
    """Those of its log-probabilities."""

    @property
    def is_corrupted(self) -> bool:
        return self.evidence > _ONE_IN_A_MILLION

    @property
    def surprise(self) -> Floats:
        """For each token, the logarithm of N where a correct engine writes it at most once in N times."""
        reply = self.band.reply
        most = np.where(reply.spellings, self.band.most, 0).max(axis=1)
        return np.asarray(-np.log(most) * reply.judged)

    @property
    def impossible(self) -> list[int]:
        return list(np.flatnonzero(self.surprise > _ONE_IN_A_MILLION).tolist())


class ReplyEvidence:
    """The mean over many faults, and over each reply as the one at which the fault begins.

    `rivals` name the faults whose chances take another pass of the reference, and come with some of the replies.
    """

    def __init__(self, chance: float, rivals: Sequence[str] = ()) -> None:
        self.limit = -math.log(chance)
        faults = [(fault.name, size) for fault in REPLY_FAULTS for size in fault.sizes]
        self._bets = [*faults, *_OF_LOGPROBS, *((name, 0.0) for name in rivals)]
        self._growing = np.full(len(self._bets) + len(_RARE_REPLIES), -np.inf)
        self._expected: dict[Bet, float] = defaultdict(float)
        self.totals: dict[Bet, float] = defaultdict(float)
        """Each fault's evidence since the first reply."""
        self.replies = self.tokens = self.with_logprobs = 0
        self.now = self.peak = 0.0
        """The evidence in nats, and the most that it has been."""
        self.curve: list[tuple[int, float]] = []

    @property
    def has_failed(self) -> bool:
        return self.peak > self.limit

    def add(self, reply: ScoredReply, rivals: Mapping[str, Floats] | None = None) -> Weighed:
        """Weigh the next reply. `rivals` has the chances of its columns under some of those faults."""
        band, errors = Band.of(reply), logprob_errors(reply)
        found = dict(zip(_OF_LOGPROBS, logprob_evidence(reply, errors), strict=True))
        faults = {(name, 0.0): chances for name, chances in (rivals or {}).items()}
        for fault in REPLY_FAULTS if reply.sampler.temperature is not None else ():
            made = ((size, fault.chances(band, size)) for size in fault.sizes)
            faults |= {(fault.name, size): chances for size, chances in made if chances is not None}
        for bet, chances in faults.items():
            evidence, expected = band.weigh(chances, _STRIDE)
            found[bet] = float(evidence.sum())
            self._expected[bet] += expected
            self.totals[bet] += found[bet]
        each = np.array([found.get(bet, 0) for bet in self._bets])
        own = float(np.logaddexp.reduce(each) - math.log(len(each)))
        rare = [np.logaddexp(math.log1p(-share), math.log(share) + own) for share in _RARE_REPLIES]
        self.replies += 1
        self.tokens += int((reply.judged & ~reply.repeated).sum())
        self.with_logprobs += int((~np.isnan(errors)).sum())
        self._grow(np.concatenate([each, rare]))
        return Weighed(band, own, errors)

    def _grow(self, evidence: Floats) -> None:
        self._growing = np.logaddexp(self._growing, math.log(_weight(self.replies))) + evidence
        self.now = float(np.logaddexp.reduce(self._growing) - math.log(len(self._growing)))
        self.peak = max(self.peak, self.now)
        if len(self.curve) == _MOST_POINTS:
            self.curve = [max(self.curve[at : at + 2], key=lambda point: point[1]) for at in range(0, _MOST_POINTS, 2)]
        point = (self.tokens, round(max(self.now, 0) / self.limit, 3))
        if len(self.curve) > _MOST_POINTS // 2 and self.tokens - self.curve[-2][0] < self.tokens / _MOST_POINTS:
            point = max(point, self.curve.pop(), key=lambda point: point[1])
        self.curve.append(point)

    def gap_that_fails(self, rounding: Rounding) -> float:
        """Return how many nats beyond its sampler one token of the latest reply must lie to fail the run."""
        needed = self.limit + math.log(len(self._growing) / _weight(self.replies) * JUNK.sizes[-1] * (SINGLES + GROUPS))
        return float(rounding.level.max()) * math.exp(rounding.width * math.sqrt(2 * needed))

    def _share_of_needed(self, fault: ReplyFault, size: float) -> float:
        """Return the evidence that a fault would have given, as a share of what makes sure that it shows."""
        faults = (HOTTER, COLDER) if fault is HOTTER else (fault,)
        expected = min(self._expected[each.name, size] for each in faults)
        return expected / (MARGIN * (self.limit + math.log(len(self._growing))))

    def would_catch(self) -> list[CaughtFault]:
        """Return the slightest size of each fault that would have shown."""
        return slightest(
            [
                _caught(fault, size)
                for fault in _NAMED
                for size in fault.sizes
                if self._share_of_needed(fault, size) >= 1
            ]
        )

    def tokens_to_conclude(self) -> int | None:
        """Return how many more tokens like these it takes to see a gross fault. None if no number would do."""
        share = max(self._share_of_needed(fault, fault.sizes[-1]) for fault in (HOTTER, BLURRED, UNCUT))
        share = min(max(share, self.with_logprobs / _LEAST_TOKENS), self.tokens / _LEAST_TOKENS)
        return None if share <= 0 else max(math.ceil(self.tokens / share) - self.tokens, 0)

    def sharper(self) -> str | None:
        """Say how many more tokens would show the next slighter fault."""
        for fault in (HOTTER, BLURRED):
            shares = {size: self._share_of_needed(fault, size) for size in fault.sizes}
            if slighter := [size for size, share in shares.items() if 0 < share < 1]:
                more = float(f"{self.tokens / shares[slighter[-1]] - self.tokens:.2g}")
                return f"about {math.ceil(more):,} more tokens would show {fault.words.format(f'{slighter[-1]:g}')}"
        return None


def _caught(fault: ReplyFault, size: float) -> CaughtFault:
    return CaughtFault("temperature" if fault is HOTTER else fault.name, fault.words.format(f"{size:,g}"), size)


def slightest(caught: Sequence[CaughtFault]) -> list[CaughtFault]:
    """Return the slightest of each kind among these."""
    of_kinds = ([each for size in fault.sizes if (each := _caught(fault, size)) in caught] for fault in _NAMED)
    return [each[0] for each in of_kinds if each]


def _weight(reply: int) -> float:
    """Return the share of the budget for a fault that begins at this reply. Over all replies they sum to one."""
    return 1 / math.log2(reply + 1) - 1 / math.log2(reply + 2)
