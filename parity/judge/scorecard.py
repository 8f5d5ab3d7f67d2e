"""The record of one run's checks, and the groups of positions that they are made on."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from parity.judge.drift import Errors, Mask
from parity.schema.judgement import Check, Problem
from parity.schema.oracle import Ints, Oracle


class Place(NamedTuple):
    case: str
    prompt: int | None = None
    position: int | None = None

    def __str__(self) -> str:
        if self.prompt is None:
            return f"case {self.case}"
        return f"prompt {self.prompt}" + ("" if self.position is None else f", position {self.position}")


@dataclass(slots=True)
class Scorecard:
    """Every breach of a limit, and for each limit the value that came closest to it."""

    oracle: Oracle
    checks: dict[str, Check] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def check(self, name: str, value: float | None, limit: float, place: Place, message: str = "drift is {}") -> None:
        """Record a value against its limit, and add a problem if it is over. `message` has a slot for the value."""
        if value is None or limit == float("inf"):
            return
        check = Check(name, float(value), float(limit), str(place))
        if name not in self.checks or check.used > self.checks[name].used:
            self.checks[name] = check
        if value > limit:
            text = f"{message.format(f'{value:.3g}')}, over the limit of {limit:.3g}"
            self.problems.append(Problem(name, text, *place))

    def place(self, prompt: int, position: int | None = None) -> Place:
        return Place(self.oracle.golden.prompts[prompt].case, prompt, position)


def by_case(oracle: Oracle, errors: Errors) -> dict[str, Mask]:
    """Return each case's positions. No check spans cases, so a case has the same verdict alone as with others."""
    cases = np.array([prompt.case for prompt in oracle.golden.prompts])[errors.prompts]
    return {case: cases == case for case in dict.fromkeys(cases.tolist())}


def lengths_of(oracle: Oracle, errors: Errors) -> Ints:
    """Return how many tokens the engine attended to at each judged position."""
    prompts = np.array([len(prompt.prompt_ids) for prompt in oracle.golden.prompts])
    return np.asarray(prompts[errors.prompts] + errors.positions)
