"""Capturing an oracle from one of a row's targets, for a model that no machine at hand can run in float32."""

import dataclasses
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from parity.engines.base import Engine
from parity.engines.follow import follow, free_run
from parity.engines.registry import engine_for
from parity.errors import BadInput, EngineFailure
from parity.judge.noise import drift_of
from parity.reference.capture import Calibration, encode_suite, oracle_of
from parity.reference.model import WeightlessReference
from parity.store.host.console import note
from parity.store.records.golden import Expected
from parity.store.records.oracle import Floats, Oracle
from parity.store.records.row import REFERENCE_DTYPES, Row, Suite
from parity.store.records.trace import NO_TOKEN, Trace
from parity.store.workspace.root import Workspace

_SMALL_BATCH = 3


def capture_from_target(
    workspace: Workspace, row: Row, suite: Suite, name: str, weights: Path | None, wanted: Calibration
) -> Oracle:
    """Return an oracle of the target's own outputs. Its noise is how far they move in batches of other shapes."""
    target = replace(row.targets[name], cases=None)
    with WeightlessReference(workspace, row.model, weights) as reference:
        prompts = encode_suite(reference, row, suite)
        engine = engine_for(target, f"the target {name}")(reference.job.but(target=target, prompt_count=len(prompts)))
        if not (engine.resumable and engine.gives_logprobs and target.logprobs):
            raise BadInput(f"'{name}' cannot give an oracle: it must answer any prompt, with log-probabilities.")
        note(f"capturing {len(prompts)} prompts from the target {name}")
        with engine:
            trace = Trace([], problems=engine.check_prompts(dict(enumerate(prompts))))
            trace = _checked(name, trace if trace.problems else free_run(engine, prompts, range(len(prompts))))
            if any((output.top_ids == NO_TOKEN).any() for output in trace.outputs.values()):
                raise BadInput(f"'{name}' cannot give an oracle: it must list {engine.job.top_k} log-probabilities.")
            oracle = oracle_of(reference, row, suite, prompts, trace, engine.identity())
            runs = [_errors(oracle, _checked(name, each), skipped) for each, skipped in _repeats(engine, oracle)]
            engine.finish()
    ran = engine.identity()
    made_with = {"target": name, "engine": target.engine, "dtype": target.dtype, "platform": ran.platform}
    golden = replace(oracle.golden, origin="trusted", made_with=ran.runtime | made_with | {"weights": ran.weights})
    oracle, part = dataclasses.replace(oracle, golden=golden), f"noise in {target.dtype}"
    if target.dtype not in REFERENCE_DTYPES:
        return wanted.lacking(oracle, {part: f"limits follow only from noise in {', '.join(REFERENCE_DTYPES)}"})
    if not (runs := [run for run in runs if drift_of(run)]):
        return wanted.lacking(oracle, {part: "the target gives the same numbers in batches of every shape"})
    golden = replace(golden, noise={target.dtype: float(f"{max(map(drift_of, runs)):.3g}")})
    return dataclasses.replace(oracle, golden=golden, noise={target.dtype: np.stack(runs)})


def _checked(name: str, trace: Trace) -> Trace:
    if trace.problems:
        first = trace.problems[0]
        raise EngineFailure(first.code, f"'{name}' fails, so it gives no oracle: {first.message}")
    return trace


def _repeats(engine: Engine, oracle: Oracle) -> list[tuple[Trace, list[int]]]:
    """Follow the oracle in three other shapes. Each trace comes with the positions that it skips of each prompt."""
    prompts = oracle.golden.prompts
    none, halves = [0] * len(prompts), [len(prompt.output) // 2 for prompt in prompts]
    shapes: dict[str, tuple[list[Expected], list[int]]] = {
        "one prompt at a time": ([replace(each, batch=str(at)) for at, each in enumerate(prompts)], none),
        "in small batches": ([replace(each, batch=str(at // _SMALL_BATCH)) for at, each in enumerate(prompts)], none),
        "with half of each output in its prompt": (list(map(_prefilled, prompts, halves)), halves),
    }
    repeats = []
    for shape, (reshaped, skipped) in shapes.items():
        note(label := f"repeating {shape}")
        repeats.append((follow(engine, reshaped, range(len(prompts)), label), skipped))
    return repeats


def _prefilled(prompt: Expected, tokens: int) -> Expected:
    ids, rest = prompt.prompt_ids + prompt.ids[:tokens], prompt.output[tokens:]
    return replace(prompt, prompt_ids=ids, tokens=prompt.tokens - tokens, output=rest, text=None, tokenized=False)


def _errors(oracle: Oracle, trace: Trace, skipped: list[int]) -> Floats:
    """Return a repeat's error as [position, candidate], with NaN at the positions that it did not reach."""
    errors = np.full(oracle.top_logprobs.shape, np.nan)
    for index, output in trace.outputs.items():
        lines = range(oracle.spans[index].start + skipped[index], oracle.spans[index].stop)
        for line, ids, logprobs in zip(lines, output.top_ids, output.top_logprobs, strict=False):
            if listed := {token: value for token, value in zip(ids, logprobs, strict=True) if token != NO_TOKEN}:
                # A candidate that has left the list lies at most as high as the last one on it.
                last, own = min(listed.values()), oracle.top_logprobs[line]
                pairs = zip(oracle.top_ids[line], own, strict=True)
                errors[line] = [listed.get(token, min(last, value)) for token, value in pairs] - own
    return errors
