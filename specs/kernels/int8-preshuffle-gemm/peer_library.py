"""The vendor's product, on weights that were put back in rows once."""

from baseline import in_rows, multiply

from parity.kernels.peer_support import prepared


@prepared(w=in_rows)
def run(out, x, w, x_scale, w_scale):
    multiply(out, x, w, x_scale, w_scale)
