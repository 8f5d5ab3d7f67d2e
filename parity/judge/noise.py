"""How large an error rounding alone makes at each position, from the reference's own runs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.judge.ties import without_flips
from parity.schema.oracle import QUANTIZED, Floats, Ints, Oracle

SIXTEEN_BIT = ("bfloat16", "float16")
_SHRINK = 0.25
"""A position's variance rests on a few runs, so this share of it is taken from the mean over all positions."""
_SHORT_SUM, _MOST_FOR_SUMS = 200, 8
_TINY = 1e-9


def centre(values: Floats) -> Floats:
    return np.asarray(values - values.mean(axis=-1, keepdims=True))


def drift_of(errors: Floats) -> float:
    """Return the root mean square of the finite values."""
    known = errors[np.isfinite(errors)].astype(np.float64)
    return float(np.sqrt((known**2).mean())) if known.size else 0.0


@dataclass(frozen=True)
class Noise:
    spread: Floats
    """For each of the oracle's positions, the centred drift to expect in nats."""
    level: float
    """The same over all positions, without the allowance for long sums."""
    runs: Floats
    """[run, position, candidate]: the centred errors of every 16-bit run, each scaled to a spread of one."""
    held_out: Floats
    """[run, position]: each run's error as a multiple of what the other runs predict. NaN where it has none."""
    offsets: Floats
    """[run, position]: the mean error that was taken out of `runs`, on the same scale."""
    quietest: float = 1.0
    """The level of the dtype's quietest run, as a share of its noisiest."""

    @cached_property
    def burstiness(self) -> float:
        """How unevenly the noise strikes: about 1 for most models, and far more where rounding can change an expert."""
        squares = self.held_out[np.isfinite(self.held_out)] ** 2
        return float(squares.std() / squares.mean()) if squares.any() else 0.0

    def worst(self, positions: int) -> float:
        """Return the reference's own largest error over so many consecutive positions, as a multiple of the noise."""
        totals = np.pad(np.nan_to_num(self.held_out) ** 2, [(0, 0), (1, 0)]).cumsum(axis=1)
        return float(np.sqrt((totals[:, positions:] - totals[:, :-positions]).max(initial=0) / positions))

    def at(self, level: float) -> "Noise":
        """Return this noise, scaled to an engine whose drift is `level`."""
        return Noise(self.spread * level / self.level, level, self.runs, self.held_out, self.offsets)


def noise_of(oracle: Oracle, dtype: str) -> Noise | None:
    """Both 16-bit dtypes are noisy at the same positions, so all their runs give the shape.

    The level is that of the dtype's noisiest run, measured against the shape that the other runs give.
    """
    labels = [name for name in ([QUANTIZED] if dtype == QUANTIZED else SIXTEEN_BIT) for _ in oracle.noise.get(name, ())]
    if dtype not in labels:
        return None
    plain = np.concatenate([without_flips(oracle, name) for name in dict.fromkeys(labels)])
    errors = centre(plain)
    variances = (errors**2).sum(axis=2) / max(errors.shape[2] - 1, 1)
    shares = variances / _levels(variances)[:, None]
    ratios = np.sqrt([run / _shape(np.delete(shares, number, axis=0)) for number, run in enumerate(variances)])
    levels = np.maximum([drift_of(run) for run in ratios], _TINY)
    shape = np.sqrt(_shape(shares))
    own = levels[np.array(labels) == dtype]
    runs = np.nan_to_num(errors / levels[:, None, None] / shape[:, None])
    spread = own.max() * shape
    lengths = [len(prompt.prompt_ids) + np.arange(len(prompt.output)) for prompt in oracle.golden.prompts]
    widened = spread * long_sums(np.concatenate(lengths)) if dtype == "float16" else spread
    offsets = np.nan_to_num(plain.mean(axis=2) / levels[:, None] / shape)
    return Noise(widened, drift_of(spread), runs, ratios / levels[:, None], offsets, float(own.min() / own.max()))


def long_sums(lengths: Ints) -> Floats:
    """Flash attention may keep its running sum in float16, as llama.cpp's does, which the reference never does.

    Such a sum loses more small terms the longer it gets. The allowance ends at about the noise of bfloat16.
    """
    return np.asarray(np.clip(lengths / _SHORT_SUM, 1, _MOST_FOR_SUMS))


def any_noise(oracle: Oracle) -> Noise:
    """Return the shape of the rounding noise, for a dtype whose level is set in some other way."""
    positions, width = oracle.top_ids.shape
    none = np.zeros((0, positions))
    flat = Noise(np.ones(positions), 1.0, np.zeros((0, positions, width)), none, none)
    return noise_of(oracle, QUANTIZED) or noise_of(oracle, "bfloat16") or noise_of(oracle, "float16") or flat


def _levels(variances: Floats) -> Floats:
    """Return each run's mean variance, over the positions that all runs share if there are any."""
    common = np.isfinite(variances).all(axis=0)
    compared = variances[:, common] if common.any() else variances
    return np.maximum([drift_of(np.sqrt(run)) ** 2 for run in compared], _TINY**2)


def _shape(shares: Floats) -> Floats:
    known = np.isfinite(shares).sum(axis=0)
    mean = np.where(known > 0, np.nansum(shares, axis=0) / np.maximum(known, 1), 1)
    return np.asarray((1 - _SHRINK) * mean + _SHRINK)
