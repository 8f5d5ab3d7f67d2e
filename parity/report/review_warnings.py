"""What an author or a reviewer should know before a revision is approved."""

from collections.abc import Iterator

from parity.host.words import count
from parity.review.diff.anchors import anchors_dropped_by
from parity.review.diff.changes import golden_at
from parity.review.diff.golden_diff import proposed_golden
from parity.review.log.events import REVISIONS
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.pending import objections_to, still_applies, unnamed_findings
from parity.review.policy.permissions import is_new_model
from parity.schema.keys import Key
from parity.schema.review import Revision, StoredEvent
from parity.workspace.anchors import unchanged_prompts


def warning_lines(log: WorkingEventLog, stored: StoredEvent[Revision]) -> Iterator[str]:
    revision = stored.event
    if not still_applies(log, revision):
        yield "warning: the working tree holds none of these changes. They were undone, or replaced by later ones."
    yield from _evidence_warnings(log, revision)
    yield from _oracle_warnings(log, revision)
    yield from _anchor_warnings(log, revision)
    objected = objections_to(log, stored)
    for each in objected:
        blocked = "as things stand the guard blocks this, even once approved"
        yield f"warning: {blocked}. {each.change.key}: {each.reason}. {each.advice}"
    if not objected:
        for name in unnamed_findings(log, revision):
            yield f"warning: it also bears on the open finding {name}, which it does not name."


def _evidence_warnings(log: WorkingEventLog, revision: Revision) -> Iterator[str]:
    targets: dict[str, list[str]] = {}
    for key in revision.staged:
        if (name := revision.receipt_for(key)) and (stored := log.receipt(REVISIONS, name)):
            targets.setdefault(stored.receipt.verdict, []).append(f"{key.row} {key.target}")
    if failing := ", ".join(targets.get("fail", ())):
        still_held = "An anchor replaces its exact comparison, but not its limits."
        yield f"warning: these IDs fail the oracle's gate, for {failing}. {still_held}"
    if doubtful := ", ".join(targets.get("not-run", ())):
        yield f"warning: the run against the oracle was inconclusive, so nothing shows the IDs right, for {doubtful}."


def _oracle_warnings(log: WorkingEventLog, revision: Revision) -> Iterator[str]:
    keys = {change.key for change in revision.changes}
    outdated = {each.key.row for each in revision.changes if each.key.kind == "prompts" or is_new_model(each)}
    for row in sorted(outdated):
        if (oracle := Key.of("oracle", row)) not in keys and {oracle, Key.of("pin", row)} <= log.items(row).keys():
            yield (
                f"warning: this brings no oracle for the new pin or prompts, and {row} cannot run without one. "
                f"`parity golden propose {row} --reason TEXT` covers the edit and the oracle together."
            )


def _anchor_warnings(log: WorkingEventLog, revision: Revision) -> Iterator[str]:
    dropped = anchors_dropped_by(log, revision)
    for row, target, platform in dropped:
        yield (
            f"warning: {row} {target} loses its anchor for {platform}, and is then judged against the oracle alone. "
            f"For a new one: `parity golden propose {row} --target {target} --reason TEXT`."
        )
    for change in revision.changes:
        kind, row = change.key.kind, change.key.row
        if kind != "oracle" or (oracle := proposed_golden(log.workspace, change)) is None:
            continue
        for key in filter(lambda key: key.startswith("anchor:"), items := log.items(row)):
            target, platform = key.target, key.platform
            if (row, target, platform) in dropped or (anchor := golden_at(log.workspace, items, key)) is None:
                continue
            if (kept := len(unchanged_prompts(anchor, oracle))) < len(oracle.prompts):
                yield (
                    f"warning: the anchor of {row} {target} for {platform} holds {kept} of the "
                    f"{count(len(oracle.prompts), 'prompt')}. The others are judged against the oracle alone."
                )
