"""Greedy decoding of one batch, freely or along given paths, by plain calls or by replaying a captured graph."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from parity.judge.sanity import end_of
from parity.reference.hf.placement import BATCH_TOKENS
from parity.store.host.console import parts
from parity.store.records.oracle import Floats, Ints
from parity.store.records.trace import NO_TOKEN, Output, Request

_ALIGNMENT = 16
PART_TOKENS = 512
_SAME_LOGITS = 1e-4
_TOKENS_PER_PASS = 128
"""One more pass over the weights costs a CPU less than this many tokens."""
_GPU_STEPS_HELD = 8


class NotCapturable(Exception):
    """The model's forward pass cannot be recorded as a graph."""


def cache_argument(model: Any) -> str:
    """Return the name under which a model takes and gives its cache, which depends on the release of transformers."""
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values", "cache_params") if name in accepted), "past_key_values")


class Stepper:
    """Feeds a left-padded batch a token at a time. Each call gives the last position's logits alone."""

    def __init__(self, model: Any, mask: Tensor, steps: int) -> None:
        self.model, self.mask = model, mask
        self.cache: Any = None
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = cache_argument(model)

    def prefill(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self._forward(ids, positions, self.mask)

    def step(self, ids: Tensor, positions: Tensor) -> Tensor:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        return self._forward(ids, positions, self.mask)

    # Outside this mode, torch multiplies the last positions by an expanded head, which the reference must widen whole.
    @torch.inference_mode()
    def extend(self, ids: Tensor, keep: int = 1) -> Tensor:
        """Feed several more tokens to a batch without padding, and return the logits at the last `keep` of them."""
        start = self.mask.shape[1]
        self.mask = torch.nn.functional.pad(self.mask, (0, ids.shape[1]), value=1)
        positions = torch.arange(start, self.mask.shape[1], device=ids.device).expand_as(ids)
        return self._last_logits(ids, positions, self.mask, keep)

    def _forward(self, ids: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        return self._last_logits(ids, positions, mask, 1)[:, 0]

    def _last_logits(self, ids: Tensor, positions: Tensor, mask: Tensor, keep: int) -> Tensor:
        optional = {"position_ids": positions, "logits_to_keep": keep}
        extra = {name: value for name, value in optional.items() if name in self._accepted}
        extra[self._cache_name] = self.cache
        # Mamba in transformers 5.12 takes a mask of the new tokens alone.
        mask = mask[:, -ids.shape[1] :] if self._cache_name == "cache_params" else mask
        result = self.model(input_ids=ids, attention_mask=mask, use_cache=True, **extra)
        self.cache = getattr(result, self._cache_name)
        logits: Tensor = result.logits[:, -keep:]
        return logits


class ChunkedStepper(Stepper):
    """Prefills in two chunks, and leaves out of the first the prompts that have only padding there."""

    def prefill(self, ids: Tensor, positions: Tensor) -> Tensor:
        padding = (self.mask == 0).sum(1)
        saved, cut = max((cut * int((padding >= cut).sum()), cut) for cut in padding.tolist())
        if saved < _TOKENS_PER_PASS:
            return super().prefill(ids, positions)
        early = padding < cut
        self._forward(ids[early, :cut], positions[early, :cut], self.mask[early, :cut])
        # The other prompts get copies of those cache rows, which their mask hides.
        self.cache.batch_select_indices((early.cumsum(0) - 1).clamp(min=0))
        return self._forward(ids[:, cut:], positions[:, cut:], self.mask)


class FrugalStepper(ChunkedStepper):
    """Also prefills a long prompt a part at a time, which bounds its activations."""

    def prefill(self, ids: Tensor, positions: Tensor) -> Tensor:
        if len(ids) > 1:
            return super().prefill(ids, positions)
        for start in range(0, ids.shape[1], PART_TOKENS):
            stop = start + PART_TOKENS
            logits = self._forward(ids[:, start:stop], positions[:, start:stop], self.mask[:, :stop])
        return logits


class GraphStepper(Stepper):
    """Captures the first decode step over a cache of fixed size. The caller must be on a stream of its own."""

    def __init__(self, model: Any, mask: Tensor, steps: int) -> None:
        from transformers import StaticCache

        super().__init__(model, mask, steps)
        batch, self._length = mask.shape
        capacity = -(-(self._length + steps) // _ALIGNMENT) * _ALIGNMENT
        self.cache = StaticCache(config=model.config, max_cache_len=capacity)
        # transformers takes a mask with four axes as it is, where it would read a flat one back from the device.
        self._bias = mask.new_full((batch, 1, 1, capacity), torch.finfo(model.dtype).min, dtype=model.dtype)
        self._bias[:, 0, 0, : self._length].masked_fill_(mask.bool(), 0)
        self._ids, self._positions = mask.new_zeros(batch, 1), mask.new_zeros(batch, 1)
        self._graph = torch.cuda.CUDAGraph()
        self._logits: Tensor | None = None

    def step(self, ids: Tensor, positions: Tensor) -> Tensor:
        self._ids.copy_(ids)
        self._positions.copy_(positions)
        self._bias[..., self._length] = 0
        self._length += 1
        if self._logits is None:
            self._logits = self._capture()
        self._graph.replay()
        return self._logits

    def _capture(self) -> Tensor:
        self._graph.capture_begin()
        try:
            logits = self._forward(self._ids, self._positions, self._bias)
            self._graph.capture_end()
        except Exception as error:  # each model fails in its own way
            with suppress(RuntimeError):
                self._graph.capture_end()
            # A capture that cannot end leaves torch's generator in capture mode, where it refuses every later draw.
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            generator.graphsafe_set_state(generator.clone_state())
            raise NotCapturable from error
        return logits


def why_no_graph(model: Any) -> str | None:
    """Return why this model's decode step cannot be captured as a graph, or None if it can."""
    config = model.config.get_text_config()
    if not getattr(model, "_can_compile_fullgraph", False):
        return "the model does not declare a static forward pass"
    kinds = getattr(config, "layer_types", None)
    if set(kinds or ()) - {"full_attention"} or (not kinds and getattr(config, "sliding_window", None)):
        return "not every layer has full attention"
    return "its RoPE depends on the length" if _has_rope_by_length(model) else None


def _has_rope_by_length(model: Any) -> bool:
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    tables = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    return any(table.get("rope_type") in ("dynamic", "longrope") for table in tables)


def needs_parts(model: Any, length: int) -> bool:
    """Return whether a prompt is too long for eager attention, whose memory grows by its square, and can be split."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ()
    is_plain = all(kind in ("full_attention", "sliding_attention", "chunked_attention") for kind in kinds)
    is_plain &= not (getattr(model, "_is_stateful", False) or _has_rope_by_length(model))
    return length > BATCH_TOKENS and config._attn_implementation == "eager" and is_plain


@torch.inference_mode()
def prefills_in_parts(model: Any) -> bool:
    """Return whether a float32 model gives the same for a prompt in parts. Some recurrent layers start afresh."""
    if _has_rope_by_length(model):
        return False
    if not why_no_graph(model):
        return True
    ids = torch.arange(3, 19, device=model.device)[None]
    whole, parts = (Stepper(model, ids[:, :0], 0) for _ in range(2))
    expected = whole.extend(ids, 8)
    parts.extend(ids[:, :8])
    try:
        return bool((parts.extend(ids[:, 8:], 8) - expected).std() < _SAME_LOGITS * expected.std())
    except (RuntimeError, ValueError, AssertionError):  # its cached pass takes only one token at a time
        return False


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
