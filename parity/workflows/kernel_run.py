"""A kernel row's target as a receipt, and the commands that read such receipts back."""

import re
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from parity import __version__
from parity.errors import BadInput, CannotRun, unknown
from parity.host.machine import environment
from parity.kernels import tools
from parity.kernels.gate import KernelPlan, cases_for, run_task
from parity.kernels.judge import failed_tries
from parity.kernels.labels import SOME_CASES, TRIAL, executables_of, judgement_of, kernel_labels
from parity.kernels.roles import environment_for
from parity.kernels.sources import RoleFile, changed_task, flaws, mismatches
from parity.ledger import receipts
from parity.ledger.index import Ledger
from parity.ledger.receipts import StoredReceipt
from parity.schema.codec import FORMAT, Record, convert, plain
from parity.schema.kernel import KernelReport
from parity.schema.receipt import Identity, Receipt
from parity.schema.row import Row
from parity.workflows.measure import EXIT_STATUS, RunOptions
from parity.workflows.runtime_binding import DIAGNOSTIC
from parity.workflows.runtime_profile import Recording, recording
from parity.workspace.items import inputs_of
from parity.workspace.kernels import CANDIDATE, read_contract, task_names, task_path
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace
from parity.workspace.rows import read_row, row_names, row_path, target_of
from parity.workspace.source import SourceTree

ENGINE = "kernel"
_OTHER_LABELS = re.compile(rf"image |{DIAGNOSTIC}|trace in |\S+ left no trace")
"""How the labels that an image or the profiler adds begin."""


class Settings(Record):
    """A kernel target's `options`."""

    tools: list[str] = []


def plan_for(row_name: str, row: Row, target_name: str, options: RunOptions) -> KernelPlan:
    target, where = target_of(row, row_name, target_name), f"{row_path(row_name)}: [targets.{target_name}]"
    if target.engine != ENGINE:
        raise BadInput(f"{where}: a kernel row's engine is '{ENGINE}', not '{target.engine}'.")
    own = convert(target.options, Settings, f"{where}: options").tools
    choices = replace(options.kernel, tools=[*own, *options.kernel.tools])
    cases, repeat = options.cases or target.cases or [], options.repeat if options.repeat > 1 else 0
    seconds = choices.timeout or target.timeout
    return KernelPlan(str(row.kernel), target.backend, cases, repeat, seconds, target.env, choices, row_name)


def measure_kernel(workspace: Workspace, row_name: str, row: Row, target_name: str, options: RunOptions) -> Receipt:
    plan, target = plan_for(row_name, row, target_name, options), row.targets[target_name]
    items, sources, started = row_items(workspace, row_name, row), SourceTree(workspace), time.perf_counter()
    whole = cases_for(read_contract(workspace, plan.task), plan.task, plan.backend, target.cases or [])
    if options.profile:
        with recording(workspace, plan.backend, kernel=True) as profile:
            report = run_task(workspace, plan)
            traces = [_profiled(workspace, plan, report, profile)]
    else:
        report, traces = run_task(workspace, plan), []
    some = not set(whole) <= set(report.cases)
    trial, machine = options.kernel.is_trial, report.machine
    device = {"type": plan.backend, **machine.device}
    return Receipt(
        format=FORMAT,
        row=row_name,
        target=target_name,
        created=report.created,
        command=options.command,
        parity=__version__,
        engine=ENGINE,
        backend=plan.backend,
        dtype=target.dtype,
        source=sources.describe_run(target.sources),
        identity=Identity(machine.platform, device, machine.runtime, executables_of(report)),
        environment=environment(),
        inputs=inputs_of(items, row_name, target_name, machine.platform),
        verdict=report.verdict,
        exit_status=EXIT_STATUS[report.verdict],
        seconds=round(time.perf_counter() - started, 3),
        judgement=judgement_of(report),
        outputs=[],
        labels=[*kernel_labels(report, trial=trial, some_cases=some), *traces],
        partial=some or trial,
        tries=options.repeat,
        failed_tries=failed_tries(report.contract, report.roles),
        kernel=plain(report),
    )


def _profiled(workspace: Workspace, plan: KernelPlan, report: KernelReport, profile: Recording) -> str:
    """In a process of its own, so that the profiler is in none of the report's timings."""
    candidate = RoleFile.candidate(workspace, plan.task, plan.choices.candidate)
    job = candidate.job(workspace, plan.task, report.contract, plan.backend, report.seed)
    command, env = [*profile.command, *tools.once_command(job, report.cases)], environment_for(plan.backend, plan.env)
    with tempfile.NamedTemporaryFile() as log:
        try:
            failure = tools.run_logged(command, workspace.root, env, plan.backend, plan.seconds, Path(log.name))
        except CannotRun as error:
            failure = f"could not run: {error}"
    return profile.keep() + (f" (the profiler {failure})" if failure else "")


def report_of(receipt: Receipt) -> KernelReport:
    if receipt.kernel is None:
        raise BadInput(f"that receipt is of {receipt.row}, which is no kernel row.")
    return convert(receipt.kernel, KernelReport, f"the kernel report of {receipt.row} {receipt.target}")


def verify(workspace: Workspace, name: str) -> tuple[StoredReceipt, list[str]]:
    """A receipt, or a row's last one, with the reasons why it no longer speaks for the files."""
    if "/" not in name and workspace.has(row_path(name)):
        if not (entries := Ledger(workspace).history(name)):
            raise CannotRun(f"{name} has not run here, so there is no report to verify.")
        name = entries[-1].id
    sealed = receipts.find(workspace, name)
    report = report_of(sealed.receipt)
    found = mismatches(workspace, report)
    if not report.planted:
        # It comes from parity's first release, whose harness is not this one. That alone does not outdate it.
        found = [reason for reason in found if reason != "harness has changed"]
    return sealed, found or ["its verdict is not its report's"] * (report.verdict != sealed.receipt.verdict)


def why_pass_is_invalid(workspace: Workspace, row: Row, receipt: Receipt) -> str | None:
    """Why a pass from elsewhere does not stand. Its readings are judged again, under the contract that is here."""
    if receipt.kernel is None:
        return "it holds no kernel report"
    report, plan = report_of(receipt), plan_for(receipt.row, row, receipt.target, RunOptions())
    if found := flaws(report):
        return f"its kernel report is no evidence, since {found[0]}"
    if (report.task, report.backend, report.verdict) != (plan.task, plan.backend, "pass"):
        return f"its kernel report is no pass of {plan.task} on {plan.backend}"
    if misstated := _misstated(receipt, report):
        return f"its {misstated} not what its kernel report shows"
    if receipt.partial:
        return None
    contract = read_contract(workspace, plan.task)
    if replace(report.contract, description="") != replace(contract, description=""):
        return "it was judged by another contract"
    if report.candidate != task_path(plan.task, CANDIDATE) or report.seed != contract.seed:
        return "it is a trial of another candidate or seed"
    if changed := changed_task(workspace, report):
        return f"it was made with another {changed[0]}"
    required = [name for name, tool in tools.chosen(workspace, plan.choices.tools).items() if tool.required]
    done = {*report.cases, *(tool.name for tool in report.tools if tool.clean)}
    missing = [
        name for name in (*cases_for(contract, plan.task, plan.backend, plan.cases), *required) if name not in done
    ]
    return f"it lacks {missing[0]}" if missing else None


def _misstated(receipt: Receipt, report: KernelReport) -> str | None:
    """Name the part of a pass's receipt that does not follow from its report, with its verb."""
    trial, some_cases = TRIAL in receipt.labels, SOME_CASES in receipt.labels
    own = [label for label in receipt.labels if not _OTHER_LABELS.match(label)]
    diagnostic = any(label.startswith(DIAGNOSTIC) for label in receipt.labels)
    identity, machine = receipt.identity, report.machine
    agrees = {
        "labels are": own == kernel_labels(report, trial=trial, some_cases=some_cases),
        "`partial` is": receipt.partial == (trial or some_cases or diagnostic),
        "executables are": identity.executables == executables_of(report),
        "machine is": identity.platform == machine.platform
        and identity.device == {"type": report.backend, **machine.device}
        and machine.runtime.items() <= identity.runtime.items(),
        "judgement is": receipt.judgement == judgement_of(report),
        "number of tries is": receipt.tries == max(report.repeat, 1),
    }
    return next((part for part, same in agrees.items() if not same), None)


def kernel_rows(workspace: Workspace, names: list[str], every: bool) -> dict[str, str]:
    """The task of each row that is asked for, by its own name or by its task's."""
    if every == bool(names):
        raise BadInput("name the tasks, or pass --all, but not both.")
    # Another row that cannot be read stops only a search through all of them.
    by_row = names and all(workspace.has(row_path(name)) for name in names)
    rows = {
        name: task for name in (names if by_row else row_names(workspace)) if (task := read_row(workspace, name).kernel)
    }
    if every and not rows:
        raise BadInput("there are no kernel rows here. `parity kernel copy --all` adds the five that parity ships.")
    chosen = dict(rows) if every else {}
    for name in names:
        if not (
            some := {name: rows[name]} if name in rows else {row: task for row, task in rows.items() if task == name}
        ):
            raise _no_such_task(workspace, name, [*rows, *rows.values()])
        chosen |= some
    return chosen


def _no_such_task(workspace: Workspace, name: str, known: list[str]) -> BadInput:
    from parity.workflows.kernel_tasks import shipped

    if name in task_names(workspace):
        return BadInput(f"no row tracks the task {name}. `parity kernel new {name}` writes one, and keeps its files.")
    if workspace.has(row_path(name)):
        return BadInput(f"{name} is a model row. Use `parity run {name}`.")
    if name in shipped():
        return BadInput(f"{name} is not in this workspace yet. `parity kernel copy {name}` adds it.")
    return unknown("kernel task", name, set(known))
