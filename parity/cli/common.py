"""What every command shares: its common options, and the one way to print."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

import typer

from parity.store.host.console import paused, write

if TYPE_CHECKING:
    from parity.store.workspace.root import Workspace

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]
Key = Annotated[
    Path | None, typer.Option("--key", metavar="KEY", help="The SSH key to sign with. Default: git's user.signingkey.")
]
WeightsFolder = Annotated[
    Path | None,
    typer.Option("--weights", metavar="DIR", help="A folder with the pinned files. They are still checked by hash."),
]
Row = Annotated[str, typer.Argument(metavar="ROW", help="The row's name.")]
Owner = Annotated[str, typer.Option(metavar="WHO", help="Who is responsible for the row. Default: git's user.email.")]
Finding = Annotated[str, typer.Argument(metavar="FINDING", help="The finding's ID, as `parity status` shows it.")]
ReferenceBackend = Annotated[Literal["cpu", "cuda", "rocm"], typer.Option(help="Where the reference runs.")]
_json_stream: ContextVar[TextIO] = ContextVar("json_stream")


def find_workspace() -> "Workspace":
    from parity.store.workspace.root import Workspace

    return Workspace.find()


def command_line(context: typer.Context) -> list[str]:
    """Return how parity was called, for a receipt, without the `-C` that says where the workspace is."""
    argv = list(context.obj or ())
    while argv and argv[0].startswith("-C"):
        del argv[: 2 if argv[0] == "-C" else 1]
    return ["parity", *argv]


def group(help: str | None = None) -> typer.Typer:
    """Return a group of commands. Its help is plain, since rich would double the time that `--help` takes."""
    return typer.Typer(help=help, no_args_is_help=True, rich_markup_mode=None, add_completion=False)


def say(text: str) -> None:
    write(text, sys.stdout)


def say_lines(lines: Iterable[str], styles: Mapping[str, str] | None = None) -> None:
    if text := "\n".join(lines):
        write(text, sys.stdout, styles)


def say_json(value: object) -> None:
    """Print `value`, which may hold records at any depth, as one line of JSON on the real stdout."""
    from parity.store.records.codec import plain

    text = json.dumps(plain(value))
    with paused():
        print(text, file=_json_stream.get(sys.stdout), flush=True)


@contextmanager
def stdout_kept_for_json() -> Iterator[None]:
    """Send whatever else is printed to stderr. Libraries, and other packages' engines, print as they please."""
    before = _json_stream.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _json_stream.reset(before)
