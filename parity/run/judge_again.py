"""Judging a model row's receipt again from the outputs that it holds."""

from msgspec.structs import replace

from parity.engines.evidence import weights_to_verify
from parity.errors import CannotRun
from parity.judge.verdict import Anchored, judge
from parity.kernels.patches.proof import why_unproven
from parity.run.measure import LoadedTarget, labels_of
from parity.run.stages.entry import stages_of, uses_oracle
from parity.run.uncommitted import uncommitted_target
from parity.store.records.golden import Golden
from parity.store.records.labels import PLACEMENT_LABELS, Label
from parity.store.records.receipt import Receipt
from parity.store.records.row import Target
from parity.store.records.trace import Output, Trace


def why_receipt_is_invalid(loaded: LoadedTarget, receipt: Receipt) -> str | None:
    flaw = _why_stages_are_invalid(loaded.target, receipt)
    if flaw or not uses_oracle(loaded.target):
        return flaw
    flaw = _why_pass_is_invalid(loaded, receipt) if receipt.verdict == "pass" else None
    # Whether other platforms have anchors may have changed since the run, and makes no run look better.
    ignored = (*PLACEMENT_LABELS, Label.NO_ANCHOR, Label.NO_BUILT_IN)
    differing = {*labels_of(loaded, receipt.identity, receipt.judgement)} ^ {*receipt.labels}
    edited = min((label for label in differing if Label.of(label) not in ignored), default=None)
    return flaw or (edited and f"the label '{edited}' was added or removed")


def _why_stages_are_invalid(target: Target, receipt: Receipt) -> str | None:
    """A receipt keeps no transcripts, so of the stages that judge those it can only show that each has run."""
    stages = receipt.judgement.stages
    if receipt.verdict != "pass" or receipt.partial or not (stages or target.stages or target.soak or target.text_only):
        return None
    for name in stages_of(target):
        if name not in stages or stages[name].verdict not in ("pass", "not-applicable"):
            return f"the stage {name} did not pass"
    requests = stages["soak"].figures.get("requests") if target.soak else 0
    return "its soak is too short" if target.soak and requests != target.soak.requests else None


def trace_of(loaded: LoadedTarget, receipt: Receipt) -> Trace:
    stored, is_speculative = Trace.restored(receipt), receipt.identity.runtime.get("speculative") is True
    asked = [index for index in loaded.prompts() if not receipt.partial or index in stored.outputs]
    outputs = {index: stored.outputs[index] for index in asked if index in stored.outputs}
    return Trace(asked, outputs, scores=stored.scores, speculative=is_speculative)


def _why_pass_is_invalid(loaded: LoadedTarget, receipt: Receipt) -> str | None:
    if loaded.target.is_quantized and not loaded.oracle.golden.quantization:
        return "its target is quantized, and has no golden here"
    if unproven := why_unproven(loaded.target, receipt.identity):
        return unproven
    job = loaded.engine_job()
    needed, shown = weights_to_verify(job.pin, job.target), receipt.identity.artifacts
    if receipt.identity.weights == "verified" and not (shown and {*needed.values()} <= {*shown.values()}):
        return "it calls its weights verified, and lacks their hashes"
    trace, anchored = trace_of(loaded, receipt), None
    if anchor := loaded.anchor(receipt.identity.platform):
        anchored = Anchored(anchor, _along_anchor(anchor, loaded.oracle.golden, trace))
    target = loaded.target.as_shown(receipt.identity.runtime)
    again = judge(loaded.oracle, target, trace, anchored, needs_logprobs=loaded.engine().gives_logprobs)
    if again.problems or again.inconclusive:
        return f"judged again, {again.problems[0].message if again.problems else again.inconclusive}"
    if receipt.judgement.uncommitted and (flaw := _why_built_in_is_invalid(loaded, receipt)):
        return flaw
    # A receipt from parity's first release states neither what it would have caught nor any caveat.
    stated = receipt.judgement
    if (stated.would_catch or stated.caveats) and not anchored and not {*stated.caveats} >= {*again.caveats}:
        return "judged again, it has other caveats"
    return None


def _why_built_in_is_invalid(loaded: LoadedTarget, receipt: Receipt) -> str | None:
    """Judge the built-in cases against a reference that is computed here. Raise CannotRun if that cannot be had."""
    if (run := receipt.uncommitted) is None:
        return "it lacks the outputs of its built-in cases"
    try:
        built_in = uncommitted_target(loaded, run.suite)
    except ModuleNotFoundError as error:
        raise CannotRun(f"the reference needs {error.name}.") from None
    trace = trace_of(built_in, replace(receipt, outputs=run.outputs, scores=run.scores))
    again = judge(built_in.oracle, built_in.target, trace, None, needs_logprobs=loaded.engine().gives_logprobs)
    flaw = again.problems[0].message if again.problems else again.inconclusive
    return flaw and f"in its built-in cases, judged again, {flaw}"


def _along_anchor(anchor: Golden, oracle: Golden, trace: Trace) -> Trace:
    """A receipt follows the oracle's prefixes, so it can be held to an anchor only as far as the two agree."""
    outputs = {}
    for index, output in trace.outputs.items():
        ids = anchor.prompts[index].ids
        pairs = enumerate(zip(ids, oracle.prompts[index].ids, strict=False))
        shared = next((at + 1 for at, (own, other) in pairs if own != other), len(ids))
        outputs[index] = Output.of(output.ids[:shared] + ids[shared:])
    return Trace(trace.asked, outputs)
