"""Making and taking in receipts: `run`, `reproduce` and `ingest`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from parity.cli.common import Finding, Json, WeightsFolder, command_line, group, say, say_json, say_lines, workspace
from parity.cli.job_options import (
    AllowKnown,
    DryRun,
    Export,
    NoRecord,
    Profile,
    Repeat,
    Require,
    Resume,
    Runtime,
    print_commands,
)
from parity.host import actions
from parity.host.console import note

if TYPE_CHECKING:
    from parity.workflows.run import RunResult
    from parity.workflows.session import Session

app = group()


def show_result(result: "RunResult", as_json: bool) -> None:
    """As each run ends. Why a target did not run goes to stderr, like any other error."""
    from parity.report.runs import result_lines

    if result.sealed is None:
        note("\n".join(result_lines(result)))
    elif not as_json:
        say_lines(result_lines(result))


@app.command()
def run(
    context: typer.Context,
    rows: Annotated[list[str] | None, typer.Argument(metavar="ROW...", help="The rows to run.")] = None,
    every_row: Annotated[bool, typer.Option("--all", help="Every target that can run here.")] = False,
    backend: Annotated[
        str | None, typer.Option(metavar="B", help="The target named B. With --all, every target on that backend.")
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="T", help="The target to run.")] = None,
    cases: Annotated[list[str] | None, typer.Option("--case", metavar="NAME", help="Run only this case.")] = None,
    repeat: Repeat = 1,
    weights: WeightsFolder = None,
    runtime: Runtime = None,
    dry_run: DryRun = False,
    resume: Resume = False,
    profile: Profile = False,
    no_record: NoRecord = False,
    allow_known: AllowKnown = False,
    require: Require = None,
    against: Annotated[
        str | None, typer.Option(metavar="REF", help="Also run in a clean worktree of REF, and compare.")
    ] = None,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="For `git bisect run`: record no finding, exit 0, 1 or 125.")
    ] = False,
    folder: Export = None,
    jobs: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="Run N targets at once on this machine.")] = 1,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run the Ith of N equal parts, from 1.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Send the targets to this Ray cluster.")] = None,
    as_json: Json = False,
) -> None:
    """Check targets against their goldens."""
    from parity.workflows.measure import RunOptions
    from parity.workflows.plan import Selection
    from parity.workflows.session import RunPolicy, Session

    session = Session(
        workspace(),
        Selection(rows or [], every_row, backend, target, shard),
        RunOptions(
            command_line(context), weights and weights.absolute(), cases or [], repeat, runtime, resume, profile
        ),
        RunPolicy(not no_record, allow_known, against, bisect, folder, jobs, ray, require or []),
    )
    carry_out(session, dry_run, as_json)


def carry_out(session: "Session", dry_run: bool, as_json: bool) -> None:
    from parity.report.runs import baseline_lines, missing_warnings, summary_json, summary_lines

    if dry_run:
        return print_commands(session.commands(), as_json)
    for result in session.results():
        show_result(result, as_json)
        if result in session.baselines and not as_json:
            say_lines(baseline_lines(session.baselines[result]))
    summary = session.summary()
    if as_json:
        say_json(summary_json(summary, session.baselines))
    else:
        say_lines(summary_lines(summary))
    for warning in () if session.names_targets else missing_warnings(summary):
        note(f"WARNING: {warning}")
        if actions.in_actions():
            print(actions.annotation("warning", warning, title="parity: a target did not run"))
    raise typer.Exit(session.exit_status(summary))


@app.command(hidden=True)
def job(order: str) -> None:
    """Carry out one order of --ray, for as long as stdin stays open."""
    from parity.host.process import exit_with_stdin
    from parity.workflows.runtime_job import carry_out

    exit_with_stdin()
    raise typer.Exit(carry_out(order))


@app.command()
def reproduce(
    context: typer.Context,
    finding: Finding,
    repeat: Repeat = 1,
    weights: WeightsFolder = None,
    runtime: Runtime = None,
    as_json: Json = False,
) -> None:
    """Run a finding again, and record whether it is the same failure."""
    from parity.report.runs import summary_json
    from parity.workflows.measure import RunOptions
    from parity.workflows.reproduce import reproduce
    from parity.workflows.run import RunSummary

    here = workspace()
    result, event = reproduce(here, finding, RunOptions(command_line(context), weights, repeat=repeat, runtime=runtime))
    summary = RunSummary.of(here, [result])
    show_result(result, as_json)
    if as_json:
        told = {"finding": finding, "outcome": event.outcome, "who": event.who, "where": event.where}
        say_json(summary_json(summary) | told)
    else:
        seen = {"same": "the same failure", "different": "a different failure", "passed": "not reproduced: it passed"}
        say(f"{finding}: {seen[event.outcome]}, for {event.who} on {event.where}")
    raise typer.Exit(summary.exit_status(each_must_run=True))


@app.command()
def ingest(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Receipts, or folders of them.")],
    no_record: NoRecord = False,
    allow_known: AllowKnown = False,
    as_json: Json = False,
) -> None:
    """Take in receipts made elsewhere. Failures open findings, and passes are judged again."""
    from parity.report.runs import summary_json, summary_lines
    from parity.workflows.ingest import ingest
    from parity.workflows.run import RunSummary

    here = workspace()
    summary = RunSummary.of(here, ingest(here, files, findings=not no_record), allow_known=allow_known)
    for result in summary.results:
        show_result(result, as_json)
    if as_json:
        say_json(summary_json(summary))
    else:
        say_lines(summary_lines(summary))
    raise typer.Exit(summary.exit_status(each_must_run=False))
