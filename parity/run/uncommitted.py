"""Running more cases than a reported golden has, against a reference that is computed here and never committed.

Published IDs are few, and come with no margins. The reference supplies both.
"""

import dataclasses
import json
from collections.abc import Iterator

from msgspec.structs import replace

from parity.engines.follow import follow
from parity.errors import BadInput, CannotRun
from parity.reference.builder import OracleBuilder
from parity.reference.cases.built_in import built_in_suite
from parity.run.measure import LoadedTarget, labels_of, measure
from parity.store.records.golden import Golden
from parity.store.records.job import Measurement
from parity.store.records.judgement import Judgement, Problem, ReferenceMargin
from parity.store.records.labels import Label
from parity.store.records.receipt import UncommittedRun
from parity.store.records.row import REFERENCE_DTYPES, Case, Suite
from parity.store.workspace.pins import resolve

_MOST_MARGINS = 8


class UncommittedTarget(LoadedTarget):
    """A target with an oracle that was computed here. Its anchors are for other prompts."""

    def anchor(self, platform: str) -> Golden | None:
        return None


def has_only_reported_ids(loaded: LoadedTarget) -> bool:
    """Return whether the row's oracle is somebody's published IDs, and its pin names weights."""
    oracle = loaded.oracle
    return oracle.golden.origin == "reported" and not oracle.has_floats and bool(loaded.job.row.model.files)


def measure_with_built_in(loaded: LoadedTarget) -> Measurement:
    """Measure a target on the published IDs and then on the built-in cases, without which there is no pass."""
    job, target, published = loaded.job, loaded.target, measure(loaded)
    has_answered = all(problem.code == "divergence" for problem in published.judgement.problems)
    if not has_answered or target.cases or not loaded.engine().resumable:
        return published
    if target.dtype not in REFERENCE_DTYPES or target.is_quantized:
        return _without_built_in(published, "they have no limits for a quantized target")
    if job.options.cases:
        return dataclasses.replace(published, partial=True)
    try:
        resolve(job.workspace, job.row.model, job.options.weights)
        margins = reference_margins(loaded, published.judgement, with_reports=True)
        published = dataclasses.replace(published, judgement=replace(published.judgement, margins=margins))
        with OracleBuilder(loaded.reference(), use_cache=True) as builder:
            suite = builder.suite("built-in", built_in_suite)
            built_in = _with_suite(loaded, suite, builder)
        return _joined(loaded, published, suite, measure(built_in))
    except (CannotRun, BadInput) as error:
        if published.judgement.problems:  # "could not run" would hide this failure
            return _without_built_in(published, str(error))
        alone = f"To check the published IDs alone, set `cases = {json.dumps(list(job.row.cases))}` on the target."
        raise type(error)(f"{Label.NO_BUILT_IN.text(str(error))} {alone}") from None


def uncommitted_target(loaded: LoadedTarget, suite: Suite) -> LoadedTarget:
    """Return the target with these prompts in place of the row's, and their oracle from the cache or the reference."""
    with OracleBuilder(loaded.reference(), use_cache=True) as builder:
        return _with_suite(loaded, suite, builder)


def _with_suite(loaded: LoadedTarget, suite: Suite, builder: OracleBuilder) -> LoadedTarget:
    job = loaded.job
    row = replace(job.row, cases={name: Case(f"specs/prompts/{job.row_name}/{name}.jsonl") for name in suite})
    oracle = builder.from_reference(row, suite, "the built-in cases")
    return UncommittedTarget(dataclasses.replace(job, row=row), oracle)


def reference_margins(loaded: LoadedTarget, judgement: Judgement, *, with_reports: bool) -> list[ReferenceMargin]:
    """Return the float32 margins at a run's divergences and, `with_reports`, at those of the row's reported dumps."""
    from parity.reference.scoring import OtherToken, measure_margins

    job, golden = loaded.job, loaded.oracle.golden
    others = [
        OtherToken(job.target_name, loaded.target.dtype, result.index, each.position, each.actual)
        for result in judgement.prompts
        for each in result.divergences
        if each.actual is not None and each.expected is not None and judgement.against == "oracle"
    ]
    others += [OtherToken(*each) for each in _reported_tokens(loaded)][:_MOST_MARGINS] if with_reports else []
    if not others:
        return []
    with loaded.reference() as reference:
        return measure_margins(reference, golden, [each for each in others if each.token < reference.vocab_size])


def _reported_tokens(loaded: LoadedTarget) -> Iterator[tuple[str, str, int, int, int]]:
    """Yield the first token by which each reported dump leaves each prompt's golden."""
    prompts = loaded.oracle.golden.prompts
    for name, target in loaded.job.row.targets.items():
        if not (target.reported and target.dump and loaded.job.workspace.has(target.dump)):
            continue
        reported = LoadedTarget(dataclasses.replace(loaded.job, target_name=name), loaded.oracle)
        with reported.engine() as engine:
            trace = follow(engine, prompts, reported.prompts())
        for index, output in trace.outputs.items() if not trace.problems else ():
            at, expected = len(output.ids) - 1, prompts[index].ids
            if at < len(expected) and output.ids[at] != expected[at]:
                yield name, target.dtype, index, at, output.ids[at]


def _without_built_in(published: Measurement, why: str) -> Measurement:
    return dataclasses.replace(published, labels=[*published.labels, Label.NO_BUILT_IN.text(why)])


def _joined(loaded: LoadedTarget, published: Measurement, suite: Suite, built_in: Measurement) -> Measurement:
    """A problem's prompt is an index in the committed oracle, so one from a built-in case has it in its message."""
    first, more = published.judgement, built_in.judgement
    problems: dict[tuple[str, str | None], Problem] = {}
    for each in more.problems:
        places = (("prompt", each.prompt), ("position", each.position))
        place = ", ".join(f"{kind} {at}" for kind, at in places if at is not None)
        message = f"at {place}, {each.message}" if place else each.message
        problems.setdefault((each.code, each.case), Problem(f"built-in-{each.code}", message, each.case))
    failures = [*first.problems, *problems.values()]
    judgement = replace(
        first,
        problems=failures,
        checks=more.checks,
        inconclusive=None if failures else first.inconclusive or more.inconclusive,
        would_catch=[] if failures or more.inconclusive else first.would_catch,
        uncommitted=more,
    )
    return dataclasses.replace(
        published,
        judgement=judgement,
        labels=labels_of(loaded, published.identity, judgement),
        failed_tries=max(published.failed_tries, built_in.failed_tries),
        uncommitted=UncommittedRun(suite, built_in.outputs, built_in.scores),
    )
