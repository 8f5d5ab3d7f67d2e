"""Capturing the oracle of a row that exists: its first, or a proposal that waits until a second signer approves."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from parity.errors import BadInput, unknown
from parity.reference.capture import Calibration, capture
from parity.reference.model import Reference
from parity.reference.trusted import capture_from_target
from parity.review.actions.review import stage
from parity.review.actions.revise import RevisionRequest, draft_revision, named_findings
from parity.review.diff.changes import change_of, golden_at, is_refresh
from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.pending import objections_to, uncovered_changes
from parity.review.policy.permissions import reviewed_causes
from parity.store.records.codec import digest
from parity.store.records.golden import Golden
from parity.store.records.keys import Key
from parity.store.records.review import Change, Revision, StoredEvent
from parity.store.records.row import Backend, Row
from parity.store.workspace.goldens import oracle_path, unchanged_prompts, write_golden
from parity.store.workspace.items import Item
from parity.store.workspace.oracles import pack
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_model_row
from parity.store.workspace.suites import read_suite


@dataclass(frozen=True, slots=True)
class CaptureOptions:
    weights: Path | None = None
    backend: Backend = "cpu"
    from_target: str | None = None
    """The trusted target that takes the reference's place."""
    accept_incomplete: bool = False


def _capture_row(workspace: Workspace, row: Row, options: CaptureOptions) -> tuple[Golden, bytes]:
    """Capture an oracle for the row as it now stands, and return its JSON and its arrays."""
    suite, wanted = read_suite(workspace, row), Calibration(accept_incomplete=options.accept_incomplete)
    if name := options.from_target:
        if name not in row.targets:
            raise unknown("target", name, row.targets)
        return pack(capture_from_target(workspace, row, suite, name, options.weights, wanted))
    with Reference(workspace, row.model, options.weights, options.backend) as reference:
        return pack(capture(reference, row, suite, wanted=wanted))


def capture_first(workspace: Workspace, name: str, options: CaptureOptions) -> str:
    """Write a row's first oracle, and return its path."""
    row, path = read_model_row(workspace, name), oracle_path(name)
    exists = BadInput(
        f"{path} exists, and capture never overwrites. A new one needs review: `parity golden propose {name}`."
    )
    if workspace.has(path):
        raise exists
    golden, floats = _capture_row(workspace, row, options)
    with workspace.locked():
        if workspace.has(path):
            raise exists
        write_golden(workspace, path, golden, floats)
    return path


class NothingToPropose(BadInput):
    """A capture gives the golden that is already there."""


def propose_oracle(
    workspace: Workspace, name: str, request: RevisionRequest, options: CaptureOptions
) -> StoredEvent[Revision]:
    """Propose a new oracle, in a revision that also covers its pin and prompts and removes outdated anchors."""
    row = read_model_row(workspace, name)
    check_ready(workspace, request)
    golden, floats = _capture_row(workspace, row, options)
    with workspace.locked():
        log = WorkingEventLog(workspace)
        edits = uncovered_changes(log, request.base) if workspace.repository else []
        inputs = [each for each in edits if Key(each.key).row == name and Key(each.key).kind in ("pin", "prompts")]
        staged = [
            golden_change(log, Key.of("oracle", name), oracle_path(name), golden),
            *_outdated_anchors(log, name, golden),
        ]
        revision = draft_revision(log, request, inputs + staged, [change.key for change in staged])
        refuse_product_faults(log, revision)
        stage(workspace, staged[0].key, golden, floats)
        write_event(workspace, revision)
    return revision


def _outdated_anchors(log: WorkingEventLog, row: str, oracle: Golden) -> list[Change]:
    """Return the removal of each anchor that was made for another pin, or for none of these prompts."""
    items, removals = log.items(row), []
    for key in [key for key in map(Key, items) if key.kind == "anchor"]:
        anchor = golden_at(log.workspace, items, key)
        if anchor is None or anchor.pin != oracle.pin or not unchanged_prompts(anchor, oracle):
            removals.append(change_of(key, items[key], None))
    return removals


def check_ready(workspace: Workspace, request: RevisionRequest) -> None:
    """Refuse now whatever would be refused after a long capture."""
    log = WorkingEventLog(workspace)
    named_findings(log, request)
    log.need_signers()


def golden_change(log: WorkingEventLog, key: Key, path: str, golden: Golden) -> Change:
    """Return the change to `golden` from the one on disk or, if that was deleted, from the committed one."""
    row = key.row
    tree = log.workspace if key in log.items(row) or not (log.head and log.head.has(path)) else log.head
    items = row_items(tree, row)
    if key in items and items[key].digest == digest(golden):
        raise NothingToPropose(
            f"the capture gives {path} exactly as {tree.label('it stands')}, so there is nothing to propose."
        )
    old = golden_at(tree, items, key)
    refresh = bool(old and old.pin == golden.pin and is_refresh(old, golden, old.suite == golden.suite))
    return replace(change_of(key, items.get(key), Item(path, digest(golden))), refresh=refresh)


def refuse_product_faults(log: WorkingEventLog, revision: StoredEvent[Revision]) -> None:
    """Raise BadInput if a revision would make a golden of what an approved diagnosis calls the engine's fault."""
    named = (log.findings[name] for name in revision.event.findings)
    faults = [finding for finding in named if "product" in reviewed_causes(log, finding)]
    for objection in objections_to(log, revision) if faults else ():
        key = objection.change.key
        if any(key.bears_on(finding.row, finding.target) for finding in faults):
            raise BadInput(f"cannot propose {key}: {objection.reason}. Mend the engine instead.")
