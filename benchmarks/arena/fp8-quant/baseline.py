import torch


def run(quantized, scales, x):
    torch.div(x.abs().amax(1).float(), 448, out=scales)
    quantized.copy_(x / scales.clamp(min=1e-30)[:, None])
