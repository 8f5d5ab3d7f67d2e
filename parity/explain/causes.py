"""The records that an explanation is made of."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import ParityError, brief
from parity.store.host.console import step
from parity.store.host.python import PACKAGE
from parity.store.ledger.compare import Difference
from parity.store.records.judgement import CauseName
from parity.store.records.review import Cause as Blame


@dataclass(frozen=True, slots=True)
class Cause:
    cause: CauseName
    summary: str
    """What is wrong, in a line that can stand in a diagnosis."""
    evidence: str
    where: str | None = None
    blame: Blame = "product"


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


def counted(positions: int) -> str:
    return f"{positions} position{'s' * (positions != 1)}"
