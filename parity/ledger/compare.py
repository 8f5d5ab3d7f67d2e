"""What differs between two runs."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from parity.schema.changes import changed_keys
from parity.schema.codec import plain
from parity.schema.receipt import Receipt, StoredOutput
from parity.schema.trace import NO_TOKEN, Output


@dataclass(frozen=True, slots=True)
class Difference:
    section: str
    name: str
    first: Any
    second: Any


def differences(first: Receipt, second: Receipt) -> list[Difference]:
    """By section: run, inputs, artifacts, executables, source, runtime, device and environment."""
    old, new = sections(first), sections(second)
    return [
        Difference(section, name, old[section].get(name), new[section].get(name))
        for section in old
        for name in changed_keys(old[section], new[section])
    ]


def sections(receipt: Receipt) -> dict[str, dict[str, Any]]:
    ran = receipt.identity
    return {
        "run": {name: getattr(receipt, name) for name in ("row", "target", "engine", "backend", "dtype", "verdict")},
        "inputs": {key.replace(f"{receipt.row}/{receipt.target}", "*"): value for key, value in receipt.inputs.items()},
        "artifacts": {**ran.artifacts, "weights": ran.weights},
        "executables": {**ran.executables, "dump": ran.dump},
        "source": plain(receipt.source) or {},
        "runtime": ran.runtime,
        "device": {"platform": ran.platform, **ran.device},
        "environment": receipt.environment,
    }


@dataclass(frozen=True, slots=True)
class OutputDifference:
    prompt: int
    position: int | None
    """Where the IDs first differ, if they do."""
    first: int | None
    second: int | None
    largest_shift: float | None
    """The most that a candidate's log-probability moved, in nats."""


def output_differences(first: Receipt, second: Receipt) -> list[OutputDifference] | None:
    """Both ran along the oracle's prefixes, so their outputs compare only if it was the same oracle."""
    if first.inputs.get(f"oracle:{first.row}") != second.inputs.get(f"oracle:{second.row}"):
        return None
    others = {stored.index: stored for stored in second.outputs}
    return [_difference(one, other) for one in first.outputs if (other := others.get(one.index)) and one != other]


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
