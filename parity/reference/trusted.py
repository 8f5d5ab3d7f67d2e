"""An oracle whose tokens and log-probabilities come from a trusted engine, in place of the reference.

A row's target measures its own noise, for a model that no machine at hand can run in float32. For a check's trusted
server, the reference says how far rounding may move them.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from parity.engines.base import Engine
from parity.engines.follow import follow, free_run, raise_first
from parity.engines.registry import engine_class, engine_for
from parity.errors import BadInput, CannotRun, EngineFailure
from parity.judge.noise import drift_of
from parity.reference.capture import Calibration, calibrate, encode_suite, oracle_of
from parity.reference.model import Reference
from parity.store.host.console import note
from parity.store.records.golden import Expected
from parity.store.records.oracle import Floats, Oracle
from parity.store.records.row import REFERENCE_DTYPES, Row, Suite, Target
from parity.store.records.trace import NO_TOKEN, Output, Trace

_SMALL_BATCH = 3
_TWO_ENGINES = math.sqrt(2)
"""Two engines that round independently differ by this multiple of the error of one."""
_LEAST_SHARE = 0.5


def capture_from_target(reference: Reference, row: Row, suite: Suite, name: str, wanted: Calibration) -> Oracle:
    """Return an oracle of the target's own outputs. Its noise is how far they move in batches of other shapes."""
    target, fails = replace(row.targets[name], cases=None), f"'{name}' fails, so it gives no oracle: "
    prompts = encode_suite(reference, row, suite)
    engine = engine_for(target, f"the target {name}")(reference.job.but(target=target, prompt_count=len(prompts)))
    if not (engine.resumable and engine.gives_logprobs and target.logprobs):
        raise BadInput(f"'{name}' cannot give an oracle: it must answer any prompt, with log-probabilities.")
    note(f"capturing {len(prompts)} prompts from the target {name}")
    with engine:
        trace = _answers(engine, prompts, "decoding", fails)
        if any((output.top_ids == NO_TOKEN).any() for output in trace.outputs.values()):
            raise BadInput(f"'{name}' cannot give an oracle: it must list {engine.job.top_k} log-probabilities.")
        oracle = oracle_of(reference, row, suite, prompts, trace, engine.identity())
        runs = [run for run in _repeats(engine, oracle, fails) if drift_of(run)]
        engine.finish()
    ran = engine.identity()
    oracle = _from_engine(oracle, engine, target=name, platform=ran.platform, weights=ran.weights)
    part = f"noise in {target.dtype}"
    if target.dtype not in REFERENCE_DTYPES:
        return wanted.lacking(oracle, {part: f"limits follow only from noise in {', '.join(REFERENCE_DTYPES)}"})
    if not runs:
        return wanted.lacking(oracle, {part: "the target gives the same numbers in batches of every shape"})
    golden = replace(oracle.golden, noise={target.dtype: float(f"{max(map(drift_of, runs)):.3g}")})
    return dataclasses.replace(oracle, golden=golden, noise={target.dtype: np.stack(runs)})


def capture_from_server(
    reference: Reference, server: Target, row: Row, suite: Suite, prompts: list[Expected]
) -> tuple[Suite, Oracle]:
    """Return the prompts that a server answers, and its oracle, with no noise or fingerprints yet.

    An output is kept up to the first position at which the server lists fewer candidates than an oracle has.
    """
    note(f"asking the reference server for {len(prompts)} prompts")
    try:
        with engine_class(server.engine)(reference.job.but(target=server, prompt_count=len(prompts))) as engine:
            whole = _answers(engine, prompts, "asking the reference server").outputs
    except (EngineFailure, CannotRun) as error:  # its faults say nothing of the engine under test
        raise CannotRun(f"the reference server at {server.url} cannot be used: {error}") from None
    outputs = {index: _complete(output) for index, output in whole.items()}
    given, kept = (sum(len(output.ids) for output in each.values()) for each in (whole, outputs))
    if kept < _LEAST_SHARE * given:
        raise CannotRun(
            f"the reference server gave {reference.job.top_k} log-probabilities for only {kept} of {given} tokens."
        )
    if kept < given:
        note(f"leaving out {given - kept} of {given} tokens, for want of the reference server's log-probabilities")
    asked, shortened = sorted(index for index in outputs if outputs[index].ids), []
    for index in asked:
        is_cut = len(outputs[index].ids) < len(whole[index].ids)
        shortened.append(replace(prompts[index], tokens=len(outputs[index].ids)) if is_cut else prompts[index])
    [(case, lines)] = suite.items()
    suite = {case: [lines[index] for index in asked]}
    oracle = oracle_of(reference, row, suite, shortened, Trace(asked, outputs), engine.identity())
    return suite, _from_engine(oracle, engine, target="at --reference-url")


def _answers(engine: Engine, prompts: list[Expected], label: str, context: str = "") -> Trace:
    """Return a started engine's own outputs. It is not to be trusted with any problem, so the first is raised."""
    raise_first(engine.check_prompts(dict(enumerate(prompts))), context)
    trace = free_run(engine, prompts, range(len(prompts)), label)
    raise_first(trace.problems, context)
    return trace


def _from_engine(oracle: Oracle, engine: Engine, **facts: str) -> Oracle:
    """Return the oracle with this engine as its origin."""
    target = engine.job.target
    made_with = engine.identity().runtime | facts | {"engine": target.engine, "dtype": target.dtype}
    return dataclasses.replace(oracle, golden=replace(oracle.golden, origin="trusted", made_with=made_with))


def calibrate_along(reference: Reference, served: Oracle, wanted: Calibration) -> Oracle:
    """Return the reference's own log-probabilities, noise and fingerprints along a server's tokens."""
    from parity.reference.noise import errors_along

    with reference.numerics():
        errors = errors_along(reference.model, served, range(len(served.spans)))
    return calibrate(reference, dataclasses.replace(served, top_logprobs=served.top_logprobs + errors), wanted)


def with_noise_of_two(served: Oracle, own: Oracle) -> Oracle:
    """Return a server's oracle with the fingerprints of the reference's `own`, and the noise between two engines."""
    noise = {dtype: _TWO_ENGINES * errors for dtype, errors in own.noise.items()}
    golden = replace(own.golden, noise={dtype: _TWO_ENGINES * drift for dtype, drift in own.golden.noise.items()})
    return dataclasses.replace(own, golden=golden, top_logprobs=served.top_logprobs, noise=noise)


def _repeats(engine: Engine, oracle: Oracle, context: str) -> Iterator[Floats]:
    """Follow the oracle in three other shapes, one of which skips the first positions, and yield the errors of each."""
    prompts = oracle.golden.prompts
    none, halves = [0] * len(prompts), [len(prompt.output) // 2 for prompt in prompts]
    shapes: dict[str, tuple[list[Expected], list[int]]] = {
        "one prompt at a time": ([replace(each, batch=str(at)) for at, each in enumerate(prompts)], none),
        "in small batches": ([replace(each, batch=str(at // _SMALL_BATCH)) for at, each in enumerate(prompts)], none),
        "with half of each output in its prompt": (list(map(_prefilled, prompts, halves)), halves),
    }
    for shape, (reshaped, skipped) in shapes.items():
        note(f"repeating {shape}")
        trace = follow(engine, reshaped, range(len(prompts)), f"repeating {shape}")
        raise_first(trace.problems, context)
        yield _errors(oracle, trace, skipped)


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


def _complete(output: Output) -> Output:
    is_whole = ((output.top_ids != NO_TOKEN) & np.isfinite(output.top_logprobs)).all(axis=1)
    is_whole &= (output.top_ids == np.array(output.ids)[:, None]).any(axis=1)
    return output.head(int(is_whole.cumprod().sum()))
