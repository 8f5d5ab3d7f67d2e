"""The errors that a user sees: a short message and an exit status, never a traceback."""

import difflib
from collections.abc import Iterable

OK, FAILED, BAD_INPUT, CANNOT_RUN = 0, 1, 2, 3
EXIT_STATUS = {"pass": OK, "fail": FAILED, "not-run": CANNOT_RUN}


class ParityError(Exception):
    exit_status = BAD_INPUT


class BadInput(ParityError):
    """Bad usage, a bad file, or a step that the review rules refuse."""


class CannotRun(ParityError):
    """A device, weights, a program or a server is missing. It is never a pass, and it opens no finding."""

    exit_status = CANNOT_RUN


class Lost(CannotRun):
    """A job that was started and never answered. Unlike a missing device, it counts even under --all."""


class DidNotStart(CannotRun):
    """The target's own code did not build or load. Where its device is present, that is exit 3 even under --all."""


class EngineFailure(ParityError):
    """An engine that had started did something wrong. It fails the run."""

    exit_status = FAILED

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def worst(statuses: Iterable[int]) -> int:
    """Return the exit status that wins where several apply: 2 beats 1, which beats 3."""
    return max(statuses, key=[OK, CANNOT_RUN, FAILED, BAD_INPUT].index, default=OK)


def unknown(what: str, name: str, known: Iterable[str], where: str = "") -> BadInput:
    """Return the error for a name that does not exist, suggesting the nearest one that does."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        hint = f"Did you mean '{close[0]}'?"
    elif names:
        hint = f"Choose from: {', '.join(names[:24])}{', ...' if len(names) > 24 else ''}."
    else:
        hint = "There are none."
    return BadInput(f"{where + ': ' if where else ''}unknown {what} '{name}'. {hint}")


def brief(error: BaseException, limit: int = 300) -> str:
    """Return a library's exception as one line."""
    first = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first[:limit]}".removesuffix(": ")
