import torch


def run(out, x):
    gate, up = x.chunk(2, 1)
    torch.mul(torch.nn.functional.silu(gate), up, out=out)
