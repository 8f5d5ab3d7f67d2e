"""AITER's 16-bit product."""

from tasks.triton2flydsl.aiter.gemm_a16w16.gemm_a16w16 import gemm_a16w16


def run(out, a, b):
    gemm_a16w16(a, b, y=out)
