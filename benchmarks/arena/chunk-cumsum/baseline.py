import torch


def run(decay, steps, dt, rate, bias, starts, chunk):
    tokens = starts[:-1, None] + torch.arange(chunk, device=dt.device)
    sizes = torch.nn.functional.softplus(dt + bias).T[:, tokens.clamp(max=len(dt) - 1)]
    torch.mul(sizes, tokens < starts[1:, None], out=steps)
    torch.cumsum(steps * rate[:, None, None], 2, out=decay)
