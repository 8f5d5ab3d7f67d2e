"""What a receipt says about a kernel report, and whether a stored one still holds for the files that are here."""

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.kernels import tools
from parity.kernels.files import CANDIDATE, is_candidate_file, read_contract, task_path
from parity.kernels.judge import advisories, failed_tries, inconclusive, why_report_is_invalid, would_catch
from parity.kernels.plan import cases_for, plan_for
from parity.kernels.shapes import shapes_to_check
from parity.kernels.sources import RoleFile, changed_imports, changed_task, hash_sources
from parity.store.host.words import count
from parity.store.ledger import receipts
from parity.store.ledger.index import Ledger
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.changes import changed_keys
from parity.store.records.job import Measurement
from parity.store.records.judgement import Judgement
from parity.store.records.kernel_report import KernelReport
from parity.store.records.labels import PLACEMENT_LABELS, Label
from parity.store.records.receipt import Identity, Receipt
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import row_path

INTERPRETED = "interpreted on the CPU: small cases, correctness only"


def measurement_of(report: KernelReport, *, trial: bool, some_cases: bool) -> Measurement:
    """Return all that a receipt says about a report. A receipt from another machine must agree with it."""
    machine = report.machine
    return Measurement(
        Identity(machine.platform, {"type": report.backend, **machine.device}, machine.runtime, _executables(report)),
        _judgement(report),
        labels=_labels(report, trial=trial, some_cases=some_cases),
        can_pass=report.verdict == "pass",
        partial=some_cases or trial,
        tries=max(report.repeat, 1),
        failed_tries=failed_tries(report.contract, report.roles),
        report=report,
    )


def _labels(report: KernelReport, *, trial: bool, some_cases: bool) -> list[str]:
    """Return the labels that follow from a report. The image and the profiler add their own."""
    labels = {
        INTERPRETED: report.backend == "cpu",
        Label.TRIAL.text(): trial,
        Label.SOME_CASES.text(): some_cases and not trial,
    }
    stops = [f"the {role} stopped early: {run.cannot_run}" for role, run in report.roles.items() if run.cannot_run]
    missed = [
        f"the {role} misses the advisory check {advisory.check}"
        for role, run in sorted(report.roles.items())
        for advisory in advisories(report.contract, role, run)
    ]
    # A failure needs no more evidence, and the checks that follow a wrong first answer are skipped on purpose.
    reasons = inconclusive(report) if report.verdict != "fail" else []
    return [*(label for label, holds in labels.items() if holds), *stops, *missed, *_left_to_torch(report), *reasons]


def _left_to_torch(report: KernelReport) -> list[str]:
    """Say where the candidate's speed is not its own. That fails nothing."""
    runs = [run for case, run in report.roles["candidate"].cases.items() if case in report.cases]
    products = ", ".join(sorted({name for run in runs for name in run.torch_products}))
    if runs and all(run.only_torch for run in runs):
        return ["the candidate has no kernel of its own: it only calls torch, the baseline's library"]
    leaning = [run for run in runs if run.only_torch or run.torch_products]
    cases = f"{len(leaning)} of {count(len(runs), 'case')}"
    return [f"the candidate leaves {products or 'all'} to torch, the baseline's library, on {cases}"] if leaning else []


def _executables(report: KernelReport) -> dict[str, str]:
    """Return the hashes of the software under test: the candidate, its helpers and what it imported."""
    own = {name: found for name, found in report.sources.items() if is_candidate_file(name)}
    return own | report.roles["candidate"].imported


def _judgement(report: KernelReport) -> Judgement:
    reason = "; ".join(inconclusive(report)) if report.verdict == "not-run" else None
    return Judgement("contract", "reference", [], report.problems, report.checks, reason, would_catch(report))


def report_of(receipt: Receipt) -> KernelReport:
    """Return a receipt's kernel report. Raise BadInput if it has none."""
    if receipt.kernel is None:
        raise BadInput(f"that receipt is of {receipt.row}, which is no kernel row.")
    return receipt.kernel


def verify(workspace: Workspace, name: str) -> tuple[StoredReceipt, list[str]]:
    """Return the named receipt, or a row's last one, with the ways in which it no longer matches the files."""
    if "/" not in name and workspace.has(row_path(name)):
        if not (entries := Ledger(workspace).history(name)):
            raise CannotRun(f"{name} has not run here, so there is no report to verify.")
        name = entries[-1].id
    stored = receipts.find(workspace, name)
    report = report_of(stored.receipt)
    reasons = _mismatches(workspace, report)
    if not reasons and report.verdict != stored.receipt.verdict:
        reasons = ["its verdict is not its report's"]
    return stored, reasons


def _mismatches(workspace: Workspace, report: KernelReport) -> list[str]:
    """Return how a report differs from today's files. It is judged by its own contract, never by a later one."""
    if reason := why_report_is_invalid(report):
        return [reason]
    try:
        own = report.candidate == task_path(report.task, CANDIDATE)
        candidate = RoleFile.candidate(workspace, report.task, None if own else report.candidate, workspace.root)
        names = changed_keys(report.sources, hash_sources(workspace, report.task, candidate))
    except BadInput as error:
        return [str(error).partition(". ")[0].rstrip(".")]
    for run in report.roles.values():
        names += changed_imports(workspace, run.imported)
    return [f"{name} has changed" for name in dict.fromkeys(names)]


def why_pass_is_invalid(job: JobSpec, receipt: Receipt) -> str | None:
    """Return why a pass from another machine does not count here, or None.

    Its readings are judged again, and its contract must be this workspace's.
    """
    if receipt.kernel is None:
        return "it holds no kernel report"
    workspace, report, plan = job.workspace, receipt.kernel, plan_for(job)
    if reason := why_report_is_invalid(report):
        return f"its kernel report is no evidence, since {reason}"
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
    required = [name for name, tool in tools.chosen(workspace, plan.trial.tools).items() if tool.required]
    cases = cases_for(contract, plan.task, plan.backend, plan.cases)
    if contract.shapes:
        if report.shape_seed is None:
            return "it lacks the shapes that a run draws"
        cases += shapes_to_check(contract, cases, plan.backend, report.shape_seed)
    done = {*report.cases, *report.more_cases, *(tool.name for tool in report.tools if tool.clean)}
    missing = [name for name in (*cases, *required) if name not in done]
    return f"it lacks {missing[0]}" if missing else None


def _misstated(receipt: Receipt, report: KernelReport) -> str | None:
    """Return the part of a receipt that does not follow from its report, as words such as "labels are", or None."""
    expected = measurement_of(
        report, trial=receipt.has_label(Label.TRIAL), some_cases=receipt.has_label(Label.SOME_CASES)
    )
    labels = [label for label in receipt.labels if Label.of(label) not in PLACEMENT_LABELS]
    claimed, actual = receipt.identity, expected.identity
    agrees = {
        "labels are": labels == expected.labels,
        "`partial` is": receipt.partial == (expected.partial or receipt.has_label(Label.OUTSIDE_IMAGE)),
        "executables are": claimed.executables == actual.executables,
        "machine is": (claimed.platform, claimed.device) == (actual.platform, actual.device)
        and actual.runtime.items() <= claimed.runtime.items(),
        "judgement is": receipt.judgement == expected.judgement,
        "number of tries is": receipt.tries == expected.tries,
    }
    return next((part for part, same in agrees.items() if not same), None)
