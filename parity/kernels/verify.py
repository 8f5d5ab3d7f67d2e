"""Checking a kernel receipt against the files that are here, and judging it again."""

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.kernels import tools
from parity.kernels.files import CANDIDATE, read_contract, task_path
from parity.kernels.gate import cases_for
from parity.kernels.labels import executables_of, judgement_of, kernel_labels
from parity.kernels.measure import plan_for
from parity.kernels.sources import changed_task, flaws, mismatches
from parity.ledger import receipts
from parity.ledger.index import Ledger
from parity.ledger.receipts import StoredReceipt
from parity.schema.kernel import KernelReport
from parity.schema.labels import PLACEMENT_LABELS, Label
from parity.schema.receipt import Receipt
from parity.workspace.job import JobSpec
from parity.workspace.root import Workspace
from parity.workspace.rows import row_path


def report_of(receipt: Receipt) -> KernelReport:
    if receipt.kernel is None:
        raise BadInput(f"that receipt is of {receipt.row}, which is no kernel row.")
    return receipt.kernel


def verify(workspace: Workspace, name: str) -> tuple[StoredReceipt, list[str]]:
    """A receipt, or a row's last one, with the reasons why it no longer speaks for the files."""
    if "/" not in name and workspace.has(row_path(name)):
        if not (entries := Ledger(workspace).history(name)):
            raise CannotRun(f"{name} has not run here, so there is no report to verify.")
        name = entries[-1].id
    stored = receipts.find(workspace, name)
    report = report_of(stored.receipt)
    found = mismatches(workspace, report)
    if not report.planted:
        # It comes from parity's first release, whose harness is not this one. That alone does not outdate it.
        found = [reason for reason in found if reason != "harness has changed"]
    return stored, found or ["its verdict is not its report's"] * (report.verdict != stored.receipt.verdict)


def why_pass_is_invalid(job: JobSpec, receipt: Receipt) -> str | None:
    """Why a pass from elsewhere does not stand. Its readings are judged again, under the contract that is here."""
    if receipt.kernel is None:
        return "it holds no kernel report"
    workspace, report, plan = job.workspace, receipt.kernel, plan_for(job)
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
    trial, some_cases = receipt.has_label(Label.TRIAL), receipt.has_label(Label.SOME_CASES)
    own = [label for label in receipt.labels if Label.of(label) not in PLACEMENT_LABELS]
    diagnostic = receipt.has_label(Label.OUTSIDE_IMAGE)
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
