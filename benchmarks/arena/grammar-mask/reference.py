"""Mask i applies to row rows[i]. Token t is allowed if bit t % 32 of word t // 32 is set."""

import torch


def inputs(masks, vocabulary):
    return {
        "logits": torch.randn(2 * masks, vocabulary),
        "rows": torch.randperm(2 * masks)[:masks].int(),
        "words": torch.randint(-(2**31), 2**31, (masks, -(-vocabulary // 32))).int(),
        "vocabulary": vocabulary,
    }


def reference(logits, rows, words, vocabulary):
    tokens = torch.arange(vocabulary)
    logits[rows] = torch.where((words[:, tokens // 32] >> tokens % 32) & 1 == 1, logits[rows], -torch.inf)
    return logits
