"""Explaining many findings at the cost of one: those with the same stored evidence share a full explanation."""

import dataclasses
from dataclasses import dataclass, field

from parity.errors import BadInput, CannotRun
from parity.explain.causes import Explanation
from parity.explain.explainer import Runners, find_causes
from parity.explain.recorded_run import RecordedRun
from parity.review.log.event_log import Finding
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.symptoms import alike_groups
from parity.run.explaining.entry import ExplainOptions, explain_run, whole_receipt
from parity.run.measure import LoadedTarget
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.receipt import Receipt
from parity.store.workspace.root import Workspace


@dataclass(frozen=True, slots=True)
class SharedCause:
    explanation: Explanation
    """That of the first finding."""
    findings: list[str]


@dataclass(frozen=True, slots=True)
class GroupExplanation:
    causes: list[SharedCause] = field(default_factory=list)
    unexplained: dict[str, str] = field(default_factory=dict)
    """Why each of these findings could not be explained."""


def explain_findings(workspace: Workspace, names: list[str], options: ExplainOptions) -> GroupExplanation:
    """Sort findings by the cause that their receipts alone suggest, and explain the first of each sort in full."""
    log, result = WorkingEventLog(workspace), GroupExplanation()
    offline = dataclasses.replace(options, reference=False, engine=False)
    sorts: dict[object, list[tuple[Finding, StoredReceipt]]] = {}
    for number, group in enumerate(alike_groups(map(log.finding, dict.fromkeys(names)))):
        for finding in group:
            try:
                stored = _failure_of(log, finding, options)
                first = explain_run(log, stored, offline).causes[0]
            except (BadInput, CannotRun) as error:
                result.unexplained[finding.id] = str(error)
                continue
            # That two causes are unknown says nothing for their being the same, so those must also look alike.
            sort = (first.cause, first.blame, number if first.cause == "unknown" else None)
            sorts.setdefault(sort, []).append((finding, stored))
    if not sorts:
        raise BadInput(next(iter(result.unexplained.values())))
    for members in sorts.values():
        finding, stored = members[0]
        explanation = dataclasses.replace(explain_run(log, stored, options), finding=finding.id)
        result.causes.append(SharedCause(explanation, [each.id for each, _ in members]))
    return result


def _failure_of(log: WorkingEventLog, finding: Finding, options: ExplainOptions) -> StoredReceipt:
    if (stored := log.receipt(finding.id, finding.first.receipt)) is None:
        raise BadInput(f"the receipt of {finding.id} is missing. Restore it from git.")
    return whole_receipt(log, stored, options)


def cause_beyond_rounding(loaded: LoadedTarget, receipt: Receipt) -> str | None:
    """Return the likeliest cause of a run's differences from the oracle, or None if that is rounding."""
    result = Explanation(receipt.row, receipt.target, "", receipt.verdict)
    find_causes(RecordedRun.of(loaded.oracle, loaded.target, receipt), Runners(), result)
    first = result.causes[0]
    return None if first.cause == "rounding" else f"{first.summary} ({first.cause})"
