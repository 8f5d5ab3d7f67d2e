"""Taking in receipts made elsewhere."""

from pathlib import Path

from parity.errors import BadInput
from parity.judge.verdict import Anchored, judge
from parity.ledger import receipts
from parity.ledger.receipts import Sealed
from parity.schema.golden import Golden
from parity.schema.receipt import Receipt
from parity.schema.trace import Output, Trace
from parity.workflows.measure import Subject
from parity.workflows.plan import task_for
from parity.workflows.run import Result, record
from parity.workspace.items import inputs_of
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace


def ingest(workspace: Workspace, paths: list[Path], *, findings: bool = True) -> list[Result]:
    """A folder stands for the receipts below it. All are checked before any is taken in."""
    files = [file for path in paths for file in (sorted(path.rglob("*.json")) if path.is_dir() else [path])]
    if not files:
        raise BadInput(f"there are no receipts in {', '.join(map(str, paths))}.")
    checked = {sealed.id: sealed for sealed in (_checked(workspace, file) for file in files)}
    oldest_first = sorted(checked.values(), key=lambda sealed: sealed.receipt.created)
    return [record(workspace, sealed, findings=findings) for sealed in oldest_first]


def _checked(workspace: Workspace, path: Path) -> Sealed:
    sealed = receipts.read(path)
    try:
        flaw = _flaw(workspace, sealed.receipt)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    if flaw:
        raise BadInput(f"{path} claims a pass that it does not show: {flaw}. Nothing was taken in.")
    return sealed


def _flaw(workspace: Workspace, receipt: Receipt) -> str | None:
    """A pass that would count here is judged again from its own outputs. One made for other inputs is only stale."""
    task = task_for(workspace, receipt.row, receipt.target)
    items = row_items(workspace, task.row_name, task.row)
    current = inputs_of(items, receipt.row, receipt.target, receipt.identity.platform)
    if receipt.verdict != "pass" or receipt.inputs != current:
        return None
    target = task.target
    if (receipt.engine, receipt.backend, receipt.dtype) != (target.engine, target.backend, target.dtype):
        return f"it ran {receipt.engine} on {receipt.backend} in {receipt.dtype}, which is not the target {task}"
    if (device := receipt.identity.device.get("type", target.backend)) != target.backend:
        return f"it ran on a {device} device"
    if target.reported or receipt.failed_tries or receipt.identity.weights == "wrong":
        return "it is reported, or records a failure"
    if task.row.kernel:
        from parity.workflows.kernel_run import unearned

        return unearned(workspace, task.row, receipt)
    return _misjudged(Subject.read(workspace, task.row_name, task.row, task.target_name), receipt)


def trace_of(subject: Subject, receipt: Receipt) -> Trace:
    outputs = {stored.index: Output.restored(stored) for stored in receipt.outputs}
    asked = [index for index in subject.prompts() if not receipt.partial or index in outputs]
    return Trace(asked, {index: outputs[index] for index in asked if index in outputs})


def _misjudged(subject: Subject, receipt: Receipt) -> str | None:
    trace, anchored = trace_of(subject, receipt), None
    if anchor := subject.anchor(receipt.identity.platform):
        anchored = Anchored(anchor, _along(anchor, subject.oracle.golden, trace))
    logprobs = type(subject.engine()).gives_logprobs
    problems = judge(subject.oracle, subject.target, trace, anchored, needs_logprobs=logprobs).problems
    return f"judged again, {problems[0].message}" if problems else None


def _along(anchor: Golden, oracle: Golden, trace: Trace) -> Trace:
    """A receipt follows the oracle's prefixes, so it can be held to an anchor only as far as the two agree."""
    outputs = {}
    for index, output in trace.outputs.items():
        ids = anchor.prompts[index].ids
        pairs = enumerate(zip(ids, oracle.prompts[index].ids, strict=False))
        shared = next((at + 1 for at, (own, other) in pairs if own != other), len(ids))
        outputs[index] = Output.of(output.ids[:shared] + ids[shared:])
    return Trace(trace.asked, outputs)
