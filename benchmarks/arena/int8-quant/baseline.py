import torch


def run(quantized, scales, x):
    torch.div(x.abs().amax(1, keepdim=True).float(), 127, out=scales)
    quantized.copy_((x / scales.clamp(min=1e-30)).round_())
