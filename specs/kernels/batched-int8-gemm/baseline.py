"""torch has no batched INT8 product, so this quantizes once and multiplies a matrix at a time."""

import torch


def quantize(rows):
    scale = torch.linalg.vector_norm(rows, torch.inf, dim=-1, keepdim=True).float().clamp_(min=1e-30) / 127
    return (rows / scale).round_().to(torch.int8), scale


def run(out, x, w):
    (xq, sx), (wq, sw) = quantize(x), quantize(w)
    sums = torch.empty_like(out, dtype=torch.int32)
    for index in range(len(x)):
        torch._int_mm(xq[index], wq[index].T, out=sums[index])
    torch.mul(sums * sx, sw.mT, out=out)
