import torch


def run(logits, rows, words, vocabulary):
    bits = words[..., None] >> torch.arange(32, dtype=torch.int32, device=words.device)
    logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, :vocabulary] & 1 == 0, -torch.inf)
