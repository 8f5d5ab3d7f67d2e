"""cuBLAS or hipBLASLt."""

import torch

# By default the library may add up the parts of a split K in bfloat16, which the contract forbids.
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def run(out, a, b):
    torch.mm(a, b.T, out=out)
