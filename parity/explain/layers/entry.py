"""Exporting the reference's hidden states for a prompt, and comparing an engine's with them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parity.errors import BadInput
from parity.explain.layers.compare import first_wrong, measure
from parity.explain.layers.files import (
    NamedTensors,
    NameRule,
    check_destination,
    match_names,
    read_rules,
    read_tensors,
    write_tensors,
)
from parity.explain.layers.points import Point, Points, run_pass
from parity.explain.layers.stored import store
from parity.reference.model import Reference
from parity.store.host.console import step
from parity.store.records.codec import convert, digest, now
from parity.store.records.judgement import Cause
from parity.store.records.layers import LayerComparison
from parity.store.records.row import Backend, Pin, Prompt
from parity.store.workspace.goldens import oracle_path, read_golden
from parity.store.workspace.outputs import remember
from parity.store.workspace.pins import make_pin
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row

_IDS = "input_ids"
_COARSEST_FIRST = ("bfloat16", "float16", "float32")


@dataclass(frozen=True, slots=True)
class LayersRequest:
    """A model, given as a row or by name, and a prompt, given in at most one of three ways."""

    row: str | None
    model: str | None
    text: str | None
    ids: str | None
    index: int | None
    weights: Path | None
    backend: Backend


def export(request: LayersRequest, out: Path) -> dict[str, Tensor]:
    """Write the reference's hidden states at the usual points, with the prompt's IDs, and return them."""
    check_destination(out)
    workspace, pin = _model(request)
    if (prompt := _prompt(workspace, request)) is None:
        raise BadInput("give a prompt, with --prompt TEXT, --ids 1,2,3 or --index N.")
    with Reference(workspace, pin, request.weights, request.backend) as reference, step("running the reference"):
        ids, points = _encoded(reference, prompt), Points(reference.model).usual
        states = run_pass(reference.model, ids, points, {}, last_only=points[-1:])
    tensors = {_IDS: torch.tensor(ids)} | {point.name: rows for point, rows in states.items()}
    write_tensors(out, tensors)
    if request.row:
        remember(workspace, [out])
    return tensors


def compare(request: LayersRequest, files: list[Path], maps: list[str], dtype: str | None) -> LayerComparison:
    """Compare an engine's hidden states with the reference's. A row keeps the result for its report."""
    rules, tensors = read_rules(maps), read_tensors(files)
    saved = _saved_prompt(tensors.pop(_IDS)) if _IDS in tensors else None
    workspace, pin = _model(request)
    if (prompt := _prompt(workspace, request) or saved) is None:
        raise BadInput(f"give the prompt with --prompt TEXT, --ids 1,2,3 or --index N, or save its IDs as '{_IDS}'.")
    with Reference(workspace, pin, request.weights, request.backend) as reference, step("comparing hidden states"):
        ids = _encoded(reference, prompt)
        if saved and saved.ids != ids:
            raise BadInput(f"the engine's {_IDS} are {_shown(saved.ids or [])}, but the prompt's are {_shown(ids)}.")
        comparison = compare_tensors(reference, request.row or request.model or "", ids, tensors, rules, dtype)
    if request.row:
        store(workspace, request.row, comparison)
    return comparison


def compare_tensors(
    reference: Reference,
    name: str,
    ids: list[int],
    tensors: dict[str, Tensor],
    rules: list[NameRule],
    dtype: str | None,
) -> LayerComparison:
    """Compare an engine's tensors with those of a reference that has been started."""
    points = Points(reference.model)
    named = match_names(tensors, rules, points)
    dtype = _dtype(named, dtype)
    coarser = [getattr(torch, name) for name in _COARSEST_FIRST[: _COARSEST_FIRST.index(dtype)]]
    if odd := [point for point, tensor in _computed(named).items() if tensor.dtype in coarser]:
        raise BadInput(
            f"{named.sources[odd[0]]} is stored in {str(named.tensors[odd[0]].dtype).removeprefix('torch.')}, and the "
            f"rest in {dtype}. Save it like the rest or, if the engine computes in that type, give it as --dtype."
        )
    measured = measure(reference, ids, points, named, dtype)
    unreached = [source for point, source in named.sources.items() if point not in measured.tensors]
    wrong, compared = first_wrong(measured), list(measured.tensors.values())
    has_matched = any(each.status == "matches" and each.stage != "embeddings" for each in compared)
    return LayerComparison(
        model=name,
        pin=digest(reference.job.pin.files),
        created=now(),
        prompt_ids=ids,
        dtype=dtype,
        outcome="wrong" if wrong else "matches" if has_matched else "inconclusive",
        first_wrong=wrong,
        stages=points.stages,
        tensors=compared,
        ignored=named.ignored | dict.fromkeys(unreached, "the reference has no hidden states by token there"),
    )


def _model(request: LayersRequest) -> tuple[Workspace, Pin]:
    if request.row and not request.model:
        workspace = Workspace.find()
        return workspace, read_row(workspace, request.row).model
    if request.model and not request.row:
        workspace = Workspace(Path.cwd())  # nothing is written there
        return workspace, make_pin(workspace, request.model, None, False)
    raise BadInput("name the model in one way: as a row, or with --model REPO_OR_DIR.")


def _prompt(workspace: Workspace, request: LayersRequest) -> Prompt | None:
    if sum(form is not None for form in (request.text, request.ids, request.index)) > 1:
        raise BadInput("give only one of --prompt, --ids and --index.")
    if request.ids is not None:
        words = re.findall(r"[^\s,\[\]]+", request.ids)
        return _of_ids([int(word) if word.isdecimal() else word for word in words], "--ids")
    if request.index is None:
        return None if request.text is None else convert({"text": request.text}, Prompt, "--prompt")
    if not request.row:
        raise BadInput("--index counts the prompts of a row, so it cannot go with --model.")
    prompts = read_golden(workspace, oracle_path(request.row)).prompts
    if request.index >= len(prompts):
        raise BadInput(f"the row {request.row} has the prompts 0 to {len(prompts) - 1}, and no prompt {request.index}.")
    return Prompt(ids=prompts[request.index].prompt_ids)


def _saved_prompt(tensor: Tensor) -> Prompt:
    """Read the IDs that were saved with the hidden states, and perhaps widened to float32 with them."""
    is_exact = tensor.dtype in (torch.float32, torch.float64) and bool((tensor.frac() == 0).all())
    return _of_ids((tensor.long() if is_exact else tensor).flatten().tolist(), f"the tensor {_IDS}")


def _of_ids(ids: list[object], where: str) -> Prompt:
    return convert({"ids": ids}, Prompt, where)


def _encoded(reference: Reference, prompt: Prompt) -> list[int]:
    return reference.encode("", prompt, "the prompt").prompt_ids


def _shown(ids: list[int]) -> str:
    return f"{', '.join(map(str, ids[:12]))}{', ...' if ids[12:] else ''} ({len(ids):,} in all)"


def _computed(named: NamedTensors) -> dict[Point, Tensor]:
    """Leave out the embeddings, which show only the weights' dtype, and the first layer's input, which may be them."""
    return {
        point: tensor
        for point, tensor in named.tensors.items()
        if point.stage != "embeddings" and (point.stage, point.side) != ("layers.0", "input")
    }


def _dtype(named: NamedTensors, declared: str | None) -> str:
    """Return the dtype whose noise is allowed: the engine's, or that of most of the files if they are coarser.

    If the engine's is not declared, values that all fit a 16-bit type show it. One such tensor may itself be the fault.
    """

    def is_in(dtype: str, tensor: Tensor) -> bool:
        kind, finite = getattr(torch, dtype), tensor[tensor.isfinite()]
        return bool(tensor.dtype == kind or (not declared and finite.any() and (finite.to(kind) == finite).all()))

    computed = _computed(named).values()
    for dtype in _COARSEST_FIRST:
        if dtype == declared or 2 * sum(is_in(dtype, tensor) for tensor in computed) > len(computed):
            return dtype
    return "float32"


def first_wrong_part(reference: Reference, model: Any, dtype: str, ids: list[int]) -> Cause | None:
    """Return the first block or norm that goes wrong, as a cause. `model` may have another device and attention."""
    points = Points(model)
    states = run_pass(model, ids, points.inside_layers, {})
    comparison = compare_tensors(reference, "", ids, {point.name: rows for point, rows in states.items()}, [], dtype)
    if not comparison.first_wrong:
        return None
    first, *others = [each for each in comparison.tensors if each.status == "wrong"]
    rest = f"{len(others)} of the other {len(states) - 1} parts are also wrong" if others else "no other is"
    evidence = (
        f"given its input, its output is off by {first.error:.2%} where rounding explains {first.limit:.2%}, and {rest}"
    )
    where = comparison.first_wrong.where
    return Cause("layer", f"{where} is the first part to go wrong", evidence, where)
