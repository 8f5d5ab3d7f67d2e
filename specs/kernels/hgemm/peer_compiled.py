"""torch.compile, which picks among the vendor's library and Triton kernels of its own."""

import torch

from parity.kernels.peer_support import autotuned

# By default the parts of a split K may be added up in bfloat16, which the contract forbids.
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


@autotuned
def multiply(a, b):
    return a @ b.T


def run(out, a, b):
    return multiply(a, b)
