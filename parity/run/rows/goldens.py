"""Capturing a row's first oracle, and proposing goldens, which wait until a second signer approves.

The anchors of any number of targets go in one revision, with a diagnosis for those that rounding moved.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from parity.engines.follow import free_run, raise_first
from parity.errors import CANNOT_RUN, FAILED, BadInput, CannotRun, EngineFailure, unknown
from parity.judge.verdict import judge
from parity.reference.builder import OracleBuilder
from parity.reference.capture import Calibration
from parity.reference.model import Reference, WeightlessReference
from parity.review.actions.diagnose import DiagnosisInput, DraftDiagnosis, draft_diagnosis
from parity.review.actions.review import stage
from parity.review.actions.revise import RevisionRequest, draft_revision, named_findings
from parity.review.diff.changes import change_of, golden_at, is_refresh
from parity.review.log.event_log import Finding
from parity.review.log.events import abridged, write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.pending import objections_to, uncovered_changes
from parity.review.policy.permissions import reviewed_causes
from parity.review.policy.state import FindingState, open_findings, state_of
from parity.run.build import Builds
from parity.run.explaining import cause_beyond_rounding
from parity.run.judge_again import trace_of
from parity.run.measure import LoadedTarget, measure
from parity.run.pipeline import make_receipt
from parity.store.host.console import note
from parity.store.host.words import count
from parity.store.ledger.receipts import StoredReceipt, to_stored
from parity.store.records.codec import FORMAT, digest
from parity.store.records.golden import Golden
from parity.store.records.job import RunOptions
from parity.store.records.keys import Key
from parity.store.records.review import Change, Revision, StoredEvent
from parity.store.records.row import Backend, Row
from parity.store.workspace.goldens import anchor_path, oracle_path, unchanged_prompts, write_golden
from parity.store.workspace.items import Item
from parity.store.workspace.job import JobSpec
from parity.store.workspace.oracles import pack
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job, read_model_row, read_row
from parity.store.workspace.suites import read_suite
from parity.store.workspace.token_texts import token_texts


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
    name = options.from_target
    if not name:
        with OracleBuilder(Reference(workspace, row.model, options.weights, options.backend), wanted) as builder:
            return pack(builder.from_reference(row, suite))
    if name not in row.targets:
        raise unknown("target", name, row.targets)
    with OracleBuilder(WeightlessReference(workspace, row.model, options.weights), wanted) as builder:
        return pack(builder.from_target(row, suite, name))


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
    _check_ready(workspace, request)
    golden, floats = _capture_row(workspace, row, options)
    with workspace.locked():
        log = WorkingEventLog(workspace)
        edits = uncovered_changes(log, request.base) if workspace.repository else []
        inputs = [each for each in edits if Key(each.key).row == name and Key(each.key).kind in ("pin", "prompts")]
        staged = [
            _golden_change(log, Key.of("oracle", name), oracle_path(name), golden),
            *_outdated_anchors(log, name, golden),
        ]
        revision = draft_revision(log, request, inputs + staged, [change.key for change in staged])
        _refuse_product_faults(log, revision)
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


def _check_ready(workspace: Workspace, request: RevisionRequest) -> None:
    """Refuse now whatever would be refused after a long capture."""
    log = WorkingEventLog(workspace)
    named_findings(log, request)
    log.need_signers()


def _golden_change(log: WorkingEventLog, key: Key, path: str, golden: Golden) -> Change:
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


def _refuse_product_faults(log: WorkingEventLog, revision: StoredEvent[Revision]) -> None:
    """Raise BadInput if a revision would make a golden of what an approved diagnosis calls the engine's fault."""
    named = (log.findings[name] for name in revision.event.findings)
    faults = [finding for finding in named if "product" in reviewed_causes(log, finding)]
    for objection in objections_to(log, revision) if faults else ():
        key = objection.change.key
        if any(key.bears_on(finding.row, finding.target) for finding in faults):
            raise BadInput(f"cannot propose {key}: {objection.reason}. Mend the engine instead.")


def _decode_freely(loaded: LoadedTarget) -> tuple[str, Golden]:
    job, oracle, engine = loaded.job, loaded.oracle, loaded.engine()
    try:
        with engine:
            trace = free_run(engine, oracle.golden.prompts, loaded.prompts(), "capturing")
            engine.finish()
        raise_first(trace.problems)
    except EngineFailure as failure:
        raise EngineFailure(failure.code, f"the engine fails, so it gives no anchor: {failure}") from None
    ids = {token for output in trace.outputs.values() for token in output.ids}
    texts = token_texts(job.workspace, job.row.model, ids - oracle.texts.keys(), job.options.weights) | oracle.texts
    prompts = list(oracle.golden.prompts)
    for index, output in trace.outputs.items():
        if output.unknown and (output.unknown == "refused" or output.ids != prompts[index].ids[: len(output.ids)]):
            raise CannotRun(
                trace.refusal
                or f"the server does not show all of its tokens for prompt {index}, so it gives no anchor."
            )
        if not output.unknown and output.ids != prompts[index].ids:
            prompts[index] = replace(prompts[index], output=[(token, texts.get(token)) for token in output.ids])
    ran, golden = engine.identity(), oracle.golden
    made_with = {"engine": loaded.target.engine, "dtype": loaded.target.dtype, "platform": ran.platform}
    anchor = Golden(FORMAT, "anchor", "captured", golden.pin, golden.suite, made_with, prompts)
    return ran.platform, anchor


def _evidence(loaded: LoadedTarget, key: str) -> StoredReceipt:
    """Return a second run, which must repeat the anchor. It passes only if it passes the oracle's gate alone."""
    receipt = make_receipt(loaded.job, lambda _: measure(loaded))
    receipt = replace(receipt, inputs=receipt.inputs | {str(key): digest(loaded.proposed_anchor)})
    if unstable := next((each for each in receipt.judgement.problems if each.code == "divergence"), None):
        raise EngineFailure(
            "unstable",
            f"a second run left the first at prompt {unstable.prompt}, position {unstable.position}. "
            "An engine that does not repeat itself cannot have an anchor.",
        )
    alone = judge(loaded.oracle, loaded.target, trace_of(loaded, receipt), needs_logprobs=False)
    if alone.problems:
        receipt = replace(receipt, judgement=alone, verdict="fail", exit_status=FAILED)
    elif alone.inconclusive:
        note(f"warning: nothing shows that these IDs are right, since {alone.inconclusive}")
        receipt = replace(receipt, judgement=alone, verdict="not-run", exit_status=CANNOT_RUN)
    return to_stored(receipt)


class _Proposed(NamedTuple):
    anchor: Golden
    evidence: StoredReceipt
    change: Change
    is_rounding: bool


@dataclass(frozen=True, slots=True)
class AnchorProposer:
    workspace: Workspace
    request: RevisionRequest
    options: RunOptions
    builds: Builds = dataclasses.field(default_factory=Builds)

    def for_targets(self, targets: list[tuple[str, str]]) -> StoredEvent[Revision]:
        """Propose the anchors of these rows and targets. With several, their open findings are named unasked."""
        jobs = [self._job(row, target) for row, target in dict.fromkeys(targets)]
        _check_ready(self.workspace, self.request)
        is_bulk, proposed = len(jobs) > 1, []
        for job in jobs:
            try:
                proposed.append(self._propose(job, ask_explain=is_bulk))
            except NothingToPropose as same:
                if not is_bulk:
                    raise
                note(f"left out {job}: {same}")
            except EngineFailure as failure:
                raise EngineFailure(failure.code, f"{job}: {failure}") from None
        if not proposed:
            raise BadInput("each of these targets gives the anchor that it has, so there is nothing to propose.")
        return self._sign(proposed, with_findings=is_bulk)

    def for_rounding(self, rows: list[str]) -> StoredEvent[Revision]:
        """Propose the anchor of each target, in these rows or in all, whose failure `explain` calls rounding."""
        _check_ready(self.workspace, self.request)
        proposed = []
        for job in self._targets_that_left_their_anchors(rows):
            try:
                found = self._propose(job, ask_explain=True)
            except (NothingToPropose, EngineFailure, CannotRun) as reason:
                note(f"left out {job}: {reason}")
                continue
            if not found.is_rounding:
                note(f"left out {job}: its output is wrong by more than rounding")
            elif not self._moved_findings(WorkingEventLog(self.workspace), found):
                note(f"left out {job}: it failed on another platform than {found.change.key.platform}")
            else:
                proposed.append(found)
        if not proposed:
            raise BadInput("no open finding here is a moved anchor that rounding explains. See `parity status`.")
        return self._sign(proposed, with_findings=True)

    def _targets_that_left_their_anchors(self, rows: list[str]) -> list[JobSpec]:
        for row in rows:
            read_row(self.workspace, row)
        log, targets = WorkingEventLog(self.workspace), {}
        for finding in log.findings.values():
            if (rows and finding.row not in rows) or not (state := state_of(log, finding)).is_open:
                continue
            if _may_be_rounding(state) and finding.target_key in log.items(finding.row):
                targets[finding.row, finding.target] = self._job(finding.row, finding.target)
            else:
                note(f"left out {finding.id}: it is not just a moved anchor, or was diagnosed otherwise")
        return list(targets.values())

    def _job(self, row: str, target: str) -> JobSpec:
        read_model_row(self.workspace, row)
        job = read_job(self.workspace, row, target, self.options)
        if job.target.reported:
            raise BadInput(f"{job} is only reported, so it cannot have an anchor.")
        return job

    def _propose(self, job: JobSpec, *, ask_explain: bool) -> _Proposed:
        """Run a target twice. Raise EngineFailure if it fails, or does not repeat itself."""
        loaded = LoadedTarget.load(self.builds.built(job))
        platform, anchor = _decode_freely(loaded)
        key = Key.of("anchor", job.row_name, job.target_name, platform)
        evidence = _evidence(dataclasses.replace(loaded, proposed_anchor=anchor), key)
        path = anchor_path(key.row, key.target, key.platform)
        change = _golden_change(WorkingEventLog(self.workspace), key, path, anchor)
        # It is today's output that becomes the anchor, so that is what must be rounding, and not the recorded failure.
        cause = cause_beyond_rounding(loaded, evidence.receipt) if ask_explain else None
        if cause:
            note(f"{job} is not just rounding: {cause}")
        return _Proposed(anchor, abridged(evidence), change, ask_explain and not cause)

    def _moved_findings(self, log: WorkingEventLog, proposed: _Proposed) -> list[FindingState]:
        """Return the open findings that are only a move away from this anchor."""
        key = proposed.change.key
        states = filter(_may_be_rounding, open_findings(log, key.row, key.target))
        return [state for state in states if any(each.platform == key.platform for each in state.finding.openings)]

    def _sign(self, proposed: list[_Proposed], *, with_findings: bool) -> StoredEvent[Revision]:
        with self.workspace.locked():
            log, request, diagnosis = WorkingEventLog(self.workspace), self.request, None
            changes = [each.change for each in proposed]
            if with_findings:
                opened = (state for each in changes for state in open_findings(log, each.key.row, each.key.target))
                request = dataclasses.replace(request, findings=[*request.findings, *(s.finding.id for s in opened)])
                diagnosis = self._diagnosis(log, proposed)
            runs = {each.change.key: each.evidence for each in proposed}
            revision = draft_revision(
                log, request, changes, list(runs), runs, diagnosis.stored.id if diagnosis else None
            )
            for stored in runs.values():
                log.add_receipt(revision.folder, stored)
            _refuse_product_faults(log, revision)
            for each in proposed:
                stage(self.workspace, each.change.key, each.anchor, None)
            if diagnosis:
                diagnosis.write(self.workspace)
            write_event(self.workspace, revision, list(runs.values()))
        return revision

    def _diagnosis(self, log: WorkingEventLog, proposed: list[_Proposed]) -> DraftDiagnosis | None:
        """Return one diagnosis of the findings that rounding explains and that have none yet."""
        states = [state for each in proposed if each.is_rounding for state in self._moved_findings(log, each)]
        findings: list[Finding] = [state.finding for state in states if state.stage == "open"]
        if not findings:
            return None
        summary = f"rounding moved the output of {count(len(findings), 'target')}: {self.request.reason}"
        request = DiagnosisInput("anchor", summary, "Replace the anchors.")
        return draft_diagnosis(log, [finding.id for finding in findings], request, self.request.key)


def _may_be_rounding(state: FindingState) -> bool:
    """Return whether a finding is only a moved anchor, and nobody has signed or rejected a word against that."""
    is_disputed = state.stage == "rejected" or (state.diagnosis and state.diagnosis.event.cause != "anchor")
    return state.finding.left_only_its_anchor and not is_disputed
