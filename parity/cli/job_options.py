"""The options that say where and how a job runs. `parity run` and `parity kernel run` share them."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from parity.cli.common import say_json, say_lines

if TYPE_CHECKING:
    from parity.store.workspace.job import JobSpec

NoRecord = Annotated[bool, typer.Option("--no-record", help="Judge without opening or closing a finding.")]
AllowKnown = Annotated[
    bool, typer.Option("--allow-known", help="Exit 0 where every failure is an open finding, unchanged.")
]
Only = Annotated[
    bool, typer.Option("--only", help="Exit with these targets' status alone, whatever the rest of their rows do.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Also print every check and every diverging prompt.")]
Require = Annotated[
    list[str] | None,
    typer.Option(metavar="BACKEND", help="Exit 3 unless every target on this backend really runs. Repeatable."),
]
Repeat = Annotated[int, typer.Option(metavar="N", min=1, max=100_000, help="Try N times. Any failed try fails.")]
Export = Annotated[
    Path | None, typer.Option("--export", metavar="DIR", help="Copy the receipts to DIR/pass/ and DIR/fail/.")
]
Runtime = Annotated[
    str | None, typer.Option(metavar="NAME", help="Run in this image of specs/runtimes.toml, with docker or podman.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print each job's command, and run nothing.")]
Resume = Annotated[
    bool, typer.Option("--resume", help="Reuse finished results whose sources and runtime match, as historical.")
]
Profile = Annotated[
    bool, typer.Option("--profile", help="Also record with rocprofv3 or ncu, and keep the trace beside the receipt.")
]


def print_commands(jobs: "list[tuple[JobSpec, list[str]]]", as_json: bool) -> None:
    if as_json:
        say_json({"commands": [{"row": job.row_name, "target": job.target_name, "argv": argv} for job, argv in jobs]})
    else:
        say_lines(f"# {job}\n{shlex.join(argv)}" for job, argv in jobs)
