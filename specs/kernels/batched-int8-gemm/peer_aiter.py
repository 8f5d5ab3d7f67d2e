"""AITER's batched Triton GEMM, with the tiles that it chooses itself. torch.compile quantizes for it."""

import baseline

from parity.kernels.peer_support import autotuned, from_checkout

aiter = from_checkout("AGENT_KERNEL_ARENA", "tasks/triton2flydsl/aiter/batched_gemm_a8w8/batched_gemm_a8w8.py")
quantize = autotuned(baseline.quantize)


def run(out, x, w):
    (xq, sx), (wq, sw) = quantize(x), quantize(w)
    aiter.batched_gemm_a8w8(xq, wq, sx, sw, YQ=out)
