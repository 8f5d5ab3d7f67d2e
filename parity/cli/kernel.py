"""`parity kernel`: gating, comparing and compiling GPU kernels."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from parity.cli import job_options
from parity.cli.common import Json, Owner, command_line, find_workspace, group, say, say_json, say_lines
from parity.cli.run import run_and_show
from parity.errors import CANNOT_RUN, FAILED, OK, BadInput, worst

app = group("Gate GPU kernels against their contracts.")

Tasks = Annotated[list[str] | None, typer.Argument(metavar="TASK...", help="Kernel tasks, or their rows.")]
Every = Annotated[bool, typer.Option("--all", help="Every task.")]
Cases = Annotated[list[str] | None, typer.Option("--case", metavar="NAME", help="Only this case.")]
Candidate = Annotated[
    str | None, typer.Option(metavar="FILE[:FUNCTION]", help="A kernel of your own, in place of the task's.")
]
_TIMEOUT = typer.Option(metavar="SECONDS", min=0.1, max=1e6, help="The deadline for each case.")


@app.command()
def run(
    context: typer.Context,
    tasks: Tasks = None,
    every: Every = False,
    backend: Annotated[str | None, typer.Option(metavar="B", help="The target named B: cpu, cuda or rocm.")] = None,
    target: Annotated[str | None, typer.Option(metavar="T", help="The target to run.")] = None,
    cases: Cases = None,
    repeat: job_options.Repeat = 1,
    candidate: Candidate = None,
    contract: Annotated[int | None, typer.Option(metavar="N", min=1, help="Judge by an earlier contract.")] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=2**63 - 1, help="Draw inputs and shapes with this seed.")
    ] = None,
    tools: Annotated[list[str] | None, typer.Option("--tool", metavar="TOOL", help="Also run this checker.")] = None,
    timeout: Annotated[float | None, _TIMEOUT] = None,
    runtime: job_options.Runtime = None,
    dry_run: job_options.DryRun = False,
    resume: job_options.Resume = False,
    profile: job_options.Profile = False,
    no_record: job_options.NoRecord = False,
    allow_known: job_options.AllowKnown = False,
    only: job_options.Only = False,
    require: job_options.Require = None,
    folder: job_options.Export = None,
    verbose: job_options.Verbose = False,
    as_json: Json = False,
) -> None:
    """Check a task's baseline and candidate, and on a GPU time them.

    With --candidate, --contract, --seed, --tool or --timeout the run is a trial: it has a receipt and an exit status,
    but neither passes nor fails the row.
    """
    from parity.kernels.sources import RoleFile
    from parity.kernels.tasks import kernel_rows
    from parity.run.plan import Selection
    from parity.run.record import RunPolicy
    from parity.store.records.job import RunOptions
    from parity.store.records.kernel_report import TrialOptions

    workspace = find_workspace()
    rows = kernel_rows(workspace, tasks or [], every)
    if candidate and len(set(rows.values())) > 1:
        raise BadInput("a kernel is written for one task. With --candidate, name only that one.")
    candidate = candidate and str(RoleFile.candidate(workspace, "", candidate))
    choices = TrialOptions(candidate, contract, seed, tools or [], timeout)
    run_and_show(
        Selection(list(rows), False, backend, target),
        RunOptions(command_line(context), None, cases or [], repeat, runtime, profile, choices),
        RunPolicy(not no_record, resume=resume, require=require or [], export=folder),
        allow_known=allow_known,
        only=only or choices.is_trial,  # a trial's exit status ignores its row's findings
        dry_run=dry_run,
        verbose=verbose,
        as_json=as_json,
    )


@app.command()
def compare(
    names: Annotated[
        list[str],
        typer.Argument(metavar="TASK [FIRST] SECOND | RECEIPT RECEIPT", help="FIRST defaults to the task's candidate."),
    ],
    backend: Annotated[Literal["cpu", "cuda", "rocm"] | None, typer.Option(help="The GPU to time on.")] = None,
    cases: Cases = None,
    timeout: Annotated[float, _TIMEOUT] = 600,
    as_json: Json = False,
) -> None:
    """Time two kernels in fresh processes, in the order A, B, B, A, or compare two stored runs."""
    from parity.errors import EXIT_STATUS
    from parity.kernels import compare as timing
    from parity.kernels.files import task_names
    from parity.kernels.plan import KernelPlan
    from parity.kernels.sources import RoleFile
    from parity.kernels.text import comparison_lines
    from parity.kernels.verify import report_of
    from parity.store.ledger import receipts

    workspace = find_workspace()
    if len(names) == 2 and not backend and names[0] not in task_names(workspace):
        found = timing.compare_reports(*(report_of(receipts.find(workspace, name).receipt) for name in names))
    elif len(names) in (2, 3) and backend:
        files = (RoleFile.candidate(workspace, names[0], name) for name in (None, *names[1:])[-2:])
        found = timing.compare(workspace, KernelPlan(names[0], backend, cases or [], seconds=timeout), *files)
    else:
        raise BadInput("give TASK, one or two files and --backend, or else two receipts.")
    if as_json:
        say_json(found)
    else:
        say_lines(comparison_lines(found))
    raise typer.Exit(EXIT_STATUS[found.verdict])


@app.command()
def peers(
    task: Annotated[str, typer.Argument(metavar="TASK", help="A kernel task.")],
    backend: Annotated[Literal["cpu", "cuda", "rocm"], typer.Option(help="The GPU to time on.")],
    more: Annotated[list[str] | None, typer.Option("--peer", metavar="FILE[:FUNCTION]", help="One more peer.")] = None,
    candidate: Candidate = None,
    cases: Cases = None,
    jobs: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Kernels to check at once.")] = 1,
    unlisted: Annotated[int, typer.Option(metavar="N", min=0, max=1000, help="Shapes to draw and time as well.")] = 5,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=2**63 - 1, help="Draw these shapes again.")
    ] = None,
    timeout: Annotated[float, _TIMEOUT] = 600,
    as_json: Json = False,
) -> None:
    """Time the candidate beside the fastest of the task's baseline and peers that meets the contract."""
    from parity.kernels.files import read_contract
    from parity.kernels.peers import peer_files, peer_lines, time_beside_peers
    from parity.kernels.plan import KernelPlan
    from parity.kernels.sources import RoleFile
    from parity.store.records.kernel_report import TrialOptions

    workspace = find_workspace()
    read_contract(workspace, task)
    files = RoleFile.candidate(workspace, task, candidate), peer_files(workspace, task, more or [])
    plan = KernelPlan(task, backend, cases or [], seconds=timeout, trial=TrialOptions(seed=seed))
    found = time_beside_peers(workspace, plan, *files, jobs, unlisted)
    if as_json:
        say_json(found)
    else:
        say_lines(peer_lines(found))
    raise typer.Exit(found.exit_status)


@app.command()
def verify(
    name: Annotated[str, typer.Argument(metavar="RECEIPT|TASK", help="An ID, a file, or a task for its last run.")],
    as_json: Json = False,
) -> None:
    """Say whether a report is finalized and still matches the files. Exit 1 if not."""
    from parity.kernels.verify import verify

    stored, mismatches = verify(find_workspace(), name)
    receipt = stored.receipt
    if as_json:
        say_json({"receipt": stored.id, "matches": not mismatches, "verdict": receipt.verdict, "reasons": mismatches})
    else:
        state = "no longer matches the files" if mismatches else "is finalized and matches the files"
        say(f"receipt {stored.id[:12]} ({receipt.row} {receipt.target}, {receipt.verdict}, historical) {state}")
        say_lines(f"  {reason}" for reason in mismatches)
    raise typer.Exit(FAILED if mismatches else OK)


@app.command("compile")
def compile_(
    arches: Annotated[list[str], typer.Option("--arch", metavar="ARCH", help="gfx950, gfx942 or sm_90.")],
    tasks: Tasks = None,
    every: Every = False,
    candidate: Candidate = None,
    spec: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compile the kernels that this file lists, in place of a task.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            metavar="FILE[:FUNCTION]",
            help="Compile every kernel of a HIP file, or those that a Python file's main() launches through FlyDSL.",
        ),
    ] = None,
    includes: Annotated[
        list[Path] | None,
        typer.Option("--include", metavar="DIR", exists=True, file_okay=False, help="Headers for --source."),
    ] = None,
    matrix: Annotated[bool, typer.Option("--matrix", help="--source must use a matrix instruction.")] = False,
    timeout: Annotated[float, _TIMEOUT] = 600,
    as_json: Json = False,
) -> None:
    """Compile every launch without a GPU. Fail on a spill, too much LDS, or a product with no matrix instruction."""
    from parity.kernels.compiling.gate import CompileOptions, compile_all, exit_status
    from parity.kernels.sources import RoleFile
    from parity.kernels.tasks import kernel_rows
    from parity.kernels.text import compile_lines

    if spec and (tasks or every or candidate):
        raise BadInput("pass --spec or name tasks, not both.")
    if source and (spec or tasks or every or candidate):
        raise BadInput("--source stands alone. To hold a file to a task's contract, pass it as --candidate.")
    if (includes or matrix) and not source:
        raise BadInput("--include and --matrix go with --source.")
    workspace = None if spec or source else find_workspace()
    names = list(dict.fromkeys(kernel_rows(workspace, tasks or [], every).values())) if workspace else []
    reports = []
    controls: dict[str, int] = {}
    file = RoleFile.given(source) if source else None
    options = CompileOptions(workspace, names, candidate, spec, file, includes or [], matrix, timeout)
    for report, spills in compile_all(options, arches):
        reports.append(report)
        controls |= {report.arch: spills} if spills else {}
        say_lines(() if as_json else compile_lines(report))
    if as_json:
        say_json({"results": reports, "control_spills": controls})
    else:
        say_lines(f"the oversized control for {arch} was caught: {count:,} spills" for arch, count in controls.items())
        say("compiling proves no result: only a run on the GPU can pass")
    raise typer.Exit(exit_status(reports, each_must_run=not every))


@app.command()
def qualify(
    names: Annotated[list[str], typer.Argument(metavar="TOOL...", help="Such as compute-sanitizer or gpu-asan.")],
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=0.1, max=1e6, help="For each control.")] = 600,
    as_json: Json = False,
) -> None:
    """Run a tool's safe and known-bug controls. Exit 1 if either goes wrong, and 3 if the tool cannot run."""
    from parity.kernels import tools
    from parity.kernels.text import tool_json, tool_lines

    workspace, runs = find_workspace(), []
    for name, tool in tools.chosen(workspace, names).items():
        found = tools.qualify(workspace, name, tool, timeout, {})
        runs.append(found)
        if not as_json:
            say_lines(tool_lines(found))
            say_lines(f"  {control} control: {outcome}" for control, outcome in found.controls.items())
    if as_json:
        say_json({"tools": [*map(tool_json, runs)]})
    raise typer.Exit(worst(OK if each.qualified else FAILED if each.available else CANNOT_RUN for each in runs))


@app.command()
def new(
    task: Annotated[str, typer.Argument(metavar="TASK", help="The new task's name.")],
    owner: Owner = "",
    as_json: Json = False,
) -> None:
    """Start a task: a contract, a reference, a baseline, an empty candidate and a row."""
    from parity.kernels.tasks import new_task

    _show_written(new_task(find_workspace(), task, owner), task, as_json)


@app.command()
def copy(tasks: Tasks = None, every: Every = False, owner: Owner = "", as_json: Json = False) -> None:
    """Copy tasks that parity ships into this workspace, each with a row. Without a name, all five."""
    from parity.kernels.tasks import copy_tasks, shipped

    names = tasks if tasks and not every else shipped()
    _show_written(copy_tasks(find_workspace(), names, owner), " ".join(tasks or ["--all"]), as_json)


def _show_written(paths: list[str], names: str, as_json: bool) -> None:
    if as_json:
        return say_json({"written": paths})
    say_lines([*(f"wrote {path}" for path in paths), f"next: parity kernel run {names} --backend cpu"])
