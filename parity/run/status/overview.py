"""Where every row and target stands."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from parity.errors import BAD_INPUT, FAILED, OK, BadInput, unknown, worst
from parity.kernels.patches.proof import kernel_row_of
from parity.review.diff.changes import lost_anchors
from parity.review.log.event_log import Finding
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.flakiness import count_of, passes_to_close
from parity.review.policy.pending import awaiting_review
from parity.review.policy.state import FindingState, state_of
from parity.review.policy.symptoms import alike_groups, is_same_failure
from parity.run.status.caches import CachedRow, RowCache, preload_receipts
from parity.run.status.next_step import Step, diagnose_command, next_step, signing_advice
from parity.run.status.staleness import Staleness
from parity.store.host.console import progress
from parity.store.ledger.index import Ledger, ReceiptSummary
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.receipt import NOT_STARTED_HERE, Receipt
from parity.store.records.review import Revision, StoredEvent, Tally
from parity.store.records.row import Row
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import kind_name, kind_of
from parity.store.workspace.rows import row_names, row_path

Status = Literal["failing", "stale", "passing", "not-run"]
_PRECEDENCE: tuple[Status, ...] = ("failing", "stale", "passing")


@dataclass(frozen=True, slots=True)
class KernelLink:
    row: str
    target: str
    backend: str
    kernel_row: str
    status: str = "not-run"
    kernel_status: str = "not-run"
    """That of the kernel row's targets on the same backend."""


def kernel_links(rows: dict[str, Row]) -> Iterator[KernelLink]:
    """Yield a link, without statuses, for each target of these rows that names a kernel row."""
    for name, row in rows.items():
        for target_name, target in row.targets.items():
            if kernel_row := kernel_row_of(target):
                yield KernelLink(name, target_name, target.backend, kernel_row)


def readable_rows(cache: RowCache, names: Iterable[str]) -> dict[str, Row]:
    """Return the rows that can be read. Each of the others reports its error in its own status."""
    rows = {}
    for name in sorted(names):
        with suppress(BadInput):
            rows[name] = cache.read(name, with_items=False).row
    return rows


@dataclass(frozen=True, slots=True)
class TargetStatus:
    target: str
    status: Status
    latest: ReceiptSummary | None
    changed: list[str] = field(default_factory=list)
    """For a stale target, the kinds of input that differ from its last run's."""
    edited: list[str] = field(default_factory=list)
    """Where its sources have changed, the uncommitted files that are newer than the run."""
    unidentified: str | None = None
    """For a stale target, why parity cannot tell whether its engine is still the one that passed."""


@dataclass(frozen=True, slots=True)
class OpenFinding:
    state: FindingState
    step: Step
    opening_run: StoredReceipt | None
    tally: Tally
    passes_to_close: int
    """How many runs in a row must pass once the engine's code has been fixed."""

    @property
    def labels(self) -> list[str]:
        return self.opening_run.receipt.labels if self.opening_run else []

    def matches(self, receipt: Receipt) -> bool:
        return is_same_failure(self.state.finding, receipt)

    @property
    def id(self) -> str:
        return self.state.finding.id


@dataclass(frozen=True, slots=True)
class RowStatus:
    row: str
    definition: Row | None
    """None for a row that cannot be read, or that was removed while it had a finding."""
    targets: list[TargetStatus]
    findings: list[OpenFinding]
    closed: list[FindingState]
    error: str | None = None
    compiled: dict[str, str] = field(default_factory=dict)
    """For a kernel, by architecture: `compiles`, `fails` or `stale`. It bears on no status."""
    lost_anchors: dict[str, list[str]] = field(default_factory=dict)
    """By target, the platforms that had an anchor and no longer do."""
    links: list[KernelLink] = field(default_factory=list)
    """Its targets that run a kernel row's candidate or, for a kernel row, the targets that run its own."""

    @property
    def status(self) -> Status:
        return _most_urgent(self.targets)

    @property
    def passed(self) -> int:
        return sum(target.status == "passing" for target in self.targets)

    @property
    def kind(self) -> str | None:
        return kind_name(self.definition) if self.definition else None

    @property
    def owner(self) -> str:
        return self.definition.owner if self.definition else ""


@dataclass(frozen=True, slots=True)
class Overview:
    rows: list[RowStatus]
    waiting: list[StoredEvent[Revision]]
    """Revisions that nobody has decided on."""
    recoveries: list[StoredEvent[Revision]]
    self_review: bool
    signing_advice: str = ""
    """Who can carry out a next step that must be signed."""

    @property
    def exit_status(self) -> int:
        return worst(BAD_INPUT if row.error else FAILED if row.status == "failing" else OK for row in self.rows)


def overview(workspace: Workspace, names: Sequence[str] | None = None) -> Overview:
    log, latest = WorkingEventLog(workspace), Ledger(workspace).latest()
    findings: dict[str, list[Finding]] = {}
    for finding in log.findings.values():
        findings.setdefault(finding.row, []).append(finding)
    known = {*row_names(workspace), *findings}
    for name in names or ():
        if name not in known:
            raise unknown("row", name, known)
    chosen, staleness = sorted(known) if names is None else names, Staleness(workspace)
    if names is None:
        preload_receipts(log, log.findings.values())
    cache, runs = RowCache(workspace), defaultdict[str, dict[str, ReceiptSummary]](dict)
    for (name, target), run in latest.items():
        runs[name][target] = run

    def status_of(name: str) -> RowStatus:
        return _row_status(log, staleness, cache, name, findings.get(name, []), runs[name])

    rows = [status_of(name) for name in progress(chosen, "reading rows")]
    # Only the rows that use a kernel know of it, so showing a kernel row means reading all the others.
    searched = {row.row: row.definition for row in rows if row.definition}
    if any(row.kind == "kernel" for row in rows):
        searched |= readable_rows(cache, known - {*chosen})
    rows = _with_links(rows, kernel_links(searched), status_of)
    cache.save(known)
    return Overview(
        rows=[row for row in rows if names or row.definition or row.findings or row.error],
        waiting=awaiting_review(log),
        recoveries=[each for each in log.revisions if each.event.recovery],
        self_review=log.self_review or any(state.self_reviewed for row in rows for state in row.closed),
        signing_advice=signing_advice(log),
    )


def _most_urgent(targets: Iterable[TargetStatus]) -> Status:
    present = {target.status for target in targets}
    return next((status for status in _PRECEDENCE if status in present), "not-run")


def _with_links(
    rows: list[RowStatus], links: Iterable[KernelLink], status_of: Callable[[str], RowStatus]
) -> list[RowStatus]:
    """Add each link, with the statuses of its two ends, to the rows at those ends."""
    shown, by_row = {row.row: row for row in rows}, defaultdict[str, list[KernelLink]](list)
    for link in (link for link in links if {link.row, link.kernel_row} & shown.keys()):
        model, kernel = (shown.get(name) or status_of(name) for name in (link.row, link.kernel_row))
        defined = kernel.definition.targets if kernel.definition else {}
        alike = {name for name, target in defined.items() if target.backend == link.backend}
        link = replace(
            link,
            status=_most_urgent(each for each in model.targets if each.target == link.target),
            kernel_status=_most_urgent(each for each in kernel.targets if each.target in alike),
        )
        for name in {link.row, link.kernel_row}:
            by_row[name].append(link)
    return [replace(row, links=by_row[row.row]) if row.row in by_row else row for row in rows]


def _row_status(
    log: WorkingEventLog,
    staleness: Staleness,
    cache: RowCache,
    name: str,
    findings: list[Finding],
    latest: dict[str, ReceiptSummary],
) -> RowStatus:
    try:
        has_pass = any(run.verdict == "pass" for run in latest.values())
        cached = cache.read(name, with_items=has_pass) if log.workspace.has(row_path(name)) else None
        row = cached.row if cached else None
        states = [state_of(log, finding) for finding in findings]
        opened = [_open_finding(log, state, row) for state in states if state.is_open]
        failing = [each.state.finding.target for each in opened]
        targets = [
            _target_status(log.workspace, staleness, cached, target, latest.get(target), target in failing)
            for target in dict.fromkeys([*(row.targets if row else ()), *failing])
        ]
        compiled, lost = kind_of(row).compile_states(log.workspace, row) if row else {}, lost_anchors(log, name)
    except BadInput as error:
        # Nothing can be called a pass here, and nothing that failed can be shown to be mended.
        doubtful = [TargetStatus(target, "failing", None) for target in dict.fromkeys(each.target for each in findings)]
        return RowStatus(name, None, doubtful, [], [], str(error))
    closed = [state for state in states if not state.is_open]
    return RowStatus(name, row, targets, opened, closed, None, compiled, lost)


def _open_finding(log: WorkingEventLog, state: FindingState, row: Row | None) -> OpenFinding:
    finding = state.finding
    opening, tally = log.receipt(finding.id, finding.first.receipt), count_of(log, finding).tally
    return OpenFinding(state, next_step(log, state, row), opening, tally, passes_to_close(log, finding, tally))


def _target_status(
    workspace: Workspace,
    staleness: Staleness,
    cached: CachedRow | None,
    name: str,
    entry: ReceiptSummary | None,
    has_finding: bool,
) -> TargetStatus:
    if has_finding or (entry and entry.verdict == "fail"):
        return TargetStatus(name, "failing", entry)
    if cached is None or entry is None or entry.verdict != "pass":
        return TargetStatus(name, "not-run", entry)
    changed = staleness.changes(JobSpec(workspace, entry.row, cached.row, name), cached.items, entry)
    target = cached.row.targets[name]
    edited = staleness.edited_files(target, entry) if "sources" in changed else []
    unidentified = NOT_STARTED_HERE if target.borrows_server else entry.identity.unidentified
    return TargetStatus(name, "stale" if changed or unidentified else "passing", entry, changed, edited, unidentified)


@dataclass(frozen=True, slots=True)
class FindingGroup:
    findings: list[Finding]
    why: str
    """What they have in common, as the end of a sentence that starts with their number."""
    step: Step
    alternative: Step | None = None

    @property
    def ids(self) -> list[str]:
        return [finding.id for finding in self.findings]


def finding_groups(overview: Overview) -> list[FindingGroup]:
    """Return the groups of two or more findings, the largest first."""
    by_step: dict[object, list[OpenFinding]] = {}
    for finding in (finding for row in overview.rows for finding in row.findings):
        step, diagnosis = finding.step, finding.state.diagnosis
        if step.action == "diagnose":
            by_step.setdefault(step.action, []).append(finding)
        elif step.action == "review":
            by_step.setdefault(step.command, []).append(finding)
        elif step.action and diagnosis:
            by_step.setdefault((diagnosis.id, step.action, step.what), []).append(finding)
    groups = [group for members in by_step.values() for group in _groups(members) if len(group.findings) > 1]
    return sorted(groups, key=lambda group: -len(group.findings))


def _groups(members: list[OpenFinding]) -> Iterator[FindingGroup]:
    step, findings = members[0].step, [each.state.finding for each in members]
    if step.action == "diagnose":
        yield from map(_undiagnosed, alike_groups(findings))
    elif step.action == "review":
        yield FindingGroup(findings, "wait for the same review", step)
    else:
        yield FindingGroup(findings, "have the same diagnosis", Step(step.what, _remedy(step, findings)))


def _undiagnosed(findings: list[Finding]) -> FindingGroup:
    ids = [finding.id for finding in findings]
    diagnose = diagnose_command(ids)
    if findings[0].left_only_its_anchor:
        rows = " ".join(dict.fromkeys(finding.row for finding in findings))
        what = "sign a diagnosis and new anchors for those that rounding explains"
        propose = Step(what, f"parity golden propose {rows} --rounding --reason 'WHY'")
        return FindingGroup(findings, "only left their anchors", propose, Step("if it explains none", diagnose))
    receipt = findings[0].opening_receipt()
    has_outputs = receipt and receipt.judgement.against != "reference"
    explain = Step("to find the cause first", f"parity explain {' '.join(ids)}") if has_outputs else None
    return FindingGroup(findings, "look alike", Step("sign one diagnosis with their cause", diagnose), explain)


def _remedy(step: Step, findings: list[Finding]) -> str:
    rows, targets = (list(dict.fromkeys(getattr(each, name) for each in findings)) for name in ("row", "target"))
    if step.action == "run":
        return f"parity run {' '.join(rows)}" + (f" --target {targets[0]}" if len(targets) == 1 else "")
    named = " ".join(f"--finding {finding.id}" for finding in findings)
    if step.action == "revise":
        return f"parity revise {named} --reason 'WHY'"
    anchors = list(dict.fromkeys(f"--target {finding.row}/{finding.target}" for finding in findings))
    # A proposal of several anchors names their findings by itself.
    return f"parity golden propose {' '.join(anchors if len(anchors) > 1 else [*anchors, named])} --reason 'WHY'"
