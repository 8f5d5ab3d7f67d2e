"""Capturing a target's output as an anchor, together with a run that shows how it stands against the oracle."""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from parity.engines.follow import free_run
from parity.errors import CANNOT_RUN, FAILED, CannotRun, EngineFailure
from parity.host.console import note
from parity.judge.verdict import judge
from parity.ledger.receipts import StoredReceipt, to_stored
from parity.run.judge_again import trace_of
from parity.run.measure import LoadedTarget, measure
from parity.run.pipeline import make_receipt
from parity.schema.codec import FORMAT, digest
from parity.schema.golden import Golden
from parity.schema.keys import Key
from parity.workspace.token_texts import token_texts


@dataclass(frozen=True, slots=True)
class CapturedAnchor:
    key: Key
    anchor: Golden
    evidence: StoredReceipt


def capture_anchor(loaded: LoadedTarget) -> CapturedAnchor:
    """Run a target twice. Raise EngineFailure if it fails, or does not repeat itself."""
    platform, anchor = _decode_freely(loaded)
    key = Key.of("anchor", loaded.job.row_name, loaded.job.target_name, platform)
    return CapturedAnchor(key, anchor, _evidence(dataclasses.replace(loaded, proposed_anchor=anchor), key))


def _decode_freely(loaded: LoadedTarget) -> tuple[str, Golden]:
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
