"""The checks that hold an engine to the oracle's log-probabilities rather than to its IDs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from parity.judge.divergence import TIE, candidates
from parity.judge.drift import Errors
from parity.judge.limits import Bounds
from parity.schema.oracle import Oracle
from parity.schema.receipt import Check, Problem
from parity.schema.trace import Output


@dataclass(slots=True)
class Scorecard:
    """Every breach of a limit, and for each limit the value that came closest to it."""

    oracle: Oracle
    checks: dict[str, Check] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def hold(
        self,
        name: str,
        what: str,
        value: float | None,
        limit: float,
        *,
        case: str | None = None,
        prompt: int | None = None,
        position: int | None = None,
    ) -> None:
        if value is None:
            return
        if prompt is not None:
            case = self.oracle.golden.prompts[prompt].case
        places = (("case", case if prompt is None else None), ("prompt", prompt), ("position", position))
        check = Check(name, value, limit, ", ".join(f"{kind} {at}" for kind, at in places if at is not None))
        if name not in self.checks or check.used > self.checks[name].used:
            self.checks[name] = check
        if value > limit:
            self.problems.append(Problem(name, f"{what} is {value:.3g}, over the limit of {limit:.3g}", case, prompt, position))


def hold_drift(card: Scorecard, errors: Errors, bounds: Bounds) -> None:
    """Case by case, so that a case has the same verdict alone as among the others."""
    cases = np.array([prompt.case for prompt in card.oracle.golden.prompts])[errors.prompts]
    for case in dict.fromkeys(cases.tolist()):
        card.hold("drift", "drift", errors.drift(cases == case), bounds.drift, case=case)
    for prompt, span in errors.spans.items():
        card.hold("prompt-drift", "drift", errors.drift(span), bounds.prompt_drift, prompt=prompt)


def hold_choices(card: Scorecard, errors: Errors, outputs: dict[int, Output], bounds: Bounds) -> None:
    """A token may differ from the oracle's only where rounding can explain it."""
    for prompt, span in errors.spans.items():
        gaps = errors.gaps[span]
        position = int((gaps > bounds.gap).argmax() if gaps.max() > bounds.gap else gaps.argmax())
        what = "the chosen token's distance below the oracle's best"
        card.hold("gap", what, float(gaps[position]), bounds.gap, prompt=prompt, position=position)
        for position in not_argmax(outputs[prompt]):
            message = "the chosen token is not the best of the engine's own log-probabilities"
            card.problems.append(Problem("not-argmax", message, card.oracle.golden.prompts[prompt].case, prompt, position))
            break


def not_argmax(output: Output) -> Iterator[int]:
    if output.top_ids.size:
        for position in np.flatnonzero(output.top_ids[:, 0] != output.ids).tolist():
            own = candidates(output.top_ids[position], output.top_logprobs[position])
            if own and max(own.values()) - own.get(output.ids[position], min(own.values())) > TIE:
                yield position
