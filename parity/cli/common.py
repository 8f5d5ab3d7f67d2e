"""What every command shares: its common options, and the one way to print."""

import json
from pathlib import Path
from typing import Annotated

import typer

from parity.host.console import printable

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]
Key = Annotated[
    Path | None, typer.Option("--key", metavar="KEY", help="The SSH key to sign with. Default: git's user.signingkey.")
]
WeightsFolder = Annotated[
    Path | None,
    typer.Option("--weights", metavar="DIR", help="A folder with the pinned files. They are still checked by hash."),
]


def group(help: str | None = None) -> typer.Typer:
    """Plain help text, because drawing it with rich would double the time that `--help` takes."""
    return typer.Typer(help=help, no_args_is_help=True, rich_markup_mode=None, add_completion=False)


def say(text: str) -> None:
    print(printable(text), flush=True)


def say_json(value: object) -> None:
    """Records may stand anywhere in `value`."""
    from parity.schema.codec import plain

    print(json.dumps(plain(value)), flush=True)
