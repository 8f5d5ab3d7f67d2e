"""What every command shares: its common options, and the one way to print."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import typer

from parity.host.console import printable

if TYPE_CHECKING:
    from parity.workspace.root import Workspace

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]
Key = Annotated[
    Path | None, typer.Option("--key", metavar="KEY", help="The SSH key to sign with. Default: git's user.signingkey.")
]
WeightsFolder = Annotated[
    Path | None,
    typer.Option("--weights", metavar="DIR", help="A folder with the pinned files. They are still checked by hash."),
]
Row = Annotated[str, typer.Argument(metavar="ROW", help="The row's name.")]
Owner = Annotated[str, typer.Option(metavar="WHO", help="Who answers for the row. Default: git's user.email.")]
Finding = Annotated[str, typer.Argument(metavar="FINDING", help="The finding's ID, as `parity status` shows it.")]
ReferenceBackend = Annotated[Literal["cpu", "cuda", "rocm"], typer.Option(help="Where the reference runs.")]
_json_stream: ContextVar[TextIO] = ContextVar("json_stream")


def workspace() -> "Workspace":
    from parity.workspace.root import Workspace

    return Workspace.find()


def command_line(context: typer.Context) -> list[str]:
    """How parity was called, for a receipt. Where the workspace lies is left out."""
    argv = list(context.obj or ())
    while argv and argv[0].startswith("-C"):
        del argv[: 2 if argv[0] == "-C" else 1]
    return ["parity", *argv]


def group(help: str | None = None) -> typer.Typer:
    """Plain help text, because drawing it with rich would double the time that `--help` takes."""
    return typer.Typer(help=help, no_args_is_help=True, rich_markup_mode=None, add_completion=False)


def say(text: str) -> None:
    print(printable(text), flush=True)


def say_lines(lines: Iterable[str]) -> None:
    if text := "\n".join(lines):
        say(text)


def say_json(value: object) -> None:
    """Records may stand anywhere in `value`."""
    from parity.schema.codec import plain

    print(json.dumps(plain(value)), file=_json_stream.get(sys.stdout), flush=True)


@contextmanager
def stdout_kept_for_json() -> Iterator[None]:
    """Send whatever else is printed to stderr. Libraries, and other packages' engines, print as they please."""
    before = _json_stream.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _json_stream.reset(before)
