"""The record of one run's checks, and the share of the false-alarm budget that each of them gets."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from parity.judge.constants import FALSE_ALARMS
from parity.judge.drift import Errors, Mask
from parity.store.records.judgement import Check, Problem
from parity.store.records.oracle import Ints, Oracle


class Place(NamedTuple):
    case: str
    prompt: int | None = None
    position: int | None = None

    def __str__(self) -> str:
        if self.prompt is None:
            return f"case {self.case}"
        return f"prompt {self.prompt}" + ("" if self.position is None else f", position {self.position}")


@dataclass
class Scorecard:
    """Every breach of a limit, and for each check the value that came closest to its limit."""

    oracle: Oracle
    checks: dict[str, Check] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    spent: float = 0
    """How much of the false-alarm budget the checks so far have taken."""

    @cached_property
    def budgets(self) -> dict[str, float]:
        """Each case's part, by its positions in the golden, so that it is the same if the case runs alone."""
        positions = Counter[str]()
        for prompt in self.oracle.golden.prompts:
            positions[prompt.case] += len(prompt.output)
        return {case: FALSE_ALARMS * count / positions.total() for case, count in positions.items()}

    def spend(self, case: str, share: float) -> float:
        """Take a share of a case's budget, and return the chance with which that lets a correct engine fail."""
        self.spent += share * self.budgets[case]
        return share * self.budgets[case]

    def weigh(self, name: str, evidence: float, chance: float, place: Place, words: Callable[[], str]) -> None:
        """Record evidence, as the logarithm of N where a correct engine gives it once in N runs, against a `chance`."""
        check = Check(name, max(float(evidence), 0) / math.log(10), -math.log10(chance), str(place))
        if self._is_breach(check):
            rarity = f"{10 ** int(check.value):,}" if check.value < 10 else "a billion"
            message = f"{words()}. A correct engine does that less than once in {rarity} runs"
            self.problems.append(Problem(name, message, *place))

    def measure(self, name: str, value: float | None, limit: float | None, place: Place, message: str) -> None:
        """Record a value against a limit in nats, if there is one. `message` has a slot for the value."""
        if value is not None and limit and self._is_breach(Check(name, float(value), float(limit), str(place))):
            text = f"{message.format(f'{value:.3g}')}, over the limit of {limit:.3g}"
            self.problems.append(Problem(name, text, *place))

    def _is_breach(self, check: Check) -> bool:
        if check.name not in self.checks or check.used > self.checks[check.name].used:
            self.checks[check.name] = check
        return check.value > check.limit

    def place(self, prompt: int, position: int | None = None) -> Place:
        return Place(self.oracle.golden.prompts[prompt].case, prompt, position)


def by_case(oracle: Oracle, errors: Errors) -> dict[str, Mask]:
    """Return each case's positions. No check spans cases, so a case has the same verdict alone as with others."""
    cases = np.array([prompt.case for prompt in oracle.golden.prompts])[errors.prompts]
    return {case: cases == case for case in dict.fromkeys(cases.tolist())}


def first_copies(oracle: Oracle, errors: Errors) -> Mask:
    """Return the positions of prompts that are no repeat within their case. A repeat rounds alike."""
    first: dict[tuple[object, ...], int] = {}
    for index in errors.spans:
        prompt = oracle.golden.prompts[index]
        first.setdefault((prompt.case, *prompt.prompt_ids), index)
    return np.isin(errors.prompts, list(first.values()))


def lengths_of(oracle: Oracle, errors: Errors) -> Ints:
    """Return how many tokens the engine attended to at each judged position."""
    prompts = np.array([len(prompt.prompt_ids) for prompt in oracle.golden.prompts])
    return np.asarray(prompts[errors.prompts] + errors.positions)
