"""The problems that checking a changelog can find."""

from dataclasses import dataclass
from typing import Literal, get_args

Code = Literal[
    "duplicate-key",
    "unknown-key",
    "wrong-pr-link",
    "placeholder-pr-link",
    "malformed-pr-link",
    "malformed-upstream-link",
    "image-mismatch",
    "malformed-entry",
    "repeated-mapping-key",
    "duplicate-config",
    "changed-entry",
    "removed-entry",
    "unlogged-image-change",
    # These are only ever warnings, and have codes of their own so that a code alone says whether it blocks.
    "doubtful-image",
    "doubtful-pr-link",
    "overlapping-keys",
    "odd-field",
    "out-of-order",
    "repaired-entry",
]
CODES: tuple[Code, ...] = get_args(Code)
WARNINGS = frozenset(CODES[CODES.index("doubtful-image") :])


@dataclass(frozen=True, slots=True)
class ChangelogProblem:
    code: Code
    file: str
    line: int
    message: str
    expected: str | None = None
    """The right value, where there is one."""


def quoted(text: str, limit: int = 200) -> str:
    return f"'{text}'" if len(text) <= limit else f"'{text[:limit]}...'"
