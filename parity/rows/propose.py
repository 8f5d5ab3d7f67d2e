"""Proposing a golden. It waits beside the real one until a second signer approves."""

import dataclasses
from pathlib import Path

from msgspec.structs import replace

from parity.engines.follow import free_run
from parity.errors import CANNOT_RUN, FAILED, BadInput, EngineFailure
from parity.host.console import note
from parity.judge.verdict import judge
from parity.ledger.receipts import StoredReceipt, to_stored
from parity.review.actions.revise import RevisionRequest, draft_revision, named_findings
from parity.review.actions.staging import stage
from parity.review.diff.changes import change_of, golden_at, is_refresh
from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.pending import objections_to
from parity.review.policy.permissions import reviewed_causes
from parity.review.policy.uncovered import uncovered_changes
from parity.rows.oracle import capture_row
from parity.run.build import build
from parity.run.judge_again import trace_of
from parity.run.measure import LoadedTarget, measure
from parity.run.pipeline import make_receipt
from parity.schema.codec import FORMAT, digest
from parity.schema.golden import Golden
from parity.schema.job import RunOptions
from parity.schema.keys import Key
from parity.schema.review import Change, Revision, StoredEvent
from parity.schema.row import Backend
from parity.workspace.anchors import unchanged_prompts
from parity.workspace.goldens import anchor_path, oracle_path
from parity.workspace.items import Item
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace
from parity.workspace.row_kind import kind_of
from parity.workspace.rows import read_job, read_row
from parity.workspace.token_texts import token_texts


def propose_oracle(
    workspace: Workspace, name: str, request: RevisionRequest, weights: Path | None, backend: Backend
) -> StoredEvent[Revision]:
    """Propose a new oracle, in a revision that also covers its pin and prompts and removes outdated anchors."""
    row = read_row(workspace, name)
    _check_ready(workspace, request)
    golden, floats = capture_row(workspace, row, weights, backend)
    with workspace.locked():
        log = WorkingEventLog(workspace)
        edits = uncovered_changes(log, request.base) if workspace.repository else []
        inputs = [each for each in edits if Key(each.key).row == name and Key(each.key).kind in ("pin", "prompts")]
        staged = [
            _change(log, Key.of("oracle", name), oracle_path(name), golden),
            *_outdated_anchors(log, name, golden),
        ]
        return _sign_and_stage(log, request, inputs, staged, golden, floats, None)


def _outdated_anchors(log: WorkingEventLog, row: str, oracle: Golden) -> list[Change]:
    """Return the removal of each anchor that was made for another pin, or for none of these prompts."""
    items, removals = log.items(row), []
    for key in [key for key in map(Key, items) if key.kind == "anchor"]:
        anchor = golden_at(log.workspace, items, key)
        if anchor is None or anchor.pin != oracle.pin or not unchanged_prompts(anchor, oracle):
            removals.append(change_of(key, items[key], None))
    return removals


def propose_anchor(
    workspace: Workspace, name: str, target: str, request: RevisionRequest, options: RunOptions
) -> StoredEvent[Revision]:
    job = read_job(workspace, name, target, options)
    if job.target.reported_by or not kind_of(job.row).has_goldens:
        what = "only reported" if job.target.reported_by else "not a model"
        raise BadInput(f"{job} is {what}, so it cannot have an anchor.")
    _check_ready(workspace, request)
    build(workspace, job.target)
    loaded = LoadedTarget.load(job)
    platform, anchor = _capture_anchor(loaded)
    key, path = Key.of("anchor", name, target, platform), anchor_path(name, target, platform)
    loaded = dataclasses.replace(loaded, proposed_anchor=anchor)
    evidence = _evidence(loaded, key)
    with workspace.locked():
        log = WorkingEventLog(workspace)
        return _sign_and_stage(log, request, [], [_change(log, key, path, anchor)], anchor, None, evidence)


def _check_ready(workspace: Workspace, request: RevisionRequest) -> None:
    """Refuse now whatever would be refused after a long capture."""
    log = WorkingEventLog(workspace)
    named_findings(log, request)
    log.need_signers()


def _capture_anchor(loaded: LoadedTarget) -> tuple[str, Golden]:
    job, oracle, engine = loaded.job, loaded.oracle, loaded.engine()
    try:
        with engine:
            trace = free_run(engine, oracle.golden.prompts, loaded.prompts(), "capturing")
            engine.finish()
        if trace.problems:
            raise EngineFailure(trace.problems[0].code, trace.problems[0].message)
    except EngineFailure as failure:
        raise EngineFailure(failure.code, f"the engine fails, so it gives no anchor: {failure}") from None
    ids = {token for output in trace.outputs.values() for token in output.ids}
    texts = token_texts(job.workspace, job.row.model, ids - oracle.texts.keys(), job.options.weights) | oracle.texts
    prompts = list(oracle.golden.prompts)
    for index, output in trace.outputs.items():
        if output.ids != prompts[index].ids:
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


def _change(log: WorkingEventLog, key: Key, path: str, golden: Golden) -> Change:
    """Return the change to `golden` from the one on disk or, if that was deleted, from the committed one."""
    row = key.row
    tree = log.workspace if key in log.items(row) or not (log.head and log.head.has(path)) else log.head
    items = row_items(tree, row)
    if key in items and items[key].digest == digest(golden):
        raise BadInput(
            f"the capture gives {path} exactly as {tree.label('it stands')}, so there is nothing to propose."
        )
    old = golden_at(tree, items, key)
    refresh = bool(old and old.pin == golden.pin and is_refresh(old, golden, old.suite == golden.suite))
    return replace(change_of(key, items.get(key), Item(path, digest(golden))), refresh=refresh)


def _sign_and_stage(
    log: WorkingEventLog,
    request: RevisionRequest,
    edits: list[Change],
    staged: list[Change],
    golden: Golden,
    floats: bytes | None,
    evidence: StoredReceipt | None,
) -> StoredEvent[Revision]:
    revision = draft_revision(log, request, edits + staged, [change.key for change in staged], evidence)
    if evidence:
        log.add_receipt(revision.folder, evidence)
    is_product_fault = any("product" in reviewed_causes(log, each) for each in named_findings(log, request))
    if is_product_fault and (against := objections_to(log, revision)):
        raise BadInput(f"cannot propose {against[0].change.key}: {against[0].reason}. Mend the engine instead.")
    stage(log.workspace, staged[0].key, golden, floats)
    write_event(log.workspace, revision, [evidence] if evidence else [])
    return revision
