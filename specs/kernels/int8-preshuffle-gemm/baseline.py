"""No torch product reads this layout, so w is put back in rows first."""

import torch


def in_rows(w):
    n, k = w.shape
    # Seen as complex128, a tile's row of 16 bytes moves as one element.
    return w.view(torch.complex128).view(n // 16, k // 16, 16).transpose(1, 2).contiguous().view(w.dtype).view(n, k)


def int_mm(a, b, **options):
    """On a CPU, _int_mm saturates if oneDNN may not use VNNI."""
    return torch._int_mm(a, b, **options) if a.is_cuda else torch.mm(a.int(), b.int(), **options)


def multiply(out, x, rows, x_scale, w_scale):
    m = len(x)
    if x.dtype == torch.int8:
        padded = x if m > 16 else torch.nn.functional.pad(x, (0, 0, 0, 32 - m))  # _int_mm needs more than 16 rows
        torch.mul(int_mm(padded, rows.T)[:m] * x_scale[:, None], w_scale, out=out)
    elif x.is_cuda:
        torch._scaled_mm(x, rows.T, x_scale[:, None], w_scale[None], out_dtype=out.dtype, use_fast_accum=True, out=out)
    else:
        torch.mul(x.float() @ rows.float().T * x_scale[:, None], w_scale, out=out)


def run(out, x, w, x_scale, w_scale):
    multiply(out, x, in_rows(w), x_scale, w_scale)
