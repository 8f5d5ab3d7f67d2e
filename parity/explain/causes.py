"""The records that an explanation is made of, and the causes among what has changed since the last pass."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import ParityError, brief
from parity.store.host.console import step
from parity.store.host.python import PACKAGE
from parity.store.ledger.compare import Difference
from parity.store.records.judgement import Cause

_SHOWN = 4


@dataclass(slots=True)
class Explanation:
    row: str
    target: str
    receipt: str
    verdict: str
    finding: str | None = None
    causes: list[Cause] = field(default_factory=list)
    """Likeliest first, and never empty."""
    last_pass: str | None = None
    differences: list[Difference] = field(default_factory=list)
    """From the last pass to this run."""
    reference_reproduces: bool | None = None
    notes: list[str] = field(default_factory=list)
    """What was checked and found in order, and what could not be checked."""
    unchecked: list[str] = field(default_factory=list)
    """The notes on what could not be checked, which even a short report shows."""

    def rank(self, causes: list[Cause]) -> None:
        """Take these causes, likeliest first, and of each name only the first."""
        first: dict[str, Cause] = {}
        for cause in causes:
            first.setdefault(cause.cause, cause)
        self.causes = list(first.values())

    def note_unchecked(self, text: str) -> None:
        self.notes.append(text)
        self.unchecked.append(text)

    @contextmanager
    def noting_errors(self, what: str) -> Iterator[None]:
        """Note evidence that cannot be had, so that the rest still counts. A mistake in parity's own code is raised."""
        try:
            with step(f"trying to {what}"):
                yield
        except ParityError as error:
            self.note_unchecked(f"Could not {what}: {str(error).splitlines()[0]}")
        except Exception as error:
            # An unusual architecture fails inside its own code or in one of torch's operations, as does a full memory.
            place = Path(traceback.extract_tb(error.__traceback__)[-1].filename).resolve()
            if place.is_relative_to(PACKAGE) and not isinstance(error, RuntimeError | MemoryError):
                raise
            self.note_unchecked(f"Could not {what} ({brief(error)}).")


def prompt_list(indices: list[int]) -> str:
    return f"prompt{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"


def difference_text(difference: Difference) -> str:
    def short(value: object) -> str:
        text = "unset" if value is None else str(value)
        return text[:12] if len(text) in (40, 64) and text.isalnum() else text[:80]

    return f"{difference.section} {difference.name}: {short(difference.first)} -> {short(difference.second)}"


def differences_text(differences: list[Difference]) -> str:
    more = f"; and {len(differences) - _SHOWN} more" if len(differences) > _SHOWN else ""
    return "; ".join(map(difference_text, differences[:_SHOWN])) + more


def changed_setting(differences: list[Difference]) -> Iterator[Cause]:
    """Yield the files and runtime that changed since the last pass. These rank below a fault that the output shows."""
    files = [each for each in differences if each.section == "artifacts" and each.name != "weights"]
    # A run that failed early has not yet shown its files or its runtime.
    if files := [each for each in files if each.second is not None]:
        summary = "the engine loaded other files than when it last passed"
        yield Cause("artifact", summary, differences_text(files), files[0].name, "artifact")
    machine = [each for each in differences if each.section in ("runtime", "device") and each.second is not None]
    machine += [each for each in differences if each.section == "environment"]
    if machine:
        summary = "the runtime has changed since the last pass"
        yield Cause("runtime", summary, differences_text(machine), machine[0].name, "environment")


def changed_code(differences: list[Difference]) -> Iterator[Cause]:
    """Yield a cause if the engine's executables changed since the last pass."""
    if programs := [each for each in differences if each.section == "executables" and each.name != "dump"]:
        yield Cause(
            "runtime", "the engine's code has changed since the last pass", differences_text(programs), programs[0].name
        )
