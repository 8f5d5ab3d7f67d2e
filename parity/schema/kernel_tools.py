"""The checkers that can watch a kernel's run, such as sanitizers, and what each of them found."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from parity.schema.codec import FORMAT, Name, Record, Sha256
from parity.schema.row import Argv, Backend

Pattern = Annotated[str, Meta(min_length=1)]


class Tool(Record):
    """A checker, such as a sanitizer. The program under test is added to the end of `command`."""

    backend: Backend
    finding: Pattern
    """A pattern that matches a line of the tool's output when it has found something."""
    safe: Argv
    bug: Argv
    """The controls: a program that is correct, and one with a bug of the kind that the tool is there to find."""
    command: list[str] = []
    env: dict[str, str] = {}
    finished: Pattern | None = None
    """A pattern that matches the tool's output only if it watched the program to the end."""
    required: bool = True
    cases: Literal["all", "small"] = "all"
    """A slow tool may watch only the small cases, unless a run names others."""
    description: str = ""

    def __post_init__(self) -> None:
        for pattern in filter(None, (self.finding, self.finished)):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None


class Tools(Record):
    format: int = FORMAT
    tools: dict[Name, Tool] = {}


class ToolRun(Record):
    """A tool's result: whether it can run here, passed its controls and ran to the end, and what it found."""

    name: Name
    required: bool
    available: bool
    qualified: bool
    ran: bool
    findings: list[str] = []
    reason: str = ""
    """Why it is not available or not qualified, or did not run."""
    controls: dict[str, str] = {}
    executable: Sha256 | None = None

    @property
    def clean(self) -> bool:
        return self.qualified and self.ran and not self.findings
