"""What a reviewer is asked to sign."""

import json
from collections.abc import Iterator
from typing import Any

from parity.host.words import count, indented, quoted, token
from parity.report.judgement import receipt_lines
from parity.review.diff.anchors import anchors_dropped_by
from parity.review.diff.changes import describe, golden_at
from parity.review.diff.golden_diff import GoldenDiff, TokenChange, golden_diff, proposed_golden
from parity.review.log.events import REVISIONS
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.pending import objections_to, still_applies, unnamed_findings
from parity.review.policy.permissions import changed_fields, is_new_model
from parity.review.policy.rules import CONTRACT_FIELDS, PERMISSIONS
from parity.review.policy.state import state_of
from parity.schema.review import Change, Diagnosis, Reproduction, Revision, StoredEvent
from parity.workspace.anchors import unchanged_prompts


def subject_lines(log: WorkingEventLog, subject: StoredEvent[Any]) -> Iterator[str]:
    """Describe a diagnosis or a revision in full, with the decisions on it so far."""
    event = subject.event
    flaw = log.trust.why_untrusted(subject)
    yield f"{_kind(event)} {subject.id}"
    yield f"signed by {subject.signer} on {event.created[:10]}{f', but {flaw}' if flaw else ''}"
    yield from _diagnosis_lines(log, event) if isinstance(event, Diagnosis) else _revision_lines(log, subject)
    for review in log.reviews(subject):
        verb = "approved" if review.event.decision == "approve" else "rejected"
        yield f"{verb} by {review.signer}{f': {quoted(review.event.comment)}' if review.event.comment else ''}"


def _kind(event: Diagnosis | Revision) -> str:
    if isinstance(event, Diagnosis):
        return "diagnosis"
    return "key recovery" if event.recovery else "revision"


def _diagnosis_lines(log: WorkingEventLog, diagnosis: Diagnosis) -> Iterator[str]:
    yield f"finding {diagnosis.finding}, now {state_of(log, log.finding(diagnosis.finding)).stage}"
    yield f"cause: {diagnosis.cause}, which lets a revision change {PERMISSIONS[diagnosis.cause].summary}"
    for title, text in (("summary", diagnosis.summary), ("remedy", diagnosis.remedy)):
        if text:
            yield from (f"{title}:", *indented(text))
    for title, names in (("evidence", diagnosis.evidence), ("context", diagnosis.context)):
        for name in names:
            yield from _receipt_lines(log, diagnosis.finding, title, name)
    for stored in log.of(diagnosis.finding, Reproduction):
        yield f"run again by {stored.event.who} on {stored.event.where}: {stored.event.outcome}"


def _receipt_lines(log: WorkingEventLog, folder: str, title: str, name: str) -> Iterator[str]:
    stored = log.receipt(folder, name)
    yield f"{title}: receipt {name[:12]}{'' if stored else ', which is missing'}"
    if stored:
        yield from (f"  {line}" for line in receipt_lines(stored.receipt))


def _revision_lines(log: WorkingEventLog, stored: StoredEvent[Revision]) -> Iterator[str]:
    revision = stored.event
    yield from ("reason:", *indented(revision.reason))
    for name in revision.findings:
        state = state_of(log, log.findings[name]) if name in log.findings else None
        cause = f", cause {state.diagnosis.event.cause}" if state and state.diagnosis else ""
        outcome = f". Approval closes it as {revision.resolves[name]}" if name in revision.resolves else ""
        yield f"finding {name}: {state.stage if state else 'missing'}{cause}{outcome}"
    for change in revision.changes:
        yield f"{describe(change)}{_label(change)}: {change.path}"
        yield from (f"  {line}" for line in _change_lines(log, change))
    if revision.receipt:
        yield from _receipt_lines(log, REVISIONS, "against the oracle's gate", revision.receipt)
    if not log.approvals(stored):
        yield from warning_lines(log, stored)


def warning_lines(log: WorkingEventLog, stored: StoredEvent[Revision]) -> Iterator[str]:
    """Yield what an author or a reviewer should know before a revision is approved."""
    revision = stored.event
    if not still_applies(log, revision):
        yield "warning: the working tree holds none of these changes. They were undone, or replaced by later ones."
    evidence = log.receipt(REVISIONS, revision.receipt) if revision.receipt else None
    if evidence and evidence.receipt.verdict == "fail":
        yield "warning: these IDs fail the oracle's gate. An anchor replaces its exact comparison, but not its limits."
    yield from _anchor_warnings(log, revision)
    objected = objections_to(log, stored)
    for each in objected:
        blocked = "as things stand the guard blocks this, even once approved"
        yield f"warning: {blocked}. {each.change.key}: {each.reason}. {each.advice}"
    if not objected:
        for name in unnamed_findings(log, revision):
            yield f"warning: it also bears on the open finding {name}, which it does not name."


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


def _label(change: Change) -> str:
    kind, edited = change.key.kind, bool(change.old and change.new)
    if kind == "contract" or (kind == "target" and edited and changed_fields(change) & CONTRACT_FIELDS):
        return " (CHANGE OF CONTRACT)"
    if kind == "pin" and edited and not is_new_model(change) and "kernel" not in changed_fields(change):
        return " (THE SAME WEIGHTS)"
    return " (NEW IDS FOR THE SAME PIN AND PROMPTS)" if change.refresh else ""


def _change_lines(log: WorkingEventLog, change: Change) -> Iterator[str]:
    if change.key.is_golden and change.new:
        if diff := golden_diff(log.workspace, change):
            yield from _golden_lines(diff)
        else:
            yield "warning: the files with the signed hashes are not here, so their tokens cannot be shown"
    elif change.before is None and change.after is None:
        yield f"{(change.old or 'none')[:12]} -> {(change.new or 'none')[:12]}. Read it with `git diff`."
    else:
        yield from _value_lines("", change.before, change.after)


def _value_lines(name: str, before: Any, after: Any) -> Iterator[str]:
    if before == after:
        return
    if all(isinstance(value, dict | None) for value in (before, after)):
        for key in (before or {}) | (after or {}):
            yield from _value_lines(f"{name}.{key}".lstrip("."), (before or {}).get(key), (after or {}).get(key))
    elif name in ("", "lines"):
        yield from _list_lines(before or [], after or [])
    else:
        yield f"{name}: {_text(before)} -> {_text(after)}"


def _list_lines(before: list[Any], after: list[Any]) -> list[str]:
    gone = [f"- {_text(each)}" for each in before if each not in after]
    added = [f"+ {_text(each)}" for each in after if each not in before]
    return gone + added or ["reordered or repeated"]


def _text(value: Any) -> str:
    return "(not set)" if value is None else json.dumps(value, ensure_ascii=False)


def _golden_lines(diff: GoldenDiff) -> Iterator[str]:
    yield f"beside {diff.compared_with}: other IDs in {count(len(diff.moved), 'prompt')}, the same in {diff.kept}"
    for moved in diff.moved:
        yield from _moved_lines(moved)
    yield from (f"- prompt {quoted(text)}" for text in diff.removed)
    yield from (f"+ prompt {quoted(text)}" for text in diff.added)
    yield from (f"{name}: {_text(old)} -> {_text(new)}" for name, (old, new) in diff.settings.items())


def _moved_lines(moved: TokenChange) -> Iterator[str]:
    yield f"prompt {moved.prompt} ({moved.case}), position {moved.position}, after {quoted(moved.context)}"
    for side, chosen, rest in (("old", moved.old, moved.old_rest), ("new", moved.new, moved.new_rest)):
        yield f"  {side} {token(*(chosen or (None, None)))}{f', then {quoted(rest)}' if rest else ''}"
    margin = "unknown"
    if moved.margin:
        margin = f"{moved.margin.nats:.3g} nats{' or more' if moved.margin.is_bound else ''}"
    yield f"  margin {margin}{f'; {moved.direction}' if moved.direction else ''}"
