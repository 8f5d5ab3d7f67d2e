"""The settings that a change alters, and which of those let more output pass."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from parity.schema.review import Change

_LOOSER_WHEN_LARGER = ("limits.", "timeout", "gate.atol", "gate.rtol", "timing.max_", "noise.")
_LOOSER_WHEN_SMALLER = ("gate.within",)
_LOOSER_WHEN_OFF = ("logprobs", "tokenize", "ignore_eos")
"""These are on unless a target sets them."""
_PRECISION = {"float32": 3, "float16": 2, "bfloat16": 1}
_DEFAULTS = {"timeout": 600}


class Setting(NamedTuple):
    """A value under its dotted name. None stands for a value that is not set."""

    name: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.name}: {value_text(self.before)} -> {value_text(self.after)}"

    @property
    def is_loosened(self) -> bool:
        """Whether output that failed before may now pass. A limit that is set or unset counts, as it may be."""
        name = self.name
        before, after = (_DEFAULTS.get(name) if value is None else value for value in (self.before, self.after))
        if name.startswith(_LOOSER_WHEN_LARGER + _LOOSER_WHEN_SMALLER):
            if not (isinstance(before, int | float) and isinstance(after, int | float)):
                return True
            return after > before if name.startswith(_LOOSER_WHEN_LARGER) else after < before
        if name == "dtype":
            return _PRECISION.get(str(after), 0) < _PRECISION.get(str(before), 0)
        if name == "cases" and isinstance(after, list):
            return not isinstance(before, list) or not set(before) <= set(after)
        if name == "attention_sums":
            return bool(after != "float32")
        if name in ("required", "patch", "kernel_row"):
            return not after
        return (name == "gate" and after != "exact") or (name in _LOOSER_WHEN_OFF and after is False)


def value_text(value: Any) -> str:
    return "(not set)" if value is None else json.dumps(value, ensure_ascii=False)


def changed_settings(before: Any, after: Any, name: str = "") -> Iterator[Setting]:
    """Yield each value that differs between two tables, at any depth."""
    if before == after:
        return
    if not all(isinstance(value, dict | None) for value in (before, after)):
        yield Setting(name, before, after)
        return
    old, new = before or {}, after or {}
    for key in old | new:
        yield from changed_settings(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))


def loosened_settings(change: Change) -> list[Setting]:
    """Return the settings of an edited target or contract that let more output pass."""
    if change.key.kind not in ("target", "contract") or change.before is None or change.after is None:
        return []
    return [each for each in changed_settings(change.before, change.after) if each.is_loosened]
