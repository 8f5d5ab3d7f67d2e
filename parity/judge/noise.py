"""How large an error rounding alone makes at each position, from the reference's own runs."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.judge.constants import BURST, FLOAT16_SUM, SHRINK, TAILS
from parity.judge.drift import TINY
from parity.judge.ties import without_flips
from parity.store.records.oracle import QUANTIZED, Floats, Ints, Oracle

SIXTEEN_BIT = ("bfloat16", "float16")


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
    """[run, position, candidate]: the errors of every 16-bit run, each scaled to a spread of one."""
    held_out: Floats
    """[run, position]: each run's error as a multiple of what the other runs predict. NaN where it has none."""
    quietest: float = 1.0
    """The level of the dtype's quietest run, as a share of its noisiest."""

    @cached_property
    def bursts(self) -> tuple[float, float]:
        """The share of the reference's own errors that are bursts, and their size as a multiple of the noise."""
        known = self.held_out[np.isfinite(self.held_out)]
        bursts = known[known > BURST]
        return bursts.size / max(known.size, 1), drift_of(bursts)

    @cached_property
    def tail(self) -> int:
        """The degrees of freedom of the Student's t that fits the reference's own larger errors.

        The logarithm of an error's size has a variance of about 1/2k + 1/2n, for k candidates and n degrees of freedom.
        """
        logs = [np.log(run[run > 0]) for run in self.held_out if (run > 0).any()]
        above = np.concatenate([np.maximum(run - np.median(run), 0) for run in logs] or [[0]])
        excess = 4 * (above**2).mean() - 1 / max(self.runs.shape[2] - 1, 1)
        return int(np.clip(1 / max(excess, TINY), *TAILS))

    def errors_at(self, lines: Ints) -> Floats:
        """Return the errors of the reference's runs at some positions, at the level of this noise."""
        return np.asarray(self.runs[:, lines] * self.spread[lines, None])

    def at(self, level: float) -> "Noise":
        """Return this noise, scaled to an engine whose drift is `level`."""
        return Noise(self.spread * level / self.level, level, self.runs, self.held_out)

    def with_long_sums(self, oracle: Oracle) -> "Noise":
        """Return this float16 noise, widened for an engine that also keeps attention's running sum in float16."""
        return replace(self, spread=self.spread * long_sums(oracle))


def noise_of(oracle: Oracle, dtype: str) -> Noise | None:
    """Both 16-bit dtypes are noisy at the same positions, so all their runs give the shape.

    The level is that of the dtype's noisiest run, measured against the shape that the other runs give.
    """
    labels = [name for name in ([QUANTIZED] if dtype == QUANTIZED else SIXTEEN_BIT) for _ in oracle.noise.get(name, ())]
    if dtype not in labels:
        return None
    plain = np.concatenate([without_flips(oracle, name) for name in dict.fromkeys(labels)])
    variances = (centre(plain) ** 2).sum(axis=2) / max(plain.shape[2] - 1, 1)
    shares = variances / _levels(variances)[:, None]
    ratios = np.sqrt([run / _shape(np.delete(shares, number, axis=0)) for number, run in enumerate(variances)])
    levels = np.maximum([drift_of(run) for run in ratios], TINY)
    shape = np.sqrt(_shape(shares))
    own = levels[np.array(labels) == dtype]
    runs = np.nan_to_num(plain / levels[:, None, None] / shape[:, None])
    spread = own.max() * shape
    return Noise(spread, drift_of(spread), runs, ratios / levels[:, None], float(own.min() / own.max()))


def long_sums(oracle: Oracle) -> Floats:
    """Return how many times noisier each position is if attention is summed in float16.

    Such a sum loses more small terms the longer it gets. The reference sums in float32.
    """
    lengths = [len(prompt.prompt_ids) + np.arange(len(prompt.output)) for prompt in oracle.golden.prompts]
    length, most = FLOAT16_SUM
    return np.asarray(np.clip(np.concatenate(lengths) / length, 1, most))


def any_noise(oracle: Oracle) -> Noise:
    """Return the shape of the rounding noise, for a dtype whose level is set in some other way."""
    positions, width = oracle.top_ids.shape
    flat = Noise(np.ones(positions), 1.0, np.zeros((0, positions, width)), np.zeros((0, positions)))
    return noise_of(oracle, QUANTIZED) or noise_of(oracle, "bfloat16") or noise_of(oracle, "float16") or flat


def _levels(variances: Floats) -> Floats:
    """Return each run's mean variance, over the positions that all runs share if there are any."""
    common = np.isfinite(variances).all(axis=0)
    compared = variances[:, common] if common.any() else variances
    return np.maximum([drift_of(np.sqrt(run)) ** 2 for run in compared], TINY**2)


def _shape(shares: Floats) -> Floats:
    known = np.isfinite(shares).sum(axis=0)
    mean = np.where(known > 0, np.nansum(shares, axis=0) / np.maximum(known, 1), 1)
    return np.asarray((1 - SHRINK) * mean + SHRINK)
