"""Drawing shapes that a contract does not list, so that no kernel passes by fitting those that it does."""

import math
import random
import secrets
from collections.abc import Callable
from functools import partial

from parity.store.records.kernel_contract import Contract, Parameters, Sizes, shape_name
from parity.store.records.row import Backend

_TRIES = 1000
_SMALLEST_TILE = 8
_GROWTH_ON_A_GPU = 16
"""How many times the work of the largest listed case a promised shape may be. Work is the product of the sizes."""


def new_seed() -> int:
    return secrets.randbelow(1 << 32)


def shapes_to_check(contract: Contract, cases: list[str], backend: Backend, seed: int) -> list[str]:
    """Return the names of the shapes that a run of these cases checks besides."""
    draws = ShapeDraws(contract, cases, backend, seed)
    # A kernel often takes its tuned path only while the other sizes are the usual ones.
    for key, allowed in draws.ranges.items():
        if isinstance(allowed, Sizes):
            draws.add(partial(draws.ragged_in, key, allowed))
    draws.add(draws.smallest)
    draws.add(draws.anywhere)
    if contract.shapes and backend != "cpu":
        draws.add(draws.anywhere)
        draws.add(draws.largest)
    if not contract.shapes:
        # These come last, since a reference that cannot take one may leave the device unusable.
        for key, allowed in draws.ranges.items():
            if isinstance(allowed, Sizes) and allowed.step >= _SMALLEST_TILE:
                draws.add(partial(draws.between_steps, key))
    return draws.names


def shapes_to_time(contract: Contract, backend: Backend, seed: int, count: int) -> list[str]:
    """Return the names of up to `count` shapes from all over the range that a contract promises."""
    draws = ShapeDraws(contract, list(contract.cases), backend, seed)
    for _ in range(count if contract.shapes else 0):
        draws.add(draws.worth_timing)
    return draws.names


def _ranges_of_listed_cases(contract: Contract) -> dict[str, Sizes]:
    """Return, for each size, the narrowest range that holds its value in every listed case."""
    cases, ranges = list(contract.listed.values()), {}
    for key in cases[0]:
        values = [case.get(key) for case in cases]
        sizes = [value for value in values if type(value) is int and value > 0]
        if len(sizes) == len(cases):
            ranges[key] = Sizes(min(sizes), max(sizes), math.gcd(*sizes))
    return ranges


class ShapeDraws:
    """Collects new shapes. Each starts as a listed case, which gives it the parameters that have no range."""

    def __init__(self, contract: Contract, cases: list[str], backend: Backend, seed: int) -> None:
        self.names: list[str] = []
        self.ranges = contract.shapes or _ranges_of_listed_cases(contract)
        self._random = random.Random(seed)
        self._taken = list(contract.listed.values())
        self._cases = [self._within_range(contract.parameters(case)) for case in cases]
        self._is_interpreted = backend == "cpu"
        growth = 2 if self._is_interpreted else _GROWTH_ON_A_GPU if contract.shapes else 1
        self._most_work = growth * max(map(self._work, self._cases))

    def add(self, change: Callable[[Parameters], Parameters | None]) -> None:
        """Add a shape that `change` makes of a listed case, unless it makes none that is new and affordable."""
        for _ in range(_TRIES):
            [case] = self._random.choices(self._cases, [self._evenness(case) for case in self._cases])
            shape = change(case)
            if shape and shape not in self._taken and self._is_affordable(shape):
                self._taken.append(shape)
                self.names.append(shape_name(shape))
                return

    def ragged_in(self, key: str, allowed: Sizes, case: Parameters) -> Parameters | None:
        """Move one size to a new and odd number of steps, at which the most tiles overhang."""
        steps = int(case[key]) // allowed.step
        size = (self._random.randint(steps // 2, steps * 2) | 1) * allowed.step
        is_new = all(size != shape.get(key) for shape in self._taken)
        return case | {key: size} if is_new and size in allowed else None

    def between_steps(self, key: str, case: Parameters) -> Parameters:
        return case | {key: int(case[key]) - self._random.randrange(1, _SMALLEST_TILE)}

    def smallest(self, case: Parameters) -> Parameters:
        return case | {key: each.min if isinstance(each, Sizes) else each[0] for key, each in self.ranges.items()}

    def largest(self, case: Parameters) -> Parameters:
        """Raise as many sizes to their maximum as can be afforded, in a random order."""
        shape = case
        for key in self._random.sample(list(self.ranges), len(self.ranges)):
            allowed = self.ranges[key]
            grown = shape | {key: allowed.max if isinstance(allowed, Sizes) else allowed[-1]}
            shape = grown if self._is_affordable(grown) else shape
        return shape

    def anywhere(self, case: Parameters) -> Parameters:
        """Draw each size evenly over its orders of magnitude."""
        shape = dict(case)
        for key, allowed in self.ranges.items():
            if isinstance(allowed, Sizes):
                most = max(allowed.min, min(allowed.max, self._longest(key)))
                shape[key] = round(allowed.min * (most / allowed.min) ** self._random.random())
            else:
                shape[key] = self._random.choice(allowed)
        return self._within_range(shape)

    def worth_timing(self, case: Parameters) -> Parameters | None:
        """Leave out shapes far smaller than any listed case, where only the launch would be timed."""
        shape = self.anywhere(case)
        return shape if 4 * self._work(shape) >= min(map(self._work, self._cases)) else None

    def _within_range(self, shape: Parameters) -> Parameters:
        """Move each parameter that is outside its range to one inside."""
        moved = dict(shape)
        for key, allowed in self.ranges.items():
            if isinstance(allowed, Sizes):
                size = int(shape.get(key, allowed.min)) // allowed.step * allowed.step
                moved[key] = max(allowed.min, min(allowed.max, size))
            elif shape.get(key) not in allowed:
                moved[key] = self._random.choice(allowed)
        return moved

    def _is_affordable(self, shape: Parameters) -> bool:
        sizes = self._sizes(shape)
        return self._work(shape) <= self._most_work and all(sizes[key] <= self._longest(key) for key in sizes)

    def _longest(self, key: str) -> float:
        """The interpreter's time grows with the number of tiles, however thin they are."""
        return 2 * max(self._sizes(case).get(key, 1) for case in self._cases) if self._is_interpreted else math.inf

    def _evenness(self, shape: Parameters) -> int:
        """A case whose sizes fill their tiles is the likeliest to have a path of its own."""
        return math.prod(math.gcd(size, 32) for size in self._sizes(shape).values())

    def _work(self, shape: Parameters) -> int:
        return math.prod(self._sizes(shape).values())

    def _sizes(self, shape: Parameters) -> dict[str, int]:
        return {key: value for key, value in shape.items() if key in self.ranges and type(value) is int and value > 0}
