"""Taking in receipts made elsewhere."""

import dataclasses
import re
from pathlib import Path

from msgspec.structs import replace

from parity.engines.evidence import weights_to_verify
from parity.errors import BadInput
from parity.judge.verdict import Anchored, judge
from parity.ledger import receipts
from parity.ledger.index import ReceiptSummary
from parity.ledger.receipts import StoredReceipt
from parity.schema.golden import Golden
from parity.schema.receipt import Receipt
from parity.schema.trace import Output, Trace
from parity.workflows.measure import LoadedTarget, labels_of
from parity.workflows.plan import JobSpec, task_for
from parity.workflows.run import RunResult, record
from parity.workflows.runtime_binding import bind, image_of
from parity.workflows.staleness import Staleness
from parity.workspace import outputs
from parity.workspace.items import inputs_of
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace

_CIRCUMSTANTIAL = re.compile(r"diagnostic: |no anchor for |trace in |\w+ left no trace")
"""Labels that depend on the other machine's files, and that make no run look better."""


def ingest(workspace: Workspace, paths: list[Path], *, findings: bool = True) -> list[RunResult]:
    """A folder stands for the receipts below it. All are checked before any is taken in."""
    files = [file for path in paths for file in (sorted(path.rglob("*.json")) if path.is_dir() else [path])]
    if not files:
        raise BadInput(f"there are no receipts in {', '.join(map(str, paths))}.")
    checked = {sealed.id: (sealed, origin) for sealed, origin in (_checked(workspace, file) for file in files)}
    outputs.remember(workspace, files)
    oldest_first = sorted(checked.values(), key=lambda each: each[0].receipt.created)
    results = [record(workspace, sealed, findings=findings, origin=origin) for sealed, origin in oldest_first]
    staleness = Staleness(workspace)
    return [_with_staleness(workspace, staleness, result) for result in results]


def _with_staleness(workspace: Workspace, staleness: Staleness, result: RunResult) -> RunResult:
    if result.sealed is None or result.verdict != "pass":
        return result
    run = ReceiptSummary.of(result.sealed.id, result.sealed.receipt)
    task = task_for(workspace, run.row, run.target)
    return dataclasses.replace(result, stale=staleness.changes(task, row_items(workspace, run.row, task.row), run))


def _checked(workspace: Workspace, path: Path) -> tuple[StoredReceipt, receipts.Origin]:
    """A receipt for the goldens that are here is judged again. One for other goldens cannot be, and stays stale."""
    sealed = receipts.read(path)
    receipt = sealed.receipt
    try:
        task = task_for(workspace, receipt.row, receipt.target)
        items = row_items(workspace, task.row_name, task.row)
        if receipt.inputs != inputs_of(items, receipt.row, receipt.target, receipt.identity.platform):
            return sealed, "unjudged"
        flaw = _why_pass_is_invalid(workspace, task, receipt) if receipt.verdict == "pass" else None
        edited = None if flaw else _edited_label(workspace, task, receipt)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    if flaw:
        raise BadInput(f"{path} claims a pass that it does not show: {flaw}. Nothing was taken in.")
    if edited:
        raise BadInput(f"{path} was edited: the label '{edited}' was added or removed. Nothing was taken in.")
    return sealed, "elsewhere"


def _why_pass_is_invalid(workspace: Workspace, task: JobSpec, receipt: Receipt) -> str | None:
    target = task.target
    if (receipt.engine, receipt.backend, receipt.dtype) != (target.engine, target.backend, target.dtype):
        return f"it ran {receipt.engine} on {receipt.backend} in {receipt.dtype}, which is not the target {task}"
    if (device := receipt.identity.device.get("type", target.backend)) != target.backend:
        return f"it ran on a {device} device"
    if target.reported or receipt.failed_tries or receipt.identity.weights == "wrong":
        return "it is reported, or records a failure"
    if task.row.kernel:
        from parity.workflows.kernel_run import why_pass_is_invalid

        return why_pass_is_invalid(workspace, task.row, receipt)
    needed, shown = weights_to_verify(task.row.model, target).values(), receipt.identity.artifacts.values()
    if receipt.identity.weights == "verified" and not (shown and {*needed} <= {*shown}):
        return "it calls its weights verified, and lacks their hashes"
    return _misjudged(LoadedTarget.read(workspace, task.row_name, task.row, task.target_name), receipt)


def _edited_label(workspace: Workspace, task: JobSpec, receipt: Receipt) -> str | None:
    """Return a label that was removed or made up. Labels follow from the rest of a receipt."""
    own = [label for label in receipt.labels if not _CIRCUMSTANTIAL.match(label)]
    due = bind(replace(receipt, labels=[]), None, *image_of(receipt.identity)).labels
    if task.row.kernel:
        own = [label for label in own if label.startswith("image ")]
    else:
        subject = LoadedTarget.read(workspace, task.row_name, task.row, task.target_name)
        due += labels_of(subject, receipt.identity, receipt.judgement)
    return min({label for label in due if not _CIRCUMSTANTIAL.match(label)} ^ {*own}, default=None)


def trace_of(subject: LoadedTarget, receipt: Receipt) -> Trace:
    outputs = {stored.index: Output.restored(stored) for stored in receipt.outputs}
    asked = [index for index in subject.prompts() if not receipt.partial or index in outputs]
    return Trace(asked, {index: outputs[index] for index in asked if index in outputs})


def _misjudged(subject: LoadedTarget, receipt: Receipt) -> str | None:
    trace, anchored = trace_of(subject, receipt), None
    if anchor := subject.anchor(receipt.identity.platform):
        anchored = Anchored(anchor, _along(anchor, subject.oracle.golden, trace))
    logprobs = type(subject.engine()).gives_logprobs
    again, stated = judge(subject.oracle, subject.target, trace, anchored, needs_logprobs=logprobs), receipt.judgement
    if again.problems or again.inconclusive:
        return f"judged again, {again.problems[0].message if again.problems else again.inconclusive}"
    # A receipt from before the planted controls states neither.
    if (stated.would_catch or stated.caveats) and not anchored and stated.caveats != again.caveats:
        return "judged again, it has other caveats"
    return None


def _along(anchor: Golden, oracle: Golden, trace: Trace) -> Trace:
    """A receipt follows the oracle's prefixes, so it can be held to an anchor only as far as the two agree."""
    outputs = {}
    for index, output in trace.outputs.items():
        ids = anchor.prompts[index].ids
        pairs = enumerate(zip(ids, oracle.prompts[index].ids, strict=False))
        shared = next((at + 1 for at, (own, other) in pairs if own != other), len(ids))
        outputs[index] = Output.of(output.ids[:shared] + ids[shared:])
    return Trace(trace.asked, outputs)
