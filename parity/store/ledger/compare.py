"""What differs between two runs."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from parity.store.records.changes import changed_keys
from parity.store.records.codec import plain
from parity.store.records.receipt import Receipt, StoredOutput
from parity.store.records.trace import NO_TOKEN, Output


@dataclass(frozen=True, slots=True)
class Difference:
    section: str
    name: str
    first: Any
    second: Any


def differences(first: Receipt, second: Receipt) -> list[Difference]:
    """Return how two runs' settings, inputs, files, software and devices differ, in the order of `sections`."""
    old, new = sections(first), sections(second)
    return [
        Difference(section, name, old[section].get(name), new[section].get(name))
        for section in old
        for name in changed_keys(old[section], new[section])
    ]


def sections(receipt: Receipt) -> dict[str, dict[str, Any]]:
    """Return what a receipt says about its run, as named values grouped by topic."""
    identity = receipt.identity
    return {
        "run": {name: getattr(receipt, name) for name in ("row", "target", "engine", "backend", "dtype", "verdict")},
        "inputs": {key.replace(f"{receipt.row}/{receipt.target}", "*"): value for key, value in receipt.inputs.items()},
        "artifacts": {**identity.artifacts, "weights": identity.weights},
        "executables": {**identity.executables, "dump": identity.dump},
        "source": plain(receipt.source) or {},
        "runtime": identity.runtime,
        "device": {"platform": identity.platform, **identity.device},
        "environment": receipt.environment,
    }


@dataclass(frozen=True, slots=True)
class OutputDifference:
    prompt: int
    position: int | None
    """The position at which the token IDs first differ, or None if only log-probabilities do."""
    first: int | None
    second: int | None
    largest_shift: float | None
    """The most that a candidate's log-probability moved, in nats."""


@dataclass(frozen=True, slots=True)
class OutputComparison:
    """Two runs' outputs, side by side. Prompts are given by their index in the oracle."""

    compared: list[int] = field(default_factory=list)
    only_first: list[int] = field(default_factory=list)
    only_second: list[int] = field(default_factory=list)
    differences: list[OutputDifference] | None = None
    """None where nothing could be compared. An empty list means that the compared outputs are the same."""
    not_comparable: str | None = None
    """Why nothing could be compared."""
    ids_only: bool = False
    """Whether some compared output has no log-probabilities."""


def compare_outputs(first: Receipt, second: Receipt) -> OutputComparison:
    """Compare the prompts that both runs answered. Runs follow their oracle's prefixes, so it must be the same one."""
    oracles = [run.inputs.get(f"oracle:{run.row}") for run in (first, second)]
    if None in oracles:
        return OutputComparison(not_comparable="a kernel's run stores no outputs")
    if oracles[0] != oracles[1]:
        return OutputComparison(not_comparable="the two runs followed different oracles")
    old, new = ({stored.index: stored for stored in run.outputs} for run in (first, second))
    shared = sorted(old.keys() & new.keys())
    only_first, only_second = sorted(old.keys() - shared), sorted(new.keys() - shared)
    if not any(old[index].ids or new[index].ids for index in shared):
        answered = (any(stored.ids for stored in run.outputs) for run in (first, second))
        return OutputComparison([], only_first, only_second, not_comparable=_why_none_shared(*answered))
    found = [_difference(old[index], new[index]) for index in shared if old[index] != new[index]]
    ids_only = not all(_has_logprobs(outputs[index]) for outputs in (old, new) for index in shared)
    return OutputComparison(shared, only_first, only_second, found, ids_only=ids_only)


def _why_none_shared(first_has_outputs: bool, second_has_outputs: bool) -> str:
    if first_has_outputs == second_has_outputs:
        return "the two runs share no prompt" if first_has_outputs else "neither run has any output"
    return f"the {'second' if first_has_outputs else 'first'} run has no output"


def _has_logprobs(stored: StoredOutput) -> bool:
    return bool((Output.restored(stored).top_ids != NO_TOKEN).any())


def _difference(one: StoredOutput, other: StoredOutput) -> OutputDifference:
    import numpy as np

    pairs = enumerate(zip_longest(one.ids, other.ids))
    position, old, new = next(((at, old, new) for at, (old, new) in pairs if old != new), (None, None, None))
    a, b = (Output.restored(stored).head(min(len(one.ids), len(other.ids))) for stored in (one, other))
    same = (a.top_ids[:, :, None] == b.top_ids[:, None, :]) & (a.top_ids != NO_TOKEN)[:, :, None]
    with np.errstate(invalid="ignore"):
        shifts = np.abs(a.top_logprobs[:, :, None] - b.top_logprobs[:, None, :])[same]
    shifts = shifts[np.isfinite(shifts)]
    return OutputDifference(one.index, position, old, new, float(shifts.max()) if shifts.size else None)
