"""Checking that the reference still gives the golden."""

from dataclasses import dataclass

from msgspec.structs import replace

from parity.engines.follow import follow
from parity.explain.causes import Cause
from parity.explain.recorded_run import RecordedRun
from parity.judge.verdict import judge
from parity.reference.model import Reference
from parity.store.records.golden import Expected

_PROMPTS, _TOKENS = 4, 600
_LIBRARIES = ("torch", "transformers")


@dataclass(frozen=True, slots=True)
class RecheckResult:
    note: str
    cause: Cause | None = None


def recheck(run: RecordedRun, reference: Reference, path: str) -> RecheckResult:
    """Tokenize every prompt again, and decode a few, beginning with those that failed."""
    golden = run.oracle.golden
    for index, prompt in enumerate(golden.prompts):
        if not _tokenizes_alike(reference, prompt):
            evidence = f"the pinned tokenizer no longer makes the golden's IDs of prompt {index}"
            return RecheckResult(
                "", Cause("prompt-tokens", "the golden's prompt is in doubt", evidence, path, "anchor")
            )
    asked = sorted(_prompts_to_decode(run))
    trace = follow(reference, golden.prompts, asked, "checking the reference")
    # On another machine the reference may choose the other side of a tie, and still be the same reference.
    problems = judge(
        run.oracle, replace(reference.job.target, gate="calibrated" if run.oracle.has_floats else None), trace
    ).problems
    names = f"prompt{'s' * (len(asked) > 1)} {', '.join(map(str, asked))}"
    if not problems:
        return RecheckResult(f"The reference at the active pin still gives the golden ({names} decoded again).")
    evidence = f"the reference itself no longer gives the golden on {names}: {problems[0].message}"
    now = reference.identity().runtime
    moved = [name for name in _LIBRARIES if golden.made_with.get(name, now[name]) != now[name]]
    if moved:
        versions = ", ".join(f"{name} {golden.made_with[name]} -> {now[name]}" for name in moved)
        summary = "the reference has moved with its libraries"
        return RecheckResult("", Cause("runtime", summary, f"{evidence} ({versions})", moved[0], "environment"))
    return RecheckResult(
        "", Cause("artifact", "the golden is not what the pinned model gives", evidence, path, "anchor")
    )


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
