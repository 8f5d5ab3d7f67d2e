"""Weights, the KV cache or RoPE's inputs in fewer bits than the target claims."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.explain.simulation.fault import SimulatedFault, beyond, fixed_fault
from parity.explain.simulation.rope import with_positions
from parity.reference import architecture
from parity.reference.faults import rounded_everywhere, rounded_experts, rounded_tables, rounded_weights
from parity.reference.patching import ModelChange, on_attention
from parity.reference.quantization.rounding import to_eleven_bits, to_float8, to_integers

Rounding = Callable[[Tensor], Tensor]


def _cast(dtype: torch.dtype, values: Tensor) -> Tensor:
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).to(values.dtype)


_ROUNDINGS: dict[str, Rounding] = {
    "8-bit integers": partial(to_integers, 8),
    "bfloat16, then to 8-bit integers": lambda weight: to_integers(8, weight.bfloat16().float()),
    "4-bit integers": partial(to_integers, 4),
    "8-bit integers, a scale for each row": partial(to_integers, 8, block=None),
    "float8": to_float8,
    "float8 E4M3 with no scale": partial(_cast, torch.float8_e4m3fn),
    "float8 E5M2 with no scale": partial(_cast, torch.float8_e5m2),
    "bfloat16": partial(_cast, torch.bfloat16),
}


def faults(model: Any) -> Iterator[SimulatedFault]:
    yield from _rope(model)
    yield from _weights(model)
    for name, dtype in (("E4M3", torch.float8_e4m3fn), ("E5M2", torch.float8_e5m2)):
        edits = [on_attention(partial(_cached_in, dtype))] if architecture.blocks(model, "attention") else []
        yield from fixed_fault("precision", f"the KV cache is rounded to float8 {name}", edits, is_rounding=True)


def _rope(model: Any) -> Iterator[SimulatedFault]:
    # 11 bits hold every position up to 2048, so the first 2049 tokens are right. bfloat16 has 8.
    for name, rounding, exact in (("TF32 or float16", to_eleven_bits, 2049), ("bfloat16", _to_bfloat16, 257)):
        positions = with_positions(model, rounding)
        tables = [
            (module, table, rounding(getattr(module, table))) for module, table in architecture.frequencies(model)
        ]
        yield from fixed_fault("precision", f"RoPE's positions are rounded to {name}", positions, **beyond(exact))
        yield from fixed_fault("precision", f"RoPE's frequencies are rounded to {name}", tables, beyond=0)
        words = f"RoPE's frequencies are rounded to {name}, and so are its positions beyond {exact} tokens"
        yield from fixed_fault("precision", words, tables + positions, beyond=exact)


def _to_bfloat16(values: Tensor) -> Tensor:
    return values.bfloat16().float()


def _weights(model: Any) -> Iterator[SimulatedFault]:
    first = [product.weight for product in architecture.linear_modules(model)[:1]]
    is_bfloat16 = all(torch.equal(weight, weight.bfloat16().float()) for weight in first)
    for words, rounding in _ROUNDINGS.items():
        if is_bfloat16 and words.startswith("bfloat16"):
            continue
        dense, experts = rounded_weights(model, rounding).edits, rounded_experts(model, rounding)
        parts = {"the weights": dense + experts}
        parts |= {"the experts' weights": experts, "the weights outside the experts": dense} if experts else {}
        for part, edits in parts.items():
            usual_in = words if words == "bfloat16" else None
            yield from fixed_fault(
                "precision", f"{part} are rounded to {words}", edits, is_rounding=True, usual_in=usual_in
            )
    int8 = partial(to_integers, 8)
    yield SimulatedFault(
        "precision",
        lambda _: "the weights and embeddings are rounded to 8-bit integers",
        lambda _: ModelChange(rounded_everywhere(model, int8) + rounded_tables(model, int8).edits),
        is_rounding=True,
    )


def _cached_in(
    dtype: torch.dtype,
    attend: Any,
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *rest: Any,
    **named: Any,
) -> Any:
    return attend(module, queries, _cast(dtype, keys), _cast(dtype, values), *rest, **named)
