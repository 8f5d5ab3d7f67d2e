from tasks.triton2flydsl.aiter.fused_add_rmsnorm.fused_add_rmsnorm import rmsnorm2d_fwd_with_add


def run(normed, summed, x, residual, weight, eps):
    rmsnorm2d_fwd_with_add(normed, x, residual, summed, weight, eps)
