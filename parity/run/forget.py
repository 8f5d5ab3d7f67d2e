"""Forgetting a failed experiment: its uncommitted findings and failing runs leave the status, but are not deleted."""

from dataclasses import dataclass

from parity.errors import BadInput, unknown
from parity.review.actions.findings import discard
from parity.review.policy.flakiness import what_differs
from parity.run.status.overview import Status, TargetStatus, overview
from parity.store.ledger import receipts
from parity.store.ledger.index import Ledger, ReceiptSummary
from parity.store.records.receipt import Receipt
from parity.store.workspace.root import Workspace


@dataclass(frozen=True, slots=True)
class ForgetResult:
    discarded: list[str]
    kept: dict[str, str]
    """Why each of these findings could not be discarded."""
    failures: list[str]
    """The receipts of the failing runs that no longer count."""
    contradicted_pass: str | None
    """The receipt of an earlier pass that no longer counts either, because the same build failed afterwards."""
    status: Status
    """Where the target stands now."""


def forget(workspace: Workspace, row_name: str, target_name: str) -> ForgetResult:
    """Take a target's failures since its last pass out of the status, and discard its uncommitted findings."""

    def receipt_of(run: ReceiptSummary) -> Receipt:
        return receipts.find(workspace, run.id).receipt

    with workspace.locked():
        [row] = overview(workspace, [row_name]).rows
        if row.error:
            raise BadInput(row.error)
        names = [each.target for each in row.targets]
        if target_name not in names:
            raise unknown("target", target_name, names)
        findings = [each for each in row.findings if each.state.finding.target == target_name]
        kept = {}
        for finding in findings:
            try:
                discard(workspace, finding.id)
            except BadInput as refusal:
                kept[finding.id] = str(refusal)

        runs = Ledger(workspace).history(row_name, target_name)
        passes = [run for run in runs if run.verdict == "pass" and not run.partial]
        recent = runs[runs.index(passes[-1]) + 1 :] if passes else runs
        staying = [each for each in findings if each.id in kept]
        failures = [run for run in recent if run.verdict == "fail"]
        failures = [run for run in failures if not any(each.matches(receipt_of(run)) for each in staying)]
        contradicted = None
        if passes and not all(what_differs(receipt_of(passes[-1]), receipt_of(run)) for run in failures):
            contradicted = passes[-1]
        # Older runs must not surface in the pass's place. The failures go last, so that an interruption shows no pass.
        for run in [*(runs[: runs.index(contradicted) + 1] if contradicted else ()), *failures]:
            _set_aside(workspace, run.id)

    [row] = overview(workspace, [row_name]).rows
    now = next((each for each in row.targets if each.target == target_name), TargetStatus(target_name, "not-run", None))
    discarded = [each.id for each in findings if each.id not in kept]
    contradicted_id = contradicted.id if contradicted else None
    return ForgetResult(discarded, kept, [run.id for run in failures], contradicted_id, now.status)


def _set_aside(workspace: Workspace, receipt_id: str) -> None:
    """Move a receipt to where `show` and `compare` still find it, but the status does not."""
    receipts.store(workspace, receipts.find(workspace, receipt_id), aside=True)
    (receipts.folder(workspace) / f"{receipt_id}.json").unlink()
