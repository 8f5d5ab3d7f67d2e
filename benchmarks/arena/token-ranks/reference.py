import torch


def inputs(rows, vocabulary):
    return {"logits": torch.randn(rows, vocabulary), "tokens": torch.randint(vocabulary, (rows,))}


def output_shape(rows, vocabulary):
    return (rows,)


def reference(logits, tokens):
    return (logits >= logits.gather(1, tokens[:, None])).sum(1)
