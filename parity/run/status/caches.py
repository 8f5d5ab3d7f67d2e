"""What `status` keeps of rows and findings until a file that it came from changes.

Parsing and hashing a row's prompts and goldens takes milliseconds, which a thousand rows turn into seconds.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from parity.review.log.event_log import Finding
from parity.review.log.events import receipt_path
from parity.review.log.working_log import WorkingEventLog
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.codec import convert, parse_toml
from parity.store.records.keys import Key
from parity.store.records.receipt import Receipt
from parity.store.records.row import Row, Target
from parity.store.workspace.cache import MIN_AGE_NS, Stamp, read_cache, stamp_of, write_cache
from parity.store.workspace.items import Item, Items
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import RowKind, kind_of
from parity.store.workspace.rows import parse_row, read_row, row_path, target_parser
from parity.store.workspace.tree import DiskTree

Digests = list[tuple[str, str, str]]
"""The key, path and digest of each protected value."""


class _Entry(msgspec.Struct, array_like=True):
    stamps: dict[str, Stamp | None]
    """Every file and folder that was looked at, with None for one that did not exist."""
    table: dict[str, Any]
    """The row's file, parsed, without its targets."""
    targets: dict[str, bytes]
    """Each target's table as MessagePack. Many rows have the same tables, which are then converted only once."""
    digests: Digests | None
    """None if they were not asked for."""


@dataclass(frozen=True, slots=True)
class CachedRow:
    row: Row
    items: Items
    """The protected values, without the text that a reviewer is shown. It is empty unless they were asked for."""


class RowCache:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._entries = read_cache(workspace, "rows", dict[str, msgspec.Raw]) or {}
        self._decode = msgspec.msgpack.Decoder(_Entry).decode
        self._target = cache(_parse_target)
        self._has_changed = False

    def read(self, name: str, *, with_items: bool) -> CachedRow:
        entry = self._decode(self._entries[name]) if name in self._entries else None
        if entry is None or (with_items and entry.digests is None) or not self._is_current(entry):
            return self._read_files(name, with_items)
        items = {Key(key): Item(path, digest) for key, path, digest in entry.digests or ()}
        row = parse_row(entry.table, row_path(name))
        kind = kind_of(row)
        targets = {target: self._target(table, kind) for target, table in entry.targets.items()}
        return CachedRow(replace(row, targets=targets), items)

    def save(self, names: set[str]) -> None:
        """Write what was learnt, and drop the rows that are not among `names`."""
        if self._has_changed:
            write_cache(
                self._workspace, "rows", {name: entry for name, entry in self._entries.items() if name in names}
            )

    def _is_current(self, entry: _Entry) -> bool:
        root = str(self._workspace.root)
        return all(stamp_of(f"{root}/{path}") == stamp for path, stamp in entry.stamps.items())

    def _read_files(self, name: str, with_items: bool) -> CachedRow:
        settled, tree = time.time_ns() - MIN_AGE_NS, _StampedTree(self._workspace.root)
        row = read_row(tree, name)
        items = row_items(tree, name, row) if with_items else {}
        if all(stamp is None or stamp[-1] < settled for stamp in tree.stamps.values()):
            digests = [(str(key), item.path, item.digest) for key, item in items.items()] if with_items else None
            self._keep(name, tree.stamps, parse_toml(tree.read(row_path(name)), row_path(name)), digests)
        return CachedRow(row, items)

    def _keep(self, name: str, stamps: dict[str, Stamp | None], table: dict[str, Any], digests: Digests | None) -> None:
        """Keep an entry unless MessagePack would change it, as it does a date, a huge number or an undecodable name."""
        encode = msgspec.msgpack.encode
        with suppress(OverflowError, UnicodeError):
            if msgspec.msgpack.decode(encode(table)) == table:
                targets = {target: encode(keys) for target, keys in table.pop("targets", {}).items()}
                self._entries[name] = msgspec.Raw(encode(_Entry(stamps, table, targets, digests)))
                self._has_changed = True


def _parse_target(table: bytes, kind: RowKind) -> Target:
    return target_parser(kind)(msgspec.msgpack.decode(table), "a cached target")


class _StampedTree(DiskTree):
    """Stamps each path before it is first looked at, so that a change during the reading shows next time."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.stamps: dict[str, Stamp | None] = {}

    def _note(self, path: str) -> None:
        if path not in self.stamps:
            self.stamps[path] = stamp_of(f"{self.root}/{path}")

    def has(self, path: str) -> bool:
        self._note(path)  # `read` always asks this first
        return super().has(path)

    def list(self, folder: str) -> list[str]:
        self._note(folder)  # a folder's times change when a name in it does
        return super().list(folder)


def preload_receipts(log: WorkingEventLog, findings: Iterable[Finding]) -> None:
    """Give the log each finding's opening receipt, from the cache unless its file has changed."""
    settled, root = time.time_ns() - MIN_AGE_NS, log.workspace.root
    cached, kept = read_cache(log.workspace, "findings", dict[str, tuple[Stamp, Any]]) or {}, {}
    has_changed = False
    for finding in findings:
        name = finding.first.receipt
        path = receipt_path(finding.id, name)
        stamp = stamp_of(f"{root}/{path}")
        if path in cached and cached[path][0] == stamp:
            _, content = kept[path] = cached[path]
            log.add_receipt(finding.id, StoredReceipt(name, convert(content, Receipt, path), content))
        elif stamp and stamp[-1] < settled and (stored := log.receipt(finding.id, name)) and stored.id == name:
            kept[path], has_changed = (stamp, stored.content), True
    if has_changed:
        with suppress(OverflowError, UnicodeError):  # an engine may report a value that MessagePack cannot hold
            write_cache(log.workspace, "findings", kept)
