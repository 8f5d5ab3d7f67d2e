import torch


def ties(logits, tokens):
    """Here many logits are equal, so it may count only the larger ones."""
    return {"logits": logits.round()}


def masked_token(logits, tokens):
    """Here the first row's token has the logit -inf, so it may count the -inf with which it pads a row."""
    logits[0, tokens[0]] = -torch.inf
    return {"logits": logits}


DRAWS = [ties, masked_token]
