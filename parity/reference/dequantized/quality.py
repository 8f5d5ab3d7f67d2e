"""Measuring what quantization costs, along the text that the original model wrote."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.reference.patching import applied, on_input
from parity.reference.replay import select_sequences, sequence_of
from parity.store.host.console import progress
from parity.store.records.oracle import Oracle
from parity.store.records.quantization import Quality, TensorLoss

_TOKENS = 1024
_TENSORS_KEPT = 5


@torch.no_grad()
def distributions(model: Any, oracle: Oracle) -> Tensor:
    """Return the model's log-probabilities over the whole vocabulary, along as much of the oracle as is quick."""
    sequences = select_sequences((sequence_of(oracle, index) for index in range(len(oracle.spans))), _TOKENS)
    parts = []
    for each in progress(sequences, "measuring what quantization costs: prompt"):
        with applied([on_input(model.get_output_embeddings(), partial(_last, len(each.lines)))]):
            logits = model(input_ids=torch.tensor([each.ids], device=model.device), use_cache=False).logits[0]
        parts.append(logits.float().log_softmax(-1).cpu())
    return torch.cat(parts)


def _last(count: int, states: Tensor) -> Tensor:
    return states[:, -count:]


def quality_of(original: Tensor, quantized: Tensor, method: str, losses: list[TensorLoss]) -> Quality:
    """Compare two results of `distributions`."""
    kl = float((original.exp() * (original - quantized)).sum(-1).mean())
    top1 = float((original.argmax(-1) == quantized.argmax(-1)).float().mean())
    return Quality(method, float(f"{max(kl, 0):.3g}"), round(top1, 4), len(original), losses[:_TENSORS_KEPT])
