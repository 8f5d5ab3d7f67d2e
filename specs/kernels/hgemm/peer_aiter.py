"""AITER's Triton GEMM, with the tiles that it chooses itself."""

from parity.kernels.peer_support import from_checkout

aiter = from_checkout("AGENT_KERNEL_ARENA", "tasks/triton2flydsl/aiter/gemm_a16w16/gemm_a16w16.py")


def run(out, a, b):
    aiter.gemm_a16w16(a, b, y=out)
