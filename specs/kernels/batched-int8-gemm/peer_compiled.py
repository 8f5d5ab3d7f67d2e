"""torch.compile of the baseline's steps: quantize, and then `_int_mm` for each matrix."""

import torch
from baseline import int_mm, padded, quantize

from parity.kernels.peer_support import autotuned


@autotuned
def multiply(x, w):
    (xq, sx), (wq, sw) = quantize(x), quantize(w)
    xq = padded(xq)
    sums = torch.stack([int_mm(xq[index], wq[index].T) for index in range(len(x))])
    return (sums[:, : x.shape[1]] * sx * sw.mT).bfloat16()


def run(out, x, w):
    return multiply(x, w)
