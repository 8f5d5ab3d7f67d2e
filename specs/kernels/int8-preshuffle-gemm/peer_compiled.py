"""torch.compile of putting w back in rows, and then `_int_mm` or `_scaled_mm`."""

import torch

from parity.kernels.peer_support import autotuned


@autotuned
def multiply(x, w, x_scale, w_scale):
    (m, k), n = x.shape, len(w)
    rows = w.view(n // 16, k // 16, 16, 16).transpose(1, 2).reshape(n, k)
    if x.dtype == torch.int8:
        padded = x if m > 16 else torch.nn.functional.pad(x, (0, 0, 0, 32 - m))  # _int_mm needs more than 16 rows
        return (torch._int_mm(padded, rows.T)[:m] * x_scale[:, None] * w_scale).bfloat16()
    return torch._scaled_mm(x, rows.T, x_scale[:, None], w_scale[None], out_dtype=torch.bfloat16, use_fast_accum=True)


def run(out, x, w, x_scale, w_scale):
    return multiply(x, w, x_scale, w_scale)
