"""Where two mappings, or two lists of token IDs, differ."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest


def changed_keys(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """Those of `before` come first. A missing key counts as None."""
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def first_difference(one: Sequence[int], other: Sequence[int]) -> int:
    """Where one list ends and the other goes on counts too. For equal lists it is their length."""
    return next((at for at, (own, theirs) in enumerate(zip_longest(one, other)) if own != theirs), len(one))
