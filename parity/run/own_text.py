"""Letting an engine that gives only IDs write its own text, for the reference to score."""

from collections.abc import Sequence
from dataclasses import replace

from parity.engines.base import Engine
from parity.engines.follow import free_run
from parity.errors import CannotRun, brief
from parity.judge.scored import can_score
from parity.reference.model import Reference
from parity.store.host.console import note, step
from parity.store.records.changes import first_difference
from parity.store.records.golden import Expected
from parity.store.records.oracle import Oracle
from parity.store.records.trace import NO_TOKEN, Trace
from parity.store.workspace.job import JobSpec
from parity.store.workspace.pins import local_file


def should_score(job: JobSpec, oracle: Oracle, engine: Engine, asked: list[int]) -> bool:
    """Return whether a started engine gives only IDs, and the reference can score them here."""
    target = job.target
    if engine.steers or (target.logprobs and engine.gives_logprobs):
        return False
    if not (target.score and can_score(oracle, target) and _has_weights(job)):
        return False
    if not (target.logprobs and engine.resumable):
        return True
    # This engine may or may not give log-probabilities, so one prompt is tried.
    outputs = free_run(engine, oracle.golden.prompts, asked[:1]).outputs.values()
    return all((output.top_ids == NO_TOKEN).all() for output in outputs)


def _has_weights(job: JobSpec) -> bool:
    """Return whether the pinned files are on this machine. Scoring never downloads a model."""
    pin = job.row.model
    if not pin.files or job.options.weights or pin.seeded:
        return bool(pin.files)
    return all(local_file(job.workspace, pin, name) for name in pin.files)


def decode_freely(engine: Engine, prompts: Sequence[Expected], asked: list[int], label: str) -> Trace:
    """Ask for each prompt once. The trace's outputs end where they leave the golden, and its `texts` are whole."""
    trace = free_run(engine, prompts, asked, label)
    for index, output in sorted(trace.outputs.items()):
        if output.ids:
            trace.texts[index] = output.ids
        if (same := first_difference(prompts[index].ids, output.ids)) < len(output.ids):
            trace.outputs[index] = replace(output.head(same + 1), unknown=None)
    return trace


def add_scores(reference: Reference, oracle: Oracle, traces: list[Trace]) -> None:
    """Give each trace the scores of its texts, starting the reference for that."""
    from parity.reference.scoring import score

    prompts = oracle.golden.prompts
    note(f"scoring the engine's {sum(map(len, traces[0].texts.values())):,} tokens with the reference")
    try:
        with reference, step("scoring the engine's text"):
            for trace in traces:
                known = next((each.scores for each in traces if each.scores and each.texts == trace.texts), None)
                texts = {index: (prompts[index].prompt_ids, ids) for index, ids in trace.texts.items()}
                trace.scores = known or score(reference, oracle, texts)
    except Exception as error:  # an unusual architecture fails in its own way, and so does a lack of memory
        raise CannotRun(
            f"the reference could not score the engine's text ({brief(error).rstrip('.')}). "
            "To judge it more coarsely without the reference, set `score = false` on the target."
        ) from error
