import torch


def run(ranks, logits, tokens):
    torch.sum(logits >= logits.gather(1, tokens[:, None]), 1, out=ranks)
