"""Where two mappings, or two lists of token IDs, differ."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest


def changed_keys(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """Return the keys whose values differ, those of `before` first. A missing key counts as None."""
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    """Return the first index at which two lists differ or one ends. For equal lists, that is their length."""
    return next((at for at, (own, theirs) in enumerate(zip_longest(one, other)) if own != theirs), len(one))
