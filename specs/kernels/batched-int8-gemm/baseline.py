"""torch has no batched INT8 product, so this quantizes once and multiplies a matrix at a time."""

import torch


def quantize(rows):
    scale = torch.linalg.vector_norm(rows, torch.inf, dim=-1, keepdim=True).float().clamp_(min=1e-30) / 127
    return (rows / scale).round_().to(torch.int8), scale


def padded(xq):
    """_int_mm needs more than 16 rows."""
    return xq if xq.shape[1] > 16 else torch.nn.functional.pad(xq, (0, 0, 0, 32 - xq.shape[1]))


def int_mm(a, b, **options):
    """On a CPU, _int_mm saturates if oneDNN may not use VNNI."""
    return torch._int_mm(a, b, **options) if a.is_cuda else torch.mm(a.int(), b.int(), **options)


def run(out, x, w):
    (xq, sx), (wq, sw) = quantize(x), quantize(w)
    xq = padded(xq)
    sums = out.new_empty((*xq.shape[:2], out.shape[2]), dtype=torch.int32)
    for index in range(len(x)):
        int_mm(xq[index], wq[index].T, out=sums[index])
    torch.mul(sums[:, : x.shape[1]] * sx, sw.mT, out=out)
