"""What a reviewer is asked to sign, summed up and with the suspicious parts first, for every kind of report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from parity.cli.report.change_summary import ChangeSummary, margins_text, summarize_change
from parity.cli.report.result import ResultView
from parity.review.diff.changes import anchors_dropped_by, golden_at
from parity.review.diff.golden_diff import TokenChange, proposed_golden
from parity.review.log.event_log import Finding
from parity.review.log.events import REVISIONS
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.flakiness import count_of
from parity.review.policy.pending import objections_to, still_applies, unnamed_findings
from parity.review.policy.permissions import is_new_model
from parity.review.policy.rules import PERMISSIONS
from parity.review.policy.state import state_of
from parity.review.policy.symptoms import alike_groups
from parity.store.host.words import count, listed, quoted
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.keys import Key
from parity.store.records.review import Diagnosis, Reproduction, Revision, StoredEvent
from parity.store.workspace.goldens import unchanged_prompts


@dataclass(frozen=True, slots=True)
class CitedRun:
    role: str
    name: str
    stored: StoredReceipt | None
    is_example: bool
    """A short review shows it, in place of the others that are like it."""


@dataclass(frozen=True, slots=True)
class ReviewSummary:
    subject: StoredEvent[Any]
    kind: str
    signed: str
    texts: dict[str, str]
    """The author's own words, by their title."""
    points: list[str]
    warnings: list[str]
    decisions: list[str]
    changes: list[ChangeSummary] = field(default_factory=list)
    runs: list[CitedRun] = field(default_factory=list)


def summarize(log: WorkingEventLog, subject: StoredEvent[Any]) -> ReviewSummary:
    event, flaw = subject.event, log.trust.why_untrusted(subject)
    signed = f"signed by {subject.signer} on {event.created[:10]}{f', but {flaw}' if flaw else ''}"
    decisions = []
    for review in log.reviews(subject):
        verb = "approved" if review.event.decision == "approve" else "rejected"
        decisions.append(
            f"{verb} by {review.signer}{f': {quoted(review.event.comment)}' if review.event.comment else ''}"
        )
    if isinstance(event, Diagnosis):
        groups = alike_groups(log.findings[name] for name in event.findings if name in log.findings)
        texts = {title: text for title, text in (("summary", event.summary), ("remedy", event.remedy)) if text}
        points, warnings = list(_diagnosis_points(log, event, groups)), list(_diagnosis_warnings(event, groups))
        runs = _cited_runs(log, event, groups)
        return ReviewSummary(subject, "diagnosis", signed, texts, points, warnings, decisions, runs=runs)
    changes = sorted((summarize_change(log, change) for change in event.changes), key=lambda each: each.rank)
    return ReviewSummary(
        subject,
        "key recovery" if event.recovery else "revision",
        signed,
        {"reason": event.reason},
        [*_change_points(event, changes), *_finding_points(log, event)],
        [] if log.approvals(subject) else list(warning_lines(log, subject)),
        decisions,
        changes,
        _anchor_runs(log, event),
    )


def _named(findings: list[Finding]) -> str:
    ids = [finding.id for finding in findings]
    return f"finding {ids[0]}" if len(ids) == 1 else f"{count(len(ids), 'finding')} ({listed(ids)})"


def _failure(finding: Finding) -> str:
    receipt = finding.opening_receipt()
    return f"{finding.row} {finding.target} fails with {ResultView(receipt).first_failure}" if receipt else "no receipt"


def _diagnosis_points(log: WorkingEventLog, diagnosis: Diagnosis, groups: list[list[Finding]]) -> Iterator[str]:
    yield f"cause: {diagnosis.cause}, which means that {PERMISSIONS[diagnosis.cause].meaning}"
    for group in groups:
        stages = " or ".join(dict.fromkeys(state_of(log, finding).stage for finding in group))
        yield f"{_named(group)}, now {stages}: {_failure(group[0])}"
    for finding in (finding for group in groups for finding in group):
        tally = count_of(log, finding).tally
        if tally.flaky:
            yield f"{finding.id} is flaky: {tally.failures} of {tally.tries} tries failed"
        for stored in log.of(finding.id, Reproduction):
            yield f"run again by {stored.event.who} on {stored.event.where}: {stored.event.outcome}"


def _diagnosis_warnings(diagnosis: Diagnosis, groups: list[list[Finding]]) -> Iterator[str]:
    if len(groups) > 1:
        yield f"warning: these findings fail in {len(groups)} different ways. Check that one cause explains each."
    beyond = [each for group in groups for each in group if not each.left_only_its_anchor]
    if diagnosis.cause == "anchor" and beyond:
        yield f"warning: {_named(beyond)} failed more than an anchor, so this cause would let the oracle be replaced."


def _cited_runs(log: WorkingEventLog, diagnosis: Diagnosis, groups: list[list[Finding]]) -> list[CitedRun]:
    examples, runs = {(group[0].row, group[0].target) for group in groups}, []
    for name in diagnosis.evidence:
        stored = log.evidence(diagnosis, name)
        target = (stored.receipt.row, stored.receipt.target) if stored else ("", "")
        runs.append(CitedRun("evidence", name, stored, stored is None or target in examples))
        examples.discard(target)
    return runs + [CitedRun("context", name, log.evidence(diagnosis, name), True) for name in diagnosis.context]


def _anchor_runs(log: WorkingEventLog, revision: Revision) -> list[CitedRun]:
    runs = []
    for name in filter(None, [revision.receipt, *revision.receipts.values()]):
        stored = log.receipt(REVISIONS, name)
        is_notable = not revision.receipts or stored is None or stored.receipt.verdict == "fail"
        runs.append(CitedRun("against the oracle's gate", name, stored, is_notable))
    return runs


def _finding_points(log: WorkingEventLog, revision: Revision) -> Iterator[str]:
    """Say which failures a revision is for, and what its approval does to them."""
    by_outcome: dict[str, list[Finding]] = {}
    for name in revision.findings:
        if name not in log.findings:
            yield f"finding {name}: missing"
            continue
        state = state_of(log, log.findings[name])
        cause = f", cause {state.diagnosis.event.cause}" if state.diagnosis else ""
        outcome = f". Approval closes it as {revision.resolves[name]}" if name in revision.resolves else ""
        by_outcome.setdefault(f"{state.stage}{cause}{outcome}", []).append(state.finding)
    for outcome, findings in by_outcome.items():
        for group in alike_groups(findings):
            yield f"{_named(group)}: {outcome}. {_failure(group[0])}"


def _change_points(revision: Revision, changes: list[ChangeSummary]) -> Iterator[str]:
    kinds = Counter(change.key.kind for change in revision.changes)
    if len(changes) > 1:
        yield f"{count(len(changes), 'change')}: " + ", ".join(f"{kind} {number}" for kind, number in kinds.items())
    if moved := [each for change in changes for each in change.moved]:
        yield f"the output of {count(len(moved), 'prompt')} moves, with {margins_text(moved)} where it first differs"
        ways = Counter(each.direction for each in moved)
        toward, away = ways["toward the oracle"], ways["away from the oracle"]
        yield f"{toward} toward the oracle, {away} away from it, {len(moved) - toward - away} neither"
        wide = sum(each.is_suspicious for each in moved)
        yield f"SUSPICIOUS: {wide} of them by more than a near-tie, listed first" if wide else _near_ties(moved)
    if unreadable := sum(change.is_unreadable for change in changes):
        yield f"SUSPICIOUS: {count(unreadable, 'golden')} cannot be compared, as the signed files are not here"
    elif not moved and any(change.key.is_golden and change.new for change in revision.changes):
        yield "no token moves in a prompt that stays"
    loosened = [text for change in changes for text in change.loosened]
    yield from [f"LOOSENED: {text}" for text in loosened] or ["no limit is loosened"]


def _near_ties(moved: list[TokenChange]) -> str:
    unknown = sum(each.margin is None or each.margin.is_bound for each in moved)
    return (
        f"{unknown} of the margins cannot be measured" if unknown else "none leaves the oracle by more than a near-tie"
    )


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
        items = log.items(row)
        for key in filter(lambda key: key.startswith("anchor:"), items):
            target, platform = key.target, key.platform
            if (row, target, platform) in dropped or (anchor := golden_at(log.workspace, items, key)) is None:
                continue
            if (kept := len(unchanged_prompts(anchor, oracle))) < len(oracle.prompts):
                yield (
                    f"warning: the anchor of {row} {target} for {platform} holds {kept} of the "
                    f"{count(len(oracle.prompts), 'prompt')}. The others are judged against the oracle alone."
                )
