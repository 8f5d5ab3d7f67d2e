"""A protected value: one that a verdict rests on, under a key and with a digest of its parsed form.

Receipts name them, staleness compares them, and the guard demands a revision when one changes.
"""

from dataclasses import dataclass
from typing import Any

from parity.schema.changes import changed_keys
from parity.schema.codec import digest, plain

GOLDEN_KINDS = ("oracle", "anchor")


@dataclass(frozen=True, slots=True)
class Item:
    path: str
    digest: str
    value: Any = None
    """What a reviewer is shown. Goldens and source files are too large to carry here."""


Items = dict[str, Item]
"""By key: `kind:row`, `target:row/target`, `anchor:row/target/platform`, or a kind alone."""


def split_key(key: str) -> tuple[str, str, str]:
    """A key's kind, row and target. The last two may be empty."""
    kind, _, rest = key.partition(":")
    row, target, *_ = [*rest.split("/"), ""]
    return kind, row, target if kind in ("target", "anchor") else ""


def bears_on(key: str, row: str, target: str) -> bool:
    kind, key_row, key_target = split_key(key)
    return kind != "row" and key_row == row and key_target in ("", target)


def item(path: str, value: object) -> Item:
    return Item(path, digest(value), plain(value))


def without_prose(record: object) -> dict[str, Any]:
    return {key: value for key, value in plain(record).items() if key != "description"}


def changed_kinds(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """The kinds of value, such as `pin`, in which two sets of inputs differ."""
    return sorted({split_key(key)[0] for key in changed_keys(before, after)})


def inputs_of(items: Items, row: str, target: str, platform: str) -> dict[str, str]:
    """The digests that one target's verdict rests on, on one platform."""
    return {
        str(key): found.digest
        for key, found in items.items()
        if bears_on(key, row, target) and (not key.startswith("anchor:") or key.endswith(f"/{platform}"))
    }
