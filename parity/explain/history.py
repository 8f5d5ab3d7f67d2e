"""What differs from the last passing run, and whether the reference still gives the golden."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from parity.engines.follow import follow
from parity.explain.causes import Cause
from parity.explain.recorded_run import RecordedRun
from parity.judge.divergence import TIE
from parity.judge.verdict import judge
from parity.ledger.compare import Difference
from parity.reference.model import Reference
from parity.schema.golden import Expected

_SHOWN = 4
_PROMPTS, _TOKENS = 4, 600
_LIBRARIES = ("torch", "transformers")


def difference_text(difference: Difference) -> str:
    def short(value: object) -> str:
        text = "unset" if value is None else str(value)
        return text[:12] if len(text) in (40, 64) and text.isalnum() else text[:80]

    return f"{difference.section} {difference.name}: {short(difference.first)} -> {short(difference.second)}"


def listed(differences: list[Difference]) -> str:
    more = f"; and {len(differences) - _SHOWN} more" if len(differences) > _SHOWN else ""
    return "; ".join(map(difference_text, differences[:_SHOWN])) + more


def changed(differences: list[Difference]) -> Iterator[Cause]:
    """Yield the files and runtime that changed since the last pass. These rank below a fault that the output shows."""
    files = [each for each in differences if each.section == "artifacts" and each.name != "weights"]
    # A run that failed early has not yet shown its files or its runtime.
    if files := [each for each in files if each.second is not None]:
        summary = "the engine loaded other files than when it last passed"
        yield Cause("artifact", summary, listed(files), files[0].name, "artifact")
    machine = [each for each in differences if each.section in ("runtime", "device") and each.second is not None]
    if machine := machine + [each for each in differences if each.section == "environment"]:
        summary = "the runtime has changed since the last pass"
        yield Cause("runtime", summary, listed(machine), machine[0].name, "environment")


def rebuilt(differences: list[Difference]) -> Iterator[Cause]:
    """Yield a cause if the engine's executables changed since the last pass."""
    if programs := [each for each in differences if each.section == "executables" and each.name != "dump"]:
        yield Cause("runtime", "the engine has been rebuilt since the last pass", listed(programs), programs[0].name)


def contradictions(scene: RecordedRun, path: str) -> Iterator[Cause]:
    """Yield a cause if the oracle's own log-probabilities contradict the golden or the anchor."""
    oracle = scene.oracle
    for index, prompt in enumerate(oracle.golden.prompts if oracle.has_floats else ()):
        span = oracle.spans[index]
        best = oracle.top_logprobs[span] >= oracle.top_logprobs[span, :1] - TIE
        agrees = (best & (oracle.top_ids[span] == np.array(prompt.ids)[:, None])).any(axis=1)
        if not agrees.all():
            evidence = f"its ID at prompt {index}, position {agrees.argmin()} is not the best of its log-probabilities"
            yield Cause("artifact", "the oracle contradicts itself, as if edited", evidence, path, "anchor")
            return
    if scene.judgement.against == "anchor" and oracle.has_floats and not scene.breaches:
        for result in scene.judgement.prompts:
            if clear := next((each for each in result.divergences if scene.rounding_explains(each) is False), None):
                where = f"prompt {result.index}, position {clear.position}"
                evidence = f"the engine passes every check against the oracle, yet its token at {where} is no near-tie"
                yield Cause("artifact", "the anchor differs by more than rounding", evidence, where, "anchor")
                return


@dataclass(frozen=True, slots=True)
class Recheck:
    note: str
    cause: Cause | None = None


def recheck(scene: RecordedRun, reference: Reference, path: str) -> Recheck:
    """Tokenize every prompt again, and decode a few, beginning with those that failed."""
    golden = scene.oracle.golden
    for index, prompt in enumerate(golden.prompts):
        if not _tokenizes_alike(reference, prompt):
            evidence = f"the pinned tokenizer no longer makes the golden's IDs of prompt {index}"
            return Recheck("", Cause("prompt-tokens", "the golden's prompt is in doubt", evidence, path, "anchor"))
    asked = sorted(_few(scene))
    trace = follow(reference, golden.prompts, asked, "checking the reference")
    # On another machine the reference may choose the other side of a tie, and still be the same reference.
    problems = judge(
        scene.oracle, replace(reference.job.target, gate="calibrated" if scene.oracle.has_floats else None), trace
    ).problems
    names = f"prompt{'s' * (len(asked) > 1)} {', '.join(map(str, asked))}"
    if not problems:
        return Recheck(f"The reference at the active pin still gives the golden ({names} decoded again).")
    evidence = f"the reference itself no longer gives the golden on {names}: {problems[0].message}"
    now = reference.identity().runtime
    moved = [name for name in _LIBRARIES if golden.made_with.get(name, now[name]) != now[name]]
    if moved:
        versions = ", ".join(f"{name} {golden.made_with[name]} -> {now[name]}" for name in moved)
        summary = "the reference has moved with its libraries"
        return Recheck("", Cause("runtime", summary, f"{evidence} ({versions})", moved[0], "environment"))
    return Recheck("", Cause("artifact", "the golden is not what the pinned model gives", evidence, path, "anchor"))


def _tokenizes_alike(reference: Reference, prompt: Expected) -> bool:
    if not prompt.tokenized or reference.tokenizer is None:
        return True
    return bool(reference.tokenizer(prompt.text)["input_ids"] == prompt.prompt_ids)


def _few(scene: RecordedRun) -> list[int]:
    prompts = scene.oracle.golden.prompts
    failed = [problem.prompt for problem in scene.problems if problem.prompt is not None]
    chosen, tokens = list[int](), 0
    for index in sorted(set(failed)) or range(len(prompts)):
        tokens += len(prompts[index].prompt_ids)
        if chosen and (tokens > _TOKENS or len(chosen) == _PROMPTS):
            break
        chosen.append(index)
    return chosen
