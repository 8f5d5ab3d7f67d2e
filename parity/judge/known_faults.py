"""The faults of the whole model that have a fingerprint. `parity.reference.faults` plants those with a `probe`."""

import math
from dataclasses import dataclass

from parity.judge.constants import LINEAR_EPSILON, LINEAR_UP_TO
from parity.store.records.judgement import CauseName


@dataclass(frozen=True, slots=True)
class KnownFault:
    name: str
    """As goldens and receipts store it."""
    cause: CauseName
    words: str
    """The value that is wrong, or else a sentence for a fault that has no size."""
    has_size: bool = True
    probe: float | None = None
    """The factor that its fingerprint is taken with: small enough for a linear effect, and far above rounding."""
    is_logarithmic: bool = False
    """Whether its effect grows with the logarithm of the factor."""
    linear_up_to: float = LINEAR_UP_TO

    def slope_of(self, factor: float) -> float:
        """Return how many times its fingerprint a value that is multiplied by `factor` makes."""
        return math.log(factor) if self.is_logarithmic else factor - 1

    def change_of(self, slope: float) -> float:
        """Return the relative change that makes so many times its fingerprint: 0.3 is 30% too high."""
        return math.expm1(min(slope, 9)) if self.is_logarithmic else slope

    def describe(self, change: float) -> str:
        if not self.has_size:
            return self.words
        if round(change, 2) >= 1:
            return f"{self.words} is about {float(f'{1 + change:.2g}'):g} times too high"
        if change <= -0.95:
            return f"{self.words} is far too low"
        return f"{self.words} is about {float(f'{100 * abs(change):.2g}'):g}% too {'high' if change > 0 else 'low'}"


ROPE_THETA = KnownFault("rope-theta", "rope-theta", "RoPE theta", probe=1.1, is_logarithmic=True)
NORM_EPSILON = KnownFault("norm-epsilon", "norm-epsilon", "the norms' epsilon", probe=10, linear_up_to=LINEAR_EPSILON)
ATTENTION_SCALE = KnownFault("attention-scale", "attention-scale", "the attention scale", probe=1.02)
LOGIT_SCALE = KnownFault("logit-scale", "logit-scale", "the scale of the logits")
LOGPROB_SCALE = KnownFault("logprob-scale", "logit-scale", "the scale of the logits")
INT8 = KnownFault("int8-weights", "precision", "the weights are rounded to 8-bit integers", has_size=False)
REPETITION = KnownFault("repetition-penalty", "sampler", "a repetition penalty is applied", has_size=False)

CONSTANTS = (ROPE_THETA, NORM_EPSILON, ATTENTION_SCALE)
"""Those that are one number in a model's config."""
KNOWN = {each.name: each for each in (*CONSTANTS, LOGIT_SCALE, LOGPROB_SCALE, INT8, REPETITION)}


def known_fault(name: str) -> KnownFault:
    """Return the fault of a fingerprint. Any that is not in `KNOWN` is a block's, whose output has another scale."""
    return KNOWN.get(name) or KnownFault(name, "layer", f"the output of {name}")
