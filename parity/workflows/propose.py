"""Proposing a golden. It waits beside the real one until a second signer approves."""

import dataclasses
from pathlib import Path

from msgspec.structs import replace

from parity.engines.follow import free_run
from parity.errors import FAILED, BadInput, EngineFailure
from parity.judge.verdict import judge
from parity.ledger.receipts import StoredReceipt, seal
from parity.review.changes import change_of, golden_at, is_refresh
from parity.review.desk import WorkingEventLog
from parity.review.edits import objections, uncovered
from parity.review.events import StoredEvent, write_event
from parity.review.permits import reviewed_causes
from parity.review.revisions import RevisionRequest, draft, named_findings
from parity.review.staging import stage
from parity.schema.codec import FORMAT, digest
from parity.schema.golden import Golden
from parity.schema.review import Change, Revision
from parity.schema.row import Backend
from parity.workflows.build import build
from parity.workflows.capture import capture_row
from parity.workflows.ingest import trace_of
from parity.workflows.measure import LoadedTarget, RunOptions, measure
from parity.workflows.plan import task_for
from parity.workflows.texts import token_texts
from parity.workspace.anchors import unchanged_prompts
from parity.workspace.goldens import anchor_path, oracle_path
from parity.workspace.items import Item, split_key
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace
from parity.workspace.rows import read_row


def propose_oracle(
    workspace: Workspace, name: str, motion: RevisionRequest, weights: Path | None, backend: Backend
) -> StoredEvent[Revision]:
    """The revision also covers the edits of the pin and prompts that led to it, and removes outdated anchors."""
    row = read_row(workspace, name)
    _check_ready(workspace, motion)
    golden, floats = capture_row(workspace, row, weights, backend)
    with workspace.locked():
        desk = WorkingEventLog(workspace)
        edits = uncovered(desk, motion.base) if workspace.repository else []
        inputs = [each for each in edits if split_key(each.key)[:2] in (("pin", name), ("prompts", name))]
        staged = [_change(desk, f"oracle:{name}", oracle_path(name), golden), *_outdated_anchors(desk, name, golden)]
        return _file(desk, motion, inputs, staged, golden, floats, None)


def _outdated_anchors(desk: WorkingEventLog, row: str, oracle: Golden) -> list[Change]:
    """The removal of each anchor that was made for another pin, or for none of these prompts."""
    items, removals = desk.items(row), []
    for key in filter(lambda key: key.startswith("anchor:"), items):
        anchor = golden_at(desk.workspace, items, key)
        if anchor is None or anchor.pin != oracle.pin or not unchanged_prompts(anchor, oracle):
            removals.append(change_of(key, items[key], None))
    return removals


def propose_anchor(
    workspace: Workspace, name: str, target: str, motion: RevisionRequest, options: RunOptions
) -> StoredEvent[Revision]:
    task = task_for(workspace, name, target)
    if task.row.kernel or task.target.reported:
        raise BadInput(f"{task} is {'a kernel' if task.row.kernel else 'only reported'}, so it cannot have an anchor.")
    _check_ready(workspace, motion)
    build(workspace, task.target)
    subject = LoadedTarget.read(workspace, name, task.row, target)
    platform, anchor = _capture_anchor(subject, options.weights)
    key, path = f"anchor:{name}/{target}/{platform}", anchor_path(name, target, platform)
    trial = dataclasses.replace(subject, items=subject.items | {key: Item(path, digest(anchor))}, proposed=anchor)
    evidence = _evidence(trial, options)
    with workspace.locked():
        desk = WorkingEventLog(workspace)
        return _file(desk, motion, [], [_change(desk, key, path, anchor)], anchor, None, evidence)


def _check_ready(workspace: Workspace, motion: RevisionRequest) -> None:
    """Whatever can be refused before a long capture."""
    desk = WorkingEventLog(workspace)
    named_findings(desk, motion)
    desk.need_signers()


def _capture_anchor(subject: LoadedTarget, weights: Path | None) -> tuple[str, Golden]:
    oracle, engine = subject.oracle, subject.engine(weights)
    try:
        with engine:
            trace = free_run(engine, oracle.golden.prompts, subject.prompts(), "capturing")
            engine.finish()
        if trace.problems:
            raise EngineFailure(trace.problems[0].code, trace.problems[0].message)
    except EngineFailure as failure:
        raise EngineFailure(failure.code, f"the engine fails, so it gives no anchor: {failure}") from None
    ids = {token for output in trace.outputs.values() for token in output.ids}
    texts = token_texts(subject.workspace, subject.row.model, ids - oracle.texts.keys(), weights) | oracle.texts
    prompts = list(oracle.golden.prompts)
    for index, output in trace.outputs.items():
        if output.ids != prompts[index].ids:
            prompts[index] = replace(prompts[index], output=[(token, texts.get(token)) for token in output.ids])
    ran, golden = engine.identity(), oracle.golden
    made_with = {"engine": subject.target.engine, "dtype": subject.target.dtype, "platform": ran.platform}
    anchor = Golden(FORMAT, "anchor", "captured", golden.pin, golden.suite, made_with, prompts)
    return ran.platform, anchor


def _evidence(trial: LoadedTarget, options: RunOptions) -> StoredReceipt:
    """A second run must repeat the anchor. It passes only if it also passes the oracle's gate without one."""
    receipt = measure(trial, options)
    if unstable := next((each for each in receipt.judgement.problems if each.code == "divergence"), None):
        raise EngineFailure(
            "unstable",
            f"a second run left the first at prompt {unstable.prompt}, position {unstable.position}. "
            "An engine that does not repeat itself cannot have an anchor.",
        )
    alone = judge(trial.oracle, trial.target, trace_of(trial, receipt), needs_logprobs=False)
    if alone.problems:
        receipt = replace(receipt, judgement=alone, verdict="fail", exit_status=FAILED)
    return seal(receipt)


def _change(desk: WorkingEventLog, key: str, path: str, golden: Golden) -> Change:
    """From the golden on disk or, if that was deleted, from the committed one."""
    row = split_key(key)[1]
    tree = desk.workspace if key in desk.items(row) or not (desk.head and desk.head.has(path)) else desk.head
    items = row_items(tree, row)
    if key in items and items[key].digest == digest(golden):
        raise BadInput(
            f"the capture gives {path} exactly as {tree.label('it stands')}, so there is nothing to propose."
        )
    old = golden_at(tree, items, key)
    refresh = bool(old and old.pin == golden.pin and is_refresh(old, golden, old.suite == golden.suite))
    return replace(change_of(key, items.get(key), Item(path, digest(golden))), refresh=refresh)


def _file(
    desk: WorkingEventLog,
    motion: RevisionRequest,
    edits: list[Change],
    staged: list[Change],
    golden: Golden,
    floats: bytes | None,
    evidence: StoredReceipt | None,
) -> StoredEvent[Revision]:
    filed = draft(desk, motion, edits + staged, [change.key for change in staged], evidence)
    if evidence:
        desk.hold(filed.folder, evidence)
    is_product_fault = any("product" in reviewed_causes(desk, each) for each in named_findings(desk, motion))
    if is_product_fault and (against := objections(desk, filed)):
        raise BadInput(f"cannot propose {against[0].change.key}: {against[0].reason}. Mend the engine instead.")
    stage(desk.workspace, staged[0].key, golden, floats)
    write_event(desk.workspace, filed, [evidence] if evidence else [])
    return filed
