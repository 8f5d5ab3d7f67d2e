import torch


def run(normed, summed, x, residual, weight, eps):
    torch.add(x, residual, out=summed)
    return torch.rms_norm(summed, weight.shape, weight, eps), summed
