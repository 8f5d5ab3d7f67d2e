"""`parity report`."""

from pathlib import Path
from typing import Annotated

import typer

from parity.cli.common import Json, find_workspace, group, say_json
from parity.errors import BadInput
from parity.host.console import note, paused

app = group()

_STDOUT = Path("-")


@app.command()
def report(
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="One page that needs no server or network.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="For a pull request or a job summary.")] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="JUnit XML, with one case for each target.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write every row's status as HTML, Markdown or JUnit XML.

    A FILE of - is stdout. The exit status is 0 once the reports are written, even if rows are failing.
    """
    from parity.host.files import write_atomic
    from parity.report.data import report_data
    from parity.report.exports import junit_report, markdown_report
    from parity.report.page import html_report
    from parity.workspace.outputs import remember

    forms = ((html, html_report), (markdown, markdown_report), (junit, junit_report))
    if not (wanted := [(path, render) for path, render in forms if path]):
        raise BadInput("say which report to write: --html FILE, --markdown FILE or --junit FILE.")
    paths = [path for path, _ in wanted]
    _check_destinations(paths, as_json)
    data = report_data(workspace := find_workspace())
    for path, render in wanted:
        text = render(data)
        if path == _STDOUT:
            with paused():
                typer.echo(text, nl=False)
        elif _is_stream(path):
            with paused():
                path.write_text(text, encoding="utf-8")
        else:
            write_atomic(path.resolve(), text.encode())
            remember(workspace, [path])
            note(f"wrote {path}")
    if as_json:
        say_json({"written": list(map(str, paths))})


def _is_stream(path: Path) -> bool:
    """Return whether this is stdout, a pipe or a device, which is written to and must not be replaced."""
    return path == _STDOUT or (path.exists() and not path.is_file())


def _check_destinations(paths: list[Path], as_json: bool) -> None:
    """Refuse, before anything is written, destinations at which a report would be lost."""
    if as_json and _STDOUT in paths:
        raise BadInput("--json keeps stdout for itself, so a report cannot go to -. Name a file.")
    files = [path.resolve() for path in paths if not _is_stream(path)]
    for path in paths:
        if path != _STDOUT and path.is_dir():
            raise BadInput(f"{path} is a folder. Name the file to write.")
        if files.count(path.resolve()) > 1:
            raise BadInput(f"two reports would both be written to {path}. Give each a file of its own.")
