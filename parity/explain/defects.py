"""Causes that a run shows directly: NaN, a wrong ending, a token that is not the argmax, or unfaithful files."""

from collections.abc import Iterator
from typing import cast, get_args

from parity.explain.recorded_run import RecordedRun
from parity.judge.checks import Sample, not_argmax
from parity.store.host.words import count
from parity.store.records.judgement import Blame, Cause, CauseName, Problem
from parity.store.records.quantization import UNFAITHFUL

_BY_CODE: dict[str, tuple[CauseName, str, Blame]] = {
    "wrong-weights": ("artifact", "the engine loaded other files than the pinned ones", "artifact"),
    "wrong-device": ("runtime", "the engine ran on another device than the target names", "environment"),
    "prompt-tokens": ("prompt-tokens", "the engine's prompt is not the golden's", "product"),
    "non-finite": ("non-finite", "the engine computes NaN or infinity", "product"),
    "long-output": ("stopping", "the engine does not stop where it should", "product"),
    "short-output": ("stopping", "the engine stops too soon", "product"),
}
_FEWEST_REPEATS = 6
_UNFAITHFUL_FILES = "the quantized files are no faithful copy of the pin, so the engine was not run. Convert them again"


def output_defects(run: RecordedRun) -> Iterator[Cause]:
    """Yield the causes that can be read from the run's problems and tokens."""
    for code, (name, summary, blame) in _BY_CODE.items():
        if found := [problem for problem in run.problems if problem.code == code]:
            yield Cause(name, summary, _first_of(found), _place(found[0]), blame)
    yield from _nan_id(run)
    yield from _choices(run)


def _place(problem: Problem) -> str | None:
    if problem.prompt is None:
        return problem.case and f"case {problem.case}"
    return f"prompt {problem.prompt}" + ("" if problem.position is None else f", position {problem.position}")


def _first_of(problems: list[Problem]) -> str:
    more = f", and {len(problems) - 1} more like it" if len(problems) > 1 else ""
    return problems[0].message.split("\n")[0].removesuffix(" Its log ends:").rstrip(".") + more


def _nan_id(run: RecordedRun) -> Iterator[Cause]:
    size = run.oracle.golden.vocab_size
    for index, output in run.outputs.items():
        if size in output.ids:
            evidence = f"it chose ID {size}, the size of the vocabulary, which some argmax kernels give for all NaN"
            yield Cause("non-finite", "the logits are probably NaN", evidence, f"prompt {index}")
            return


def _choices(run: RecordedRun) -> Iterator[Cause]:
    """Yield a cause for chosen tokens that the engine's or the oracle's log-probabilities rank below another."""
    oracle = run.own_text.oracle if run.own_text else run.oracle
    prompts, ends = oracle.golden.prompts, oracle.golden.eos_ids
    passed_over = [
        (index, position, int(output.top_ids[position, 0]))
        for index, output in run.outputs.items()
        for position in not_argmax(output)
    ]
    source = "its own best"
    if not passed_over:
        passed_over = [(index, at, int(oracle.top_ids[oracle.spans[index]][at, 0])) for index, at in _wide_gaps(run)]
        source = "the oracle's clear best"
    if not passed_over:
        return
    where = "prompt {}, position {}".format(*passed_over[0])
    evidence = f"at {count(len(passed_over), 'position')} it chose another token than {source}"
    repeats = all(token in prompts[index].prompt_ids + prompts[index].ids[:at] for index, at, token in passed_over)
    others_fine = not run.has_logprobs or source == "its own best" or run.is_clean(run.errors.gaps == 0)
    if others_fine and all(token in ends for _, _, token in passed_over):
        yield Cause("stopping", "the end token is suppressed", f"{evidence}, which was always an end token", where)
    elif others_fine and repeats and len(passed_over) >= _FEWEST_REPEATS:
        evidence += ", which had always occurred earlier in the text"
        yield Cause("sampler", "a repetition penalty is applied", evidence, where)
    elif source == "its own best":
        yield Cause("sampler", "the engine does not decode greedily", evidence, where)


def _wide_gaps(run: RecordedRun) -> Iterator[tuple[int, int]]:
    """Yield each prompt's first position with a gap that rounding seldom makes, if the run's tokens have failed."""
    sample = run.own_text or (run.bounds and Sample(run.oracle, run.errors, run.bounds))
    if not (sample and any(problem.code in ("gap", "choices") for problem in run.beyond_rounding)):
        return
    is_wide = sample.calm.gaps > sample.bounds.gap * sample.choices.spread / sample.bounds.noise.level
    for index, span in sample.errors.spans.items():
        if is_wide[span].any():
            yield index, int(is_wide[span].argmax())


def file_faults(run: RecordedRun) -> Iterator[Cause]:
    """Yield a cause for each way in which the run found the quantized files to differ from the pin."""
    for problem in run.problems:
        if problem.code.startswith(UNFAITHFUL):
            code = problem.code.removeprefix(UNFAITHFUL)
            name = cast(CauseName, code) if code in get_args(CauseName) else "weights"
            yield Cause(name, problem.message, _UNFAITHFUL_FILES, run.target.quantized, "artifact")
