"""Finding a golden or an anchor that is itself wrong: by its own log-probabilities, or by running the reference."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from parity.engines.follow import follow
from parity.explain.causes import prompt_list
from parity.explain.recorded_run import RecordedRun
from parity.judge.divergence import TIE
from parity.judge.verdict import judge
from parity.reference.model import Reference
from parity.store.records.golden import Expected
from parity.store.records.judgement import Cause

_PROMPTS, _TOKENS = 4, 600
_LIBRARIES = ("torch", "transformers")


def contradictions(run: RecordedRun, path: str) -> Iterator[Cause]:
    """Yield a cause if the oracle's own log-probabilities contradict the golden or the anchor."""
    oracle = run.oracle
    for index, prompt in enumerate(oracle.golden.prompts if oracle.has_floats else ()):
        span = oracle.spans[index]
        best = oracle.top_logprobs[span] >= oracle.top_logprobs[span, :1] - TIE
        agrees = (best & (oracle.top_ids[span] == np.array(prompt.ids)[:, None])).any(axis=1)
        if not agrees.all():
            evidence = f"its ID at prompt {index}, position {agrees.argmin()} is not the best of its log-probabilities"
            yield Cause("artifact", "the oracle contradicts itself, as if edited", evidence, path, "anchor")
            return
    if run.judgement.against == "anchor" and oracle.has_floats and not run.beyond_rounding:
        for result in run.judgement.prompts:
            if clear := next((each for each in result.divergences if run.rounding_explains(each) is False), None):
                where = f"prompt {result.index}, position {clear.position}"
                evidence = f"the engine passes every check against the oracle, yet its token at {where} is no near-tie"
                yield Cause("artifact", "the anchor differs by more than rounding", evidence, where, "anchor")
                return


def recheck(run: RecordedRun, reference: Reference, path: str, notes: list[str]) -> list[Cause]:
    """Tokenize every prompt again, and decode a few, beginning with those that failed. If all is well, note that."""
    golden = run.oracle.golden
    for index, prompt in enumerate(golden.prompts):
        if not _tokenizes_alike(reference, prompt):
            evidence = f"the pinned tokenizer no longer makes the golden's IDs of prompt {index}"
            return [Cause("prompt-tokens", "the golden's prompt is in doubt", evidence, path, "anchor")]
    asked = sorted(_prompts_to_decode(run))
    trace = follow(reference, golden.prompts, asked, "checking the reference")
    # On another machine the reference may choose the other side of a tie, and still be the same reference.
    target = replace(reference.job.target, gate="calibrated" if run.oracle.has_floats else None)
    problems = judge(run.oracle, target, trace).problems
    if not problems:
        notes.append(f"The reference at the active pin still gives the golden ({prompt_list(asked)} decoded again).")
        return []
    evidence = f"the reference itself no longer gives the golden on {prompt_list(asked)}: {problems[0].message}"
    now = reference.identity().runtime
    if moved := [name for name in _LIBRARIES if golden.made_with.get(name, now[name]) != now[name]]:
        versions = ", ".join(f"{name} {golden.made_with[name]} -> {now[name]}" for name in moved)
        summary = "the reference has moved with its libraries"
        return [Cause("runtime", summary, f"{evidence} ({versions})", moved[0], "environment")]
    return [Cause("artifact", "the golden is not what the pinned model gives", evidence, path, "anchor")]


def _tokenizes_alike(reference: Reference, prompt: Expected) -> bool:
    if not prompt.tokenized or reference.tokenizer is None:
        return True
    return bool(reference.tokenizer(prompt.text)["input_ids"] == prompt.prompt_ids)


def _prompts_to_decode(run: RecordedRun) -> list[int]:
    prompts = run.oracle.golden.prompts
    failed = [problem.prompt for problem in run.problems if problem.prompt is not None]
    chosen, tokens = list[int](), 0
    for index in sorted(set(failed)) or range(len(prompts)):
        tokens += len(prompts[index].prompt_ids)
        if chosen and (tokens > _TOKENS or len(chosen) == _PROMPTS):
            break
        chosen.append(index)
    return chosen
