"""The fastest plain torch that does the job."""

import torch


def run(out, x):
    torch.softmax(x, 1, out=out)
