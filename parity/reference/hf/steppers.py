"""Running a model's cached forward pass a step at a time, by plain calls or by replaying a captured graph."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from parity.reference.hf.memory import BATCH_TOKENS

_ALIGNMENT = 16
PART_TOKENS = 512
_SAME_LOGITS = 1e-4
_WORTH_A_PASS = 128
"""One more pass over the weights costs a CPU less than this many tokens."""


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
        if saved < _WORTH_A_PASS:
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
