"""AITER's Triton GEMM, on weights that were put back in rows once."""

import triton
from baseline import in_rows

from parity.kernels.peer_support import from_checkout, prepared

aiter = from_checkout("AGENT_KERNEL_ARENA", "tasks/triton2flydsl/aiter/gemm_a8w8/gemm_a8w8.py")


def settings(m, n, k):
    """The catalogue's copy lacks AITER's tuned tables, and its one tile leaves most of a card idle on a thin output."""
    own = aiter._get_config(m, n, k) | {"num_stages": 3}
    if m > 64 and triton.cdiv(m, 128) * triton.cdiv(n, 128) >= 100:
        return own
    return own | {"BLOCK_SIZE_M": min(64, own["BLOCK_SIZE_M"]), "BLOCK_SIZE_N": 32 if m <= 64 else 64, "num_stages": 6}


@prepared(w=in_rows)
def run(out, x, w, x_scale, w_scale):
    aiter.gemm_a8w8(x, w, x_scale, w_scale, y=out, config=settings(len(x), *w.shape))
