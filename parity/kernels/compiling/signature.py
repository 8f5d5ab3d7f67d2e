"""Matching a specification to a kernel's arguments. Given a mismatch, Triton silently compiles a different kernel."""

import re
from dataclasses import dataclass
from typing import TypeVar

from parity.errors import BadInput, unknown
from parity.kernels.compiling.protocol import Constant, KernelSpec

T = TypeVar("T")

_TYPE = re.compile(r"(\*?(?:[iu](?:1|8|16|32|64)|bf16|fp(?:16|32|64)|fp8e(?:4nv|4b8|5|5b16)))(:16)?")


@dataclass(frozen=True, slots=True)
class Arguments:
    types: dict[str, str]
    """Each argument's type, in the kernel's order."""
    constants: dict[str, Constant]
    aligned: list[int]
    """The positions that are known to be multiples of 16."""


def resolve(spec: KernelSpec, names: list[str], declared: list[str], where: str) -> Arguments:
    """Return the arguments that a specification gives a kernel.

    `declared` are those that the kernel annotates as tl.constexpr.
    """
    types = _by_name(spec.signature, names, f"{where}: signature")
    if isinstance(spec.constexprs, dict):
        constants = _by_name(spec.constexprs, names, f"{where}: constexprs")
    else:
        places = [name for name in names if name in declared or types.get(name) == "constexpr"]
        if len(places) != len(spec.constexprs):
            raise BadInput(
                f"{where}: {len(spec.constexprs)} constexprs for the {len(places)} places {', '.join(places)} "
                "are ambiguous. Give each by name."
            )
        constants = dict(zip(places, spec.constexprs, strict=True))
    ordered, aligned = {}, []
    for index, name in enumerate(names):
        kind = types.get(name, "constexpr")
        if kind == "constexpr":
            if name not in constants:
                lacking = "value in constexprs" if name in declared or name in types else "type in signature"
                raise BadInput(f"{where}: the argument '{name}' has no {lacking}.")
        elif name in constants or name in declared:
            raise BadInput(f"{where}: '{name}' is ambiguous: it is a constexpr, yet signature makes it {kind}.")
        elif match := _TYPE.fullmatch(kind):
            kind = match[1]
            aligned += [index] if match[2] else []
        else:
            raise BadInput(f"{where}: '{kind}' is no type for '{name}'. Write it as *bf16, *fp32:16 or i32 are.")
        ordered[name] = kind
    return Arguments(ordered, constants, aligned)


def _by_name(given: dict[str, T], names: list[str], where: str) -> dict[str, T]:
    keys: dict[str, str] = {}
    for key in given:
        name = _name(key, names, where)
        if keys.setdefault(name, key) != key:
            raise BadInput(f"{where}: '{keys[name]}' and '{key}' are both position {names.index(name)}. Keep one.")
    return {name: given[key] for name, key in keys.items()}


def _name(key: str, names: list[str], where: str) -> str:
    if re.fullmatch(r"-?[0-9]{1,9}", key):
        if key.startswith("-") or int(key) >= len(names):
            raise BadInput(f"{where}: the index {key} is out of range: positions run from 0 to {len(names) - 1}.")
        return names[int(key)]
    if re.fullmatch(r"[(\[]?[0-9]+[,. ][0-9,. ]*[)\]]?", key):
        raise BadInput(f"{where}: the position '{key}' is ambiguous. Give one index or a name.")
    if key not in names:
        raise unknown("argument", key, names, where)
    return key
