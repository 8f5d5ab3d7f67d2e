"""Greedy decoding of one batch, freely or along given paths."""

from collections.abc import Iterator
from typing import Any

import torch

from parity.engines.hf.steppers import Stepper
from parity.schema.trace import NO_TOKEN, Output, Request

BATCH_TOKENS = 4096
"""The padded size of a batch, which bounds the cache and the activations."""


def split(requests: list[Request], context: int | None) -> Iterator[list[Request]]:
    """Batches that stay within the token budget and, once padded, within the model's context."""
    batch: list[Request] = []
    for request in requests:
        grown = [*batch, request]
        length = max(len(each.ids) for each in grown) + max(each.max_new_tokens for each in grown)
        if batch and (length * len(grown) > BATCH_TOKENS or length > (context or length)):
            yield batch
            grown = [request]
        batch = grown
    yield batch


@torch.inference_mode()
def decode_batch(
    model: Any, requests: list[Request], eos_ids: list[int], top_k: int, kind: type[Stepper] = Stepper
) -> list[Output]:
    """Records the argmax at every step, and feeds the path's token where a request has one."""

    def tensor(rows: list[Any]) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.long, device=model.device)

    width = max(len(request.ids) for request in requests)
    lengths = [len(request.path) if request.path else request.max_new_tokens for request in requests]
    ids = tensor([[0] * (width - len(request.ids)) + request.ids for request in requests])
    mask = tensor([[0] * (width - len(request.ids)) + [1] * len(request.ids) for request in requests])
    paths = tensor([((request.path or []) + [NO_TOKEN] * max(lengths))[: max(lengths)] for request in requests])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    # A finished row stays in the batch, so that its shape is the same on every run, but must not leave the context.
    last = positions[:, -1:] + tensor(lengths)[:, None] - 1
    runs_free = all(request.path is None for request in requests)
    eos, ended = tensor(eos_ids), torch.zeros(len(requests), dtype=torch.bool, device=model.device)

    stepper = kind(model, mask, max(request.max_new_tokens for request in requests))
    logits, positions = stepper.prefill(ids, positions), positions[:, -1:]
    chosen, tops = [], []
    for step in range(max(lengths)):
        chosen.append(logits.argmax(-1))
        tops.append(logits.float().log_softmax(-1).topk(min(top_k, logits.shape[-1])))
        if step + 1 == max(lengths) or (runs_free and ended.logical_or_(torch.isin(chosen[-1], eos)).all()):
            break
        fed = torch.where(paths[:, step] == NO_TOKEN, chosen[-1], paths[:, step])
        positions = torch.minimum(positions + 1, last)
        logits = stepper.step(fed[:, None], positions)

    top_ids = torch.stack([top.indices for top in tops], 1).int().cpu().numpy()
    top_logprobs = torch.stack([top.values for top in tops], 1).cpu().numpy()
    outputs = []
    for row, (request, tokens) in enumerate(zip(requests, torch.stack(chosen, 1).tolist(), strict=True)):
        ends = [at + 1 for at, token in enumerate(tokens) if token in eos_ids and request.path is None]
        outputs.append(Output(tokens, top_ids[row], top_logprobs[row]).head(min([lengths[row], *ends])))
    return outputs
