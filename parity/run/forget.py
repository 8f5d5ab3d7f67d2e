"""Forgetting a failed experiment: its uncommitted findings and failing runs leave the status, but are not deleted."""

from collections.abc import Mapping
from dataclasses import dataclass

from parity.errors import BadInput, unknown
from parity.ledger import receipts
from parity.ledger.index import Ledger, ReceiptSummary
from parity.review.actions.findings import discard
from parity.schema.row import Row
from parity.status.overview import OpenFinding, Status, TargetStatus, overview
from parity.workspace.root import Workspace
from parity.workspace.row_kind import kind_of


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
    with workspace.locked():
        [row] = overview(workspace, [row_name]).rows
        if row.error:
            raise BadInput(row.error)
        if target_name not in (names := [each.target for each in row.targets]):
            raise unknown("target", target_name, names)
        findings = [each for each in row.findings if each.state.finding.target == target_name]
        kept = {each.id: reason for each in findings if (reason := _discard(workspace, each))}

        runs = Ledger(workspace).history(row_name, target_name)
        passes = [run for run in runs if run.verdict == "pass" and not run.partial]
        recent = runs[runs.index(passes[-1]) + 1 :] if passes else runs
        failures = [
            run
            for run in recent
            if run.verdict == "fail"
            and not any(each.matches(receipts.find(workspace, run.id).receipt) for each in findings if each.id in kept)
        ]
        has_sources, contradicted = _rests_on_sources(row.definition, target_name), None
        if passes and not all(_differ(passes[-1], run, has_sources) for run in failures):
            contradicted = passes[-1]
        # Older runs must not surface in the pass's place. The failures go last, so that an interruption shows no pass.
        for run in [*(runs[: runs.index(contradicted) + 1] if contradicted else ()), *failures]:
            _set_aside(workspace, run.id)

    [row] = overview(workspace, [row_name]).rows
    now = next((each for each in row.targets if each.target == target_name), TargetStatus(target_name, "not-run", None))
    discarded = [each.id for each in findings if each.id not in kept]
    contradicted_id = contradicted.id if contradicted else None
    return ForgetResult(discarded, kept, [run.id for run in failures], contradicted_id, now.status)


def _discard(workspace: Workspace, finding: OpenFinding) -> str | None:
    """Discard a finding, or return the reason that it has to stay."""
    try:
        discard(workspace, finding.id)
    except BadInput as refusal:
        return str(refusal)
    return None


def _rests_on_sources(row: Row | None, target_name: str) -> bool:
    """Return whether an edit of the repository's sources counts as a change of this target."""
    if row is None or target_name not in row.targets:
        return False
    return bool(row.targets[target_name].sources) or kind_of(row).rests_on_repository


def _differ(passed: ReceiptSummary, failed: ReceiptSummary, has_sources: bool) -> bool:
    """Return whether two runs are known to have tested different things.

    An engine that crashed may have recorded less about itself, so a missing value is no evidence of a difference.
    """
    before, after = passed.identity, failed.identity
    pairs: list[tuple[str | None, str | None]] = [(before.dump, after.dump)]
    pairs += [(digest, failed.inputs.get(key)) for key, digest in passed.inputs.items()]
    pairs += [(passed.tree, failed.tree)] if has_sources else []
    return (
        any(old and new and old != new for old, new in pairs)
        or _files_differ(before.executables, after.executables)
        or _files_differ(before.artifacts, after.artifacts)
    )


def _files_differ(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    return not (first.items() <= second.items() or second.items() <= first.items())


def _set_aside(workspace: Workspace, receipt_id: str) -> None:
    """Move a receipt to where `show` and `compare` still find it, but the status does not."""
    receipts.store(workspace, receipts.find(workspace, receipt_id), aside=True)
    (receipts.folder(workspace) / f"{receipt_id}.json").unlink()
