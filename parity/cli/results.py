"""Reading results: `status`, `history`, `show`, `compare` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from parity.cli.common import Json, Row, find_workspace, group, say, say_json, say_lines
from parity.cli.report.styles import STATUS_STYLES
from parity.errors import BadInput
from parity.store.host.console import note, paused
from parity.store.host.python import collector_paused

app = group()

ReceiptId = Annotated[str, typer.Argument(metavar="ID", help="The start of a receipt's ID, or its file.")]
_STDOUT = Path("-")


@app.command()
@collector_paused()
def status(
    row: Annotated[str | None, typer.Argument(metavar="[ROW]", help="Default: every row.")] = None,
    as_json: Json = False,
) -> None:
    """Show the matrix of rows and targets, and each finding's next step."""
    from parity.cli.report.matrix import overview_json, overview_lines
    from parity.run.status.overview import overview

    standing = overview(find_workspace(), [row] if row else None)
    if as_json:
        say_json(overview_json(standing))
    else:
        say_lines(overview_lines(standing), STATUS_STYLES)
    raise typer.Exit(standing.exit_status)


@app.command()
def history(
    row: Row,
    target: Annotated[str | None, typer.Option(metavar="T", help="Only this target.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=0, help="The last N runs, or 0 for all.")] = 50,
    as_json: Json = False,
) -> None:
    """List a row's runs, and how each prompt's first divergence moved."""
    from parity.cli.report.ledger import history_lines
    from parity.store.ledger.index import Ledger
    from parity.store.records.codec import plain
    from parity.store.workspace.rows import read_row, target_of

    workspace = find_workspace()
    ledger = Ledger(workspace)
    entries, divergences = ledger.history(row, target)[-limit:], ledger.first_divergences(row)
    if not entries:
        definition = read_row(workspace, row)
        if target:
            target_of(definition, row, target)
    if as_json:
        say_json({"runs": [plain(each) | {"first_divergences": divergences.get(each.id, {})} for each in entries]})
    elif entries:
        say_lines(history_lines(entries, divergences))
    else:
        say(f"no runs yet. Next: parity run {row}")


@app.command()
def show(
    name: Annotated[str, typer.Argument(metavar="ID", help="A receipt, finding, diagnosis or revision.")],
    as_json: Json = False,
) -> None:
    """Show a receipt in full, or the one that opened a finding."""
    from parity.cli.report.ledger import show_lines
    from parity.cli.report.reviews import subject_lines
    from parity.review.log.working_log import WorkingEventLog
    from parity.store.ledger import receipts
    from parity.store.records.review import Diagnosis, Revision

    log = WorkingEventLog(find_workspace())
    if (signed := log.event(name)) and isinstance(signed.event, Diagnosis | Revision):
        return say_json({"id": signed.id, **signed.content}) if as_json else say_lines(subject_lines(log, signed))
    stored = receipts.find(log.workspace, log.findings[name].first.receipt if name in log.findings else name)
    return say_json({"id": stored.id, **stored.content}) if as_json else say_lines(show_lines(stored))


@app.command()
def compare(first: ReceiptId, second: ReceiptId, as_json: Json = False) -> None:
    """Show what differs between two runs: artifacts, runtime and outputs."""
    from parity.cli.report.ledger import comparison_lines
    from parity.store.ledger import receipts
    from parity.store.ledger.compare import compare_outputs, differences

    workspace = find_workspace()
    one, other = (receipts.find(workspace, name).receipt for name in (first, second))
    found, outputs = differences(one, other), compare_outputs(one, other)
    if as_json:
        prompts = {"compared": outputs.compared, "only_first": outputs.only_first, "only_second": outputs.only_second}
        details = {"differences": found, "outputs": outputs.differences, "not_comparable": outputs.not_comparable}
        say_json(details | {"prompts": prompts})
    else:
        say_lines(comparison_lines(found, outputs))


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
    from parity.cli.report.data import report_data
    from parity.cli.report.exports import junit_report, markdown_report
    from parity.cli.report.page import html_report
    from parity.store.host.files import write_atomic
    from parity.store.workspace.outputs import remember

    forms = ((html, html_report), (markdown, markdown_report), (junit, junit_report))
    if not (wanted := [(path, render) for path, render in forms if path]):
        raise BadInput("say which report to write: --html FILE, --markdown FILE or --junit FILE.")
    paths = [path for path, _ in wanted]
    _check_destinations(paths, as_json)
    workspace = find_workspace()
    data = report_data(workspace)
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
