"""A protected value: one that a verdict rests on, under a key and with a digest of its parsed form.

Receipts name them, staleness compares them, and the guard demands a revision when one changes.
"""

from dataclasses import dataclass
from typing import Any

from parity.store.records.changes import changed_keys
from parity.store.records.codec import digest, plain
from parity.store.records.keys import Key


@dataclass(frozen=True, slots=True)
class Item:
    path: str
    digest: str
    value: Any = None
    """What a reviewer is shown. Goldens and source files are too large to carry here."""


Items = dict[Key, Item]


def digest_at(items: Items, key: Key) -> str | None:
    """Return the digest of a value, or None if it does not exist."""
    return items[key].digest if key in items else None


def item(path: str, value: object) -> Item:
    return Item(path, digest(value), plain(value))


def without_prose(record: object) -> dict[str, Any]:
    """Return a record's fields without its description, which may change without review."""
    return {key: value for key, value in plain(record).items() if key != "description"}


def changed_kinds(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """Return the kinds of value, such as `pin`, in which two sets of inputs differ."""
    return sorted({Key(key).kind for key in changed_keys(before, after)})


def inputs_of(items: Items, row: str, target: str, platform: str) -> dict[str, str]:
    """Return the digests that one target's verdict rests on, on one platform."""
    return {
        str(key): found.digest for key, found in items.items() if key.bears_on(row, target) and key.applies_on(platform)
    }
