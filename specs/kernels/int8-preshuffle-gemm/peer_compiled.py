"""torch.compile of `_int_mm` or `_scaled_mm`, on weights that were put back in rows once."""

import torch
from baseline import in_rows, int_mm

from parity.kernels.peer_support import autotuned, prepared


@autotuned
def multiply(x, rows, x_scale, w_scale):
    m = len(x)
    if x.dtype == torch.int8:
        padded = x if m > 16 else torch.nn.functional.pad(x, (0, 0, 0, 32 - m))  # _int_mm needs more than 16 rows
        return (int_mm(padded, rows.T)[:m] * x_scale[:, None] * w_scale).bfloat16()
    return torch._scaled_mm(x, rows.T, x_scale[:, None], w_scale[None], out_dtype=torch.bfloat16, use_fast_accum=True)


@prepared(w=in_rows)
def run(out, x, w, x_scale, w_scale):
    return multiply(x, w, x_scale, w_scale)
