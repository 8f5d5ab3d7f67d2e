"""Greedy decoding of one batch, freely or along given paths."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from parity.judge.sanity import end_of
from parity.reference.hf.memory import BATCH_TOKENS
from parity.reference.hf.steppers import Stepper
from parity.store.host.console import parts
from parity.store.records.oracle import Floats, Ints
from parity.store.records.trace import NO_TOKEN, Output, Request

_GPU_STEPS_HELD = 8


class _Candidates:
    """Collects each step's top log-probabilities. A GPU ranks several steps at once about as fast as one."""

    def __init__(self, top_k: int, steps_held: int) -> None:
        self._top_k, self._steps_held = top_k, steps_held
        self._held: list[torch.Tensor] = []
        self._ranked: list[Any] = []

    def add(self, logits: torch.Tensor) -> None:
        if len(self._held) == self._steps_held:
            self._rank()
        # A graph writes the next step's logits to the same memory.
        self._held.append(logits.to(torch.float32, copy=self._steps_held > 1))

    def _rank(self) -> None:
        logits = torch.stack(self._held, 1)
        self._ranked.append(logits.log_softmax(-1).topk(min(self._top_k, logits.shape[-1])))
        self._held.clear()

    def arrays(self) -> tuple[Ints, Floats]:
        """Return the IDs and the log-probabilities, each as [prompt, step, candidate]."""
        self._rank()
        ids = torch.cat([each.indices for each in self._ranked], 1)
        return ids.int().cpu().numpy(), torch.cat([each.values for each in self._ranked], 1).cpu().numpy()


def split(requests: list[Request], context: int | None) -> Iterator[list[Request]]:
    """Yield batches that stay within the token budget and, once padded, within the model's context."""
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
    model: Any, requests: list[Request], eos_ids: list[int], top_k: int, kind: Callable[..., Stepper] = Stepper
) -> list[Output]:
    """Record the argmax at every step, and feed the path's token instead where a request has a path."""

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
    chosen, candidates = [], _Candidates(top_k, steps_held=1 if model.device.type == "cpu" else _GPU_STEPS_HELD)
    for step in parts(range(max(lengths))):
        chosen.append(logits.argmax(-1))
        candidates.add(logits)
        if step + 1 == max(lengths) or (runs_free and ended.logical_or_(torch.isin(chosen[-1], eos)).all()):
            break
        fed = torch.where(paths[:, step] == NO_TOKEN, chosen[-1], paths[:, step])
        positions = torch.minimum(positions + 1, last)
        logits = stepper.step(fed[:, None], positions)

    top_ids, top_logprobs = candidates.arrays()
    outputs = []
    for row, (request, tokens) in enumerate(zip(requests, torch.stack(chosen, 1).tolist(), strict=True)):
        end = end_of(tokens[: lengths[row]], eos_ids) if request.path is None else None
        outputs.append(Output(tokens, top_ids[row], top_logprobs[row]).head(end or lengths[row]))
    return outputs
