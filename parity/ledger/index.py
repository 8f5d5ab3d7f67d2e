"""The SQLite index of receipts. It follows the receipts folder, so it can be deleted at any time."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

import msgspec

from parity.errors import BadInput
from parity.host.console import note, progress
from parity.ledger import receipts
from parity.schema.judgement import Verdict
from parity.schema.receipt import Identity, Receipt
from parity.workspace.root import Workspace

_VERSION = 2
_RECEIPTS = {
    **dict.fromkeys(("id", "row", "target", "created", "verdict", "platform", "revision", "labels", "inputs"), str),
    **dict.fromkeys(("engine", "backend", "dtype", "gate", "against", "problem", "tree", "identity"), str),
    **dict.fromkeys(("dirty", "partial", "counts"), int),
    **dict.fromkeys(("time", "seconds", "drift"), float),
}
_DIVERGENCES = {"receipt": str, "case": str, "margin": float} | dict.fromkeys(
    ("prompt", "position", "expected", "actual"), int
)


@dataclass(frozen=True, slots=True)
class ReceiptSummary:
    """A receipt in brief."""

    id: str
    row: str
    target: str
    created: str
    verdict: Verdict
    platform: str
    revision: str | None
    dirty: bool
    partial: bool
    drift: float | None
    problem: str | None
    labels: list[str]
    inputs: dict[str, str]
    tree: str | None
    """The digest of the sources that it tested."""
    identity: Identity

    @classmethod
    def of(cls, name: str, receipt: Receipt) -> "ReceiptSummary":
        source, judgement = receipt.source, receipt.judgement
        return cls(
            name,
            receipt.row,
            receipt.target,
            receipt.created,
            receipt.verdict,
            receipt.identity.platform,
            revision=source.revision if source else None,
            dirty=bool(source and source.dirty),
            partial=receipt.partial,
            drift=next((check.value for check in judgement.checks if check.name == "drift"), None),
            problem=judgement.problems[0].code if judgement.problems else None,
            labels=receipt.labels,
            inputs=receipt.inputs,
            tree=source.tree if source else None,
            identity=receipt.identity,
        )


_ENTRY = [each.name for each in fields(ReceiptSummary)]


class Ledger:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._path = workspace.state / "ledger.db"
        self._in_memory: sqlite3.Connection | None = None

    def latest(self) -> dict[tuple[str, str], ReceiptSummary]:
        """Return each target's last run that speaks for the whole target, which a pass of some cases does not.

        A run without a verdict takes the place of a pass, and never that of a failure.
        """
        latest = self._newest("counts")
        if undecided := [key for key, entry in latest.items() if entry.verdict == "not-run"]:
            decided = self._newest("counts AND verdict != 'not-run'")
            latest |= {key: decided[key] for key in undecided if key in decided and decided[key].verdict == "fail"}
        return latest

    def _newest(self, condition: str) -> dict[tuple[str, str], ReceiptSummary]:
        newest = f'SELECT rowid FROM (SELECT rowid, max(time) FROM receipts WHERE {condition} GROUP BY "row", target)'
        return {(entry.row, entry.target): entry for entry in self._entries(f"rowid IN ({newest})")}

    def history(self, row: str, target: str | None = None) -> list[ReceiptSummary]:
        """Oldest first."""
        return self._entries('"row" = ? AND target = coalesce(?, target) ORDER BY time', row, target)

    def first_divergences(self, row: str) -> dict[str, dict[int, int]]:
        """By receipt, the position at which each diverging prompt first differs."""
        found: dict[str, dict[int, int]] = {}
        sql = 'SELECT id, prompt, position FROM receipts JOIN divergences ON receipt = id WHERE "row" = ?'
        for receipt, prompt, position in self._query(sql, row):
            found.setdefault(receipt, {})[prompt] = position
        return found

    def _entries(self, condition: str, *values: object) -> list[ReceiptSummary]:
        columns = ", ".join(f'"{name}"' for name in _ENTRY)
        entries = []
        for row in self._query(f"SELECT {columns} FROM receipts WHERE {condition}", *values):
            stored = dict(zip(_ENTRY, row, strict=True))
            stored |= {name: json.loads(stored[name]) for name in ("labels", "inputs")}
            stored |= {name: bool(stored[name]) for name in ("dirty", "partial")}
            stored["identity"] = msgspec.json.decode(stored["identity"], type=Identity)
            entries.append(ReceiptSummary(**stored))
        return entries

    def _query(self, sql: str, *values: object) -> list[Any]:
        with suppress(OSError, sqlite3.OperationalError):
            try:
                return self._fresh(sql, values)
            except sqlite3.DatabaseError:
                with self._workspace.locked():
                    self._path.unlink(missing_ok=True)
            return self._fresh(sql, values)
        # The index cannot be written, as in a read-only clone or on a full disk. The receipts give the same answer.
        self._in_memory = self._in_memory or sqlite3.connect(":memory:")
        self._update(self._in_memory)
        return self._in_memory.execute(sql, values).fetchall()

    def _fresh(self, sql: str, values: tuple[object, ...]) -> list[Any]:
        with closing(sqlite3.connect(self._path, timeout=60)) as database:
            if any(self._differences(database)) or _version(database) != _VERSION:
                with self._workspace.locked():
                    self._update(database)
            return database.execute(sql, values).fetchall()

    def _differences(self, database: sqlite3.Connection) -> tuple[set[str], set[str]]:
        """The receipts that are new, and those that are gone."""
        indexed = set()
        if _version(database) == _VERSION:
            indexed = {name for (name,) in database.execute("SELECT id FROM receipts")}
        names: list[str] = []
        with suppress(FileNotFoundError, NotADirectoryError):
            names = os.listdir(receipts.folder(self._workspace))  # noqa: PTH208 (a Path each is too slow for 100,000)
        present = {name[:-5] for name in names if len(name) == 69 and name.endswith(".json")}
        return present - indexed, indexed - present

    def _update(self, connection: sqlite3.Connection) -> None:
        if _version(connection) != _VERSION:
            _create(connection)
        new, gone = self._differences(connection)
        with connection:
            connection.executemany("DELETE FROM divergences WHERE receipt = ?", zip(gone, strict=True))
            connection.executemany("DELETE FROM receipts WHERE id = ?", zip(gone, strict=True))
            for name in progress(sorted(new), "indexing receipts"):
                path = receipts.folder(self._workspace) / f"{name}.json"
                try:
                    receipt = receipts.read(path).receipt
                except BadInput as error:
                    note(f"skipped: {error}")
                    continue
                for table, record in _records(name, receipt, path.stat().st_mtime):
                    columns, marks = ", ".join(f'"{column}"' for column in record), ", ".join("?" * len(record))
                    connection.execute(f"INSERT INTO {table} ({columns}) VALUES ({marks})", [*record.values()])


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _create(connection: sqlite3.Connection) -> None:
    from sqlite_utils import Database

    database = Database(connection, execute_plugins=False)
    table = database.create_table("receipts", _RECEIPTS, pk="id", replace=True)
    table.create_index(["counts", "row", "target", "time"])
    table.create_index(["row", "time"])
    table = database.create_table(
        "divergences", _DIVERGENCES, foreign_keys=[("receipt", "receipts", "id")], replace=True
    )
    table.create_index(["receipt"])
    connection.execute(f"PRAGMA user_version = {_VERSION}")
    connection.commit()


def _records(name: str, receipt: Receipt, arrived: float) -> Iterator[tuple[str, dict[str, object]]]:
    judgement = receipt.judgement
    entry = ReceiptSummary.of(name, receipt)
    yield (
        "receipts",
        {column: getattr(entry, column) for column in _ENTRY}
        | {column: msgspec.json.encode(getattr(entry, column)).decode() for column in ("labels", "inputs", "identity")}
        | {column: getattr(receipt, column) for column in ("engine", "backend", "dtype", "seconds")}
        | {
            # Another machine's clock may run ahead, which must not let its receipt outrank every later run.
            "time": min(datetime.fromisoformat(receipt.created).timestamp(), arrived + 1),
            "counts": receipt.verdict == "fail" or not receipt.partial,
            "gate": judgement.gate,
            "against": judgement.against,
        },
    )
    for result in judgement.prompts:
        if first := result.first:
            place = {"receipt": name, "case": result.case, "prompt": result.index, "position": first.position}
            yield "divergences", {**place, "expected": first.expected, "actual": first.actual, "margin": first.margin}
