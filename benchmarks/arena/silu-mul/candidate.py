from tasks.triton2flydsl.aiter.fused_silu_mul.fused_silu_mul import fused_silu_mul


def run(out, x):
    fused_silu_mul(x, out)
