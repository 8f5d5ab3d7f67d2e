"""What each of GGUF's tensor types loses, and how llama.cpp rounds the activations that it multiplies with it."""

from functools import partial

import torch

from parity.errors import BadInput
from parity.reference.quantization.base import Rounding
from parity.reference.quantization.rounding import to_dtype, to_integers

# The relative error of each type on normally distributed weights.
_BLOCKS_OF_32 = {"Q8_0": 0.0054, "Q5_1": 0.038, "Q5_0": 0.043, "Q4_1": 0.078, "Q4_0": 0.086, "IQ4_NL": 0.076} | {
    "MXFP4": 0.115,
    "NVFP4": 0.1,
}
_BLOCKS_OF_256 = (
    {"Q6_K": 0.018, "Q5_K": 0.036, "Q4_K": 0.072, "Q3_K": 0.15, "Q2_K": 0.3}
    | {"IQ4_XS": 0.077, "IQ3_S": 0.17, "IQ3_XXS": 0.21, "IQ2_S": 0.27, "IQ2_XS": 0.3, "IQ2_XXS": 0.35}
    | {"IQ1_M": 0.5, "IQ1_S": 0.52}
    | {"TQ1_0": 0.01, "TQ2_0": 0.01}  # these are only for weights that were trained to have three values
)
_FLOATS = {"F32": None, "F16": None, "BF16": partial(to_dtype, torch.bfloat16)}
"""A float16 product is no coarser than the target's own dtype."""
_OUTLIERS = 2.0
"""Real weights have outliers, which widen a block's steps."""
_IMPORTANCE = 1.25
"""An importance matrix gives up accuracy in the weights that matter least."""


def allowed_error(kind: str, *, has_importance_matrix: bool) -> float:
    if kind in _FLOATS:
        return 0
    if kind not in (errors := _BLOCKS_OF_32 | _BLOCKS_OF_256):
        raise BadInput(f"parity does not know the GGUF tensor type {kind}.")
    return errors[kind] * _OUTLIERS * (_IMPORTANCE if has_importance_matrix else 1)


def input_rounding(kind: str) -> Rounding | None:
    """Return the rounding on a CPU. A GPU uses blocks of 32 throughout, or 16-bit floats, which lose no more."""
    if kind in _FLOATS:
        return _FLOATS[kind]
    return partial(to_integers, 8, block=256 if kind in _BLOCKS_OF_256 else 32)
