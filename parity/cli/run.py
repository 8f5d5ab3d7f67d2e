"""Making and taking in receipts: `run`, `reproduce`, `ingest` and `forget`."""

import sys
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from parity.cli import job_options
from parity.cli.common import (
    Finding,
    Json,
    Row,
    WeightsFolder,
    command_line,
    find_workspace,
    group,
    say,
    say_json,
    say_lines,
)
from parity.cli.report.styles import RUN_STYLES
from parity.errors import FAILED, OK, BadInput
from parity.store.host import actions
from parity.store.host.console import note, write

if TYPE_CHECKING:
    from parity.run.plan import Selection
    from parity.run.record import RunPolicy
    from parity.run.result import RunResult
    from parity.store.records.job import RunOptions

app = group()


def show_result(result: "RunResult", verbose: bool, as_json: bool) -> None:
    """Print one run's result. The reason that a target did not run goes to stderr, like any other error."""
    from parity.cli.report.runs import result_lines

    if result.stored is None:
        write("\n".join(result_lines(result)), sys.stderr, RUN_STYLES)
    elif not as_json:
        say_lines(result_lines(result, verbose=verbose), RUN_STYLES)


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
    repeat: job_options.Repeat = 1,
    weights: WeightsFolder = None,
    runtime: job_options.Runtime = None,
    dry_run: job_options.DryRun = False,
    resume: job_options.Resume = False,
    profile: job_options.Profile = False,
    no_record: job_options.NoRecord = False,
    allow_known: job_options.AllowKnown = False,
    only: job_options.Only = False,
    require: job_options.Require = None,
    against: Annotated[
        str | None, typer.Option(metavar="REF", help="Also run in a clean worktree of REF, and compare.")
    ] = None,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="For `git bisect run`: record no finding, exit 0, 1 or 125.")
    ] = False,
    folder: job_options.Export = None,
    jobs: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="Run N targets at once on this machine.")] = 1,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run the Ith of N equal parts, from 1.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Send the targets to this Ray cluster.")] = None,
    executor: Annotated[
        str | None, typer.Option(metavar="NAME[:ARG]", help="Run the jobs with this executor, such as process:4.")
    ] = None,
    verbose: job_options.Verbose = False,
    as_json: Json = False,
) -> None:
    """Check targets against their goldens."""
    from parity.run.plan import Selection
    from parity.run.record import RunPolicy
    from parity.store.records.job import RunOptions

    places = [f"process:{jobs}" if jobs > 1 else None, ray and f"ray:{ray}", executor]
    if sum(map(bool, [*places, against or bisect])) > 1:
        raise BadInput("choose one of --jobs, --ray, --executor, and --against or --bisect.")
    if against and runtime:
        raise BadInput("--against cannot be combined with --runtime.")
    run_and_show(
        Selection(rows or [], every_row, backend, target, shard),
        RunOptions(command_line(context), weights and weights.absolute(), cases or [], repeat, runtime, profile),
        RunPolicy(not no_record, set_aside=bisect, resume=resume, require=require or [], export=folder),
        next(filter(None, places), None),
        against=against,
        allow_known=allow_known,
        only=only,
        dry_run=dry_run,
        verbose=verbose,
        as_json=as_json,
    )


def run_and_show(
    selection: "Selection",
    options: "RunOptions",
    policy: "RunPolicy",
    executor_name: str | None = None,
    *,
    against: str | None = None,
    allow_known: bool,
    only: bool,
    dry_run: bool,
    verbose: bool,
    as_json: bool,
) -> None:
    """Plan the jobs, run them, print each result as it comes, and exit with the status of the whole."""
    from parity.cli.report.runs import baseline_lines, exit_status_lines, missing_warnings, summary_json, summary_lines
    from parity.run.again import resolve_ref, run_against
    from parity.run.executor import executor_here, executor_named
    from parity.run.executors.container import job_command
    from parity.run.pipeline import run_jobs
    from parity.run.plan import plan
    from parity.run.result import RunSummary

    workspace = find_workspace()
    if against:
        resolve_ref(workspace, against)
    planned = plan(workspace, selection, options, policy.require)
    if dry_run:
        return job_options.print_commands([(job, job_command(job)) for job in planned.jobs], as_json)
    executor = executor_named(executor_name) if executor_name else executor_here(options.runtime)
    results, earlier_runs, jobs = [], {}, {(job.row_name, job.target_name): job for job in planned.jobs}
    for result in chain(planned.unreadable, run_jobs(workspace, planned.jobs, executor, policy)):
        results.append(result)
        show_result(result, verbose, as_json)
        if against and result.stored:
            earlier_runs[result] = run_against(jobs[result.row, str(result.target)], against, result.stored.receipt)
            say_lines(() if as_json else baseline_lines(earlier_runs[result]))
    summary = RunSummary.of(
        workspace, planned.in_order(results), selection.must_run, allow_known=allow_known, only=only
    )
    if as_json:
        say_json(summary_json(summary, earlier_runs))
    else:
        say_lines(summary_lines(summary), RUN_STYLES)
        say_lines(() if policy.set_aside else exit_status_lines(summary, offers_only=True))
    for warning in missing_warnings(summary) if selection.must_run != "each target" else ():
        note(f"WARNING: {warning}")
        if actions.in_actions():
            print(actions.annotation("warning", warning, title="parity: a target did not run"))
    if actions.in_actions():
        from parity.cli.report.runs import run_annotations, run_markdown

        for annotation in () if policy.set_aside else run_annotations(workspace, summary):
            print(annotation)
        actions.write_summary(run_markdown(summary))
    raise typer.Exit(summary.bisect_status if policy.set_aside else summary.exit_status)


@app.command(hidden=True)
def job(request: str) -> None:
    """Run one job for --ray, for as long as stdin stays open."""
    from parity.run.executors.worker import serve_request
    from parity.store.host.process import exit_with_stdin

    exit_with_stdin()
    raise typer.Exit(serve_request(request))


@app.command()
def reproduce(
    context: typer.Context,
    finding: Finding,
    repeat: job_options.Repeat = 1,
    weights: WeightsFolder = None,
    runtime: job_options.Runtime = None,
    verbose: job_options.Verbose = False,
    as_json: Json = False,
) -> None:
    """Run a finding again, and record whether it is the same failure."""
    from parity.cli.report.runs import summary_json
    from parity.run.again import reproduce
    from parity.run.executor import executor_here
    from parity.run.result import RunSummary
    from parity.store.records.job import RunOptions

    workspace = find_workspace()
    options = RunOptions(command_line(context), weights, repeat=repeat, runtime=runtime)
    result, event = reproduce(workspace, finding, options, executor_here(runtime))
    summary = RunSummary.of(workspace, [result], "each target")
    show_result(result, verbose, as_json)
    if as_json:
        extra = {"finding": finding, "outcome": event.outcome, "who": event.who, "where": event.where}
        say_json(summary_json(summary) | extra)
    else:
        outcomes = {
            "same": "the same failure",
            "different": "a different failure",
            "passed": "not reproduced: it passed",
        }
        say(f"{finding}: {outcomes[event.outcome]}, for {event.who} on {event.where}")
    raise typer.Exit(summary.exit_status)


@app.command()
def forget(
    row: Row,
    target: Annotated[str, typer.Option(metavar="T", help="The target whose failures to forget.")],
    as_json: Json = False,
) -> None:
    """Take a failed experiment out of the status.

    The target's uncommitted findings are discarded and its failing runs are set aside. Nothing is deleted. A committed
    finding stays, and the exit status is then 1. An earlier pass counts again only if the failures were of other
    sources, programs or inputs.
    """
    from parity.cli.report.runs import forget_lines
    from parity.run.forget import forget

    result = forget(find_workspace(), row, target)
    if as_json:
        say_json({"row": row, "target": target, **asdict(result)})
    else:
        say_lines(forget_lines(row, target, result))
    raise typer.Exit(FAILED if result.status == "failing" else OK)


@app.command()
def ingest(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Receipts, or folders of them.")],
    no_record: job_options.NoRecord = False,
    allow_known: job_options.AllowKnown = False,
    verbose: job_options.Verbose = False,
    as_json: Json = False,
) -> None:
    """Take in receipts made elsewhere. Failures open findings, and passes are judged again."""
    from parity.cli.report.runs import exit_status_lines, summary_json, summary_lines
    from parity.run.record import RunPolicy, ingest
    from parity.run.result import RunSummary

    workspace = find_workspace()
    results = ingest(workspace, files, RunPolicy(not no_record))
    summary = RunSummary.of(workspace, results, "any target", allow_known=allow_known)
    for result in summary.results:
        show_result(result, verbose, as_json)
    if as_json:
        say_json(summary_json(summary))
    else:
        say_lines([*summary_lines(summary), *exit_status_lines(summary, offers_only=False)], RUN_STYLES)
    raise typer.Exit(summary.exit_status)
