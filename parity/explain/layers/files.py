"""Hidden states in safetensors and NumPy files, and the points in the model that their names stand for."""

import io
import re
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from parity.errors import BadInput, brief, unknown
from parity.explain.layers.points import Point, Points
from parity.store.host.files import read_bytes, write_atomic
from parity.store.records.codec import convert, parse_json, parse_toml

_SUFFIXES = (".safetensors", ".npy", ".npz")
_HOW_TO_SAVE = "Save the tensors as .safetensors, .npy or .npz."
_NUMBER = "{n}"


def read_tensors(paths: list[Path]) -> dict[str, Tensor]:
    """Return the tensors of some files and folders by name. That of a .npy file is the file's own.

    Where files use the same name, each gets its file's name in its place, or in front if the file holds several.
    """
    files = {file: _read(file) for path in paths for file in _files_in(path)}
    uses = Counter(name for tensors in files.values() for name in tensors)
    found: dict[str, Tensor] = {}
    for file, tensors in files.items():
        for name, tensor in tensors.items():
            unique = name if uses[name] == 1 else file.stem if len(tensors) == 1 else f"{file.stem}/{name}"
            if unique in found:
                raise BadInput(f"{file} and an earlier file both give the tensor '{unique}'. Leave one of them out.")
            found[unique] = tensor
    return found


def _files_in(path: Path) -> list[Path]:
    if not path.exists():
        raise BadInput(f"cannot read {path}: no such file or folder.")
    if not path.is_dir():
        return [path]
    if not (files := sorted(file for file in path.glob("[!.]*") if file.suffix in _SUFFIXES)):
        raise BadInput(f"{path} holds no tensors. {_HOW_TO_SAVE}")
    return files


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix not in _SUFFIXES:
        raise BadInput(f"cannot read {path}: parity loads neither pickles nor raw bytes. {_HOW_TO_SAVE}")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {path.stem: _from_numpy(loaded)}
        with loaded:
            return {name: _from_numpy(loaded[name]) for name in loaded.files}
    except (SafetensorError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise BadInput(f"cannot read {path} as tensors ({brief(error)}).") from None


def _from_numpy(array: Any) -> Tensor:
    if array.dtype.kind == "V" and array.itemsize == 2:  # how JAX, MLX and ml_dtypes write bfloat16
        return torch.from_numpy(array.copy().view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _as_floats(tensor: Tensor, name: str) -> Tensor:
    """Return hidden states in a floating-point type. NumPy lacks bfloat16, so 16-bit integers are taken as its bits."""
    if tensor.dtype in (torch.uint16, torch.int16):
        return tensor.view(torch.bfloat16)
    if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise BadInput(f"the tensor '{name}' holds {str(tensor.dtype).removeprefix('torch.')}. Save it as float32.")
    return tensor


def check_destination(path: Path) -> None:
    if path.suffix not in (".safetensors", ".npz"):
        raise BadInput(f"cannot write {path}: its name must end in .safetensors or .npz.")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    if path.suffix == ".safetensors":
        return write_atomic(path, save({name: tensor.contiguous() for name, tensor in tensors.items()}))
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    write_atomic(path, archive.getvalue())


@dataclass(frozen=True, slots=True)
class NameRule:
    """An engine's name for a tensor, and parity's. In both, {n} stands for a layer's number."""

    theirs: str
    ours: str
    must_apply: bool = False

    def __post_init__(self) -> None:
        if _NUMBER in self.ours and _NUMBER not in self.theirs:
            raise BadInput(f"the map takes '{self.theirs}' to '{self.ours}', but only the second has a {_NUMBER}.")

    def rename(self, name: str) -> str | None:
        if not (match := re.fullmatch(r"(\d+)".join(map(re.escape, self.theirs.split(_NUMBER))), name)):
            return None
        return self.ours.replace(_NUMBER, str(int(match[1]))) if match.groups() else self.ours


def read_rules(given: list[str]) -> list[NameRule]:
    """Return the rules that --map gives, each as THEIRS=OURS or as a JSON or TOML file of such pairs."""
    rules = []
    for each in given:
        if "=" in each:
            theirs, _, ours = each.rpartition("=")
            rules.append(NameRule(theirs.strip(), ours.strip(), must_apply=True))
        else:
            parse = parse_toml if each.endswith(".toml") else parse_json
            pairs = convert(parse(read_bytes(Path(each)), each), dict[str, str], each)
            rules += [NameRule(theirs, ours) for theirs, ours in pairs.items()]
    return rules


@dataclass(frozen=True, slots=True)
class NamedTensors:
    tensors: dict[Point, Tensor] = field(default_factory=dict)
    sources: dict[Point, str] = field(default_factory=dict)
    ignored: dict[str, str] = field(default_factory=dict)
    """The tensors that belong to no point, each with the reason."""


def match_names(tensors: dict[str, Tensor], given: list[NameRule], points: Points) -> NamedTensors:
    """Give each tensor to its point. A name that no rule changes is taken as parity's own."""
    # transformers lists each layer's input, and then the output of the final norm.
    rules = [
        *given,
        NameRule(f"hidden_states.{points.depth}", "norm"),
        NameRule("hidden_states.{n}", "layers.{n}.input"),
    ]
    named, applied = NamedTensors(), set()
    for name, tensor in _unstacked(tensors, rules).items():
        rule = next((each for each in rules if each.rename(name)), None)
        ours = (rule and rule.rename(name)) or name
        if (point := points.find(ours)) is None:
            named.ignored[name] = f"the model has no {ours}" if rule else "no rule maps its name"
            continue
        applied.add(rule)
        if point in named.tensors:
            named.ignored[name] = f"{named.sources[point]} is also {point.name}"
        else:
            named.tensors[point], named.sources[point] = _as_floats(tensor, name), name
    for rule in given:
        if rule.must_apply and rule not in applied:
            raise _unused(rule, list(tensors), points)
    if not named.tensors:
        raise BadInput(
            f"none of the tensors has a name that parity knows. {_listed(list(tensors))} Say what they are, "
            "as in --map 'l_out-{n}=layers.{n}'."
        )
    return named


def _unstacked(tensors: dict[str, Tensor], rules: list[NameRule]) -> dict[str, Tensor]:
    """Split each tensor `x` along its first axis, if a rule asks for `x.{n}`."""
    stacks = {rule.theirs.removesuffix(f".{_NUMBER}") for rule in rules} - {rule.theirs for rule in rules}
    split = {name: tensor for name, tensor in tensors.items() if name in stacks and tensor.ndim > 1}
    pieces = {f"{name}.{number}": piece for name, tensor in split.items() for number, piece in enumerate(tensor)}
    return {name: tensor for name, tensor in tensors.items() if name not in split} | pieces


def _unused(rule: NameRule, names: list[str], points: Points) -> BadInput:
    if ours := next(filter(None, map(rule.rename, names)), None):
        return unknown("point of the model", ours, [point.name for point in points.usual], "--map")
    return BadInput(f"--map: no tensor is named '{rule.theirs}'. {_listed(names)}")


def _listed(names: list[str]) -> str:
    patterns = list(dict.fromkeys(re.sub(r"\d+", _NUMBER, name, count=1) for name in names))
    return f"The files hold: {', '.join(patterns[:12]) or 'nothing'}{', ...' if patterns[12:] else ''}."
