"""The SQLite index of receipts. It follows the receipts folder, so it can be deleted at any time."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, fields
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any

import msgspec

from parity.errors import BadInput
from parity.store.host.console import note, progress
from parity.store.host.files import sha256
from parity.store.ledger import receipts
from parity.store.records.judgement import Verdict
from parity.store.records.receipt import Identity, Receipt
from parity.store.workspace.cache import MIN_AGE_NS, Stamp, read_cache, stamp_of, write_cache
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import lacks_shapes

if TYPE_CHECKING:
    from sqlite_utils import Database

_VERSION = 4
_BATCH = 1000
_JSON_COLUMNS = ("labels", "inputs", "identity", "would_catch")
_RECEIPTS = {
    **dict.fromkeys(("id", "row", "target", "created", "verdict", "platform", "revision", "labels", "inputs"), str),
    **dict.fromkeys(("engine", "backend", "dtype", "gate", "against", "problem", "tree", "identity"), str),
    **dict.fromkeys(("inconclusive", "would_catch"), str),
    **dict.fromkeys(("dirty", "partial", "counts", "lacks_shapes"), int),
    **dict.fromkeys(("time", "seconds", "drift"), float),
}
_DIVERGENCES = {"receipt": str, "case": str, "margin": float} | dict.fromkeys(
    ("prompt", "position", "expected", "actual"), int
)


@dataclass(frozen=True, slots=True)
class ReceiptSummary:
    """The parts of a receipt that the index keeps, so that `status` and `history` need not read its file."""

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
    seconds: float
    inconclusive: str | None
    would_catch: list[str]
    """The planted faults that the run's gate caught, in words."""
    lacks_shapes: bool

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
            drift=next((check.value for check in judgement.checks if check.name == "drift"), judgement.drift),
            problem=judgement.problems[0].code if judgement.problems else None,
            labels=receipt.labels,
            inputs=receipt.inputs,
            tree=source.tree if source else None,
            identity=receipt.identity,
            seconds=receipt.seconds,
            inconclusive=judgement.inconclusive,
            would_catch=[fault.text for fault in judgement.would_catch],
            lacks_shapes=lacks_shapes(receipt),
        )


class _LatestRuns(msgspec.Struct):
    """The answer of `Ledger.latest`, which spares `status` the database and the NumPy that sqlite-utils imports."""

    version: str
    runs: list[ReceiptSummary]


class Ledger:
    """The recorded runs. An instance looks for new receipts once, however many targets it is asked about."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._path = workspace.state / "ledger.db"
        self._in_memory: Database | None = None
        self._is_checked = False
        self._has_skipped = False

    def latest(self) -> dict[tuple[str, str], ReceiptSummary]:
        """Return each target's last run that speaks for the whole target, which a pass of some cases does not.

        A run without a verdict takes the place of a pass, and never that of a failure.
        """
        listing, cached = self._listing_digest(), read_cache(self._workspace, "latest", _LatestRuns)
        if cached and cached.version == self._cache_version(listing):
            return {(run.row, run.target): run for run in cached.runs}
        self._is_checked = False
        latest = self._newest("counts")
        if undecided := [key for key, summary in latest.items() if summary.verdict == "not-run"]:
            decided = self._newest("counts AND verdict != 'not-run'")
            latest |= {key: decided[key] for key in undecided if key in decided and decided[key].verdict == "fail"}
        if latest and not (self._has_skipped or self._in_memory) and self._listing_digest() == listing:
            # An engine may report a value that MessagePack cannot hold.
            with suppress(OverflowError, UnicodeError):
                write_cache(self._workspace, "latest", _LatestRuns(self._cache_version(listing), [*latest.values()]))
        return latest

    def history(self, row: str, target: str | None = None) -> list[ReceiptSummary]:
        """Return the runs of a row, or of one of its targets, oldest first."""
        return self._summaries('"row" = ? AND target = coalesce(?, target)', [row, target])

    def last_runs(self, row: str, target: str, count: int) -> list[ReceiptSummary]:
        """Return a target's last few runs, oldest first."""
        newest = f'SELECT rowid FROM receipts WHERE "row" = ? AND target = ? ORDER BY time DESC LIMIT {count}'
        return self._summaries(f"rowid IN ({newest})", [row, target])

    def verdicts(self) -> dict[tuple[str, str], list[Verdict]]:
        """Return every target's verdicts, oldest first. A pass that does not count for its target is `not-run`."""
        columns = """"row", target, CASE WHEN counts THEN verdict ELSE 'not-run' END AS verdict"""
        found: dict[tuple[str, str], list[Verdict]] = {}
        for record in self._rows("receipts", "1", [], order_by='"row", time', columns=columns):
            found.setdefault((record["row"], record["target"]), []).append(record["verdict"])
        return found

    def first_divergences(self, row: str) -> dict[str, dict[int, int]]:
        """Return, for each of a row's receipts, the position at which each diverging prompt first differs."""
        positions: dict[str, dict[int, int]] = {}
        for record in self._rows("divergences", 'receipt IN (SELECT id FROM receipts WHERE "row" = ?)', [row]):
            positions.setdefault(record["receipt"], {})[record["prompt"]] = record["position"]
        return positions

    def _newest(self, condition: str) -> dict[tuple[str, str], ReceiptSummary]:
        newest = f'SELECT rowid FROM (SELECT rowid, max(time) FROM receipts WHERE {condition} GROUP BY "row", target)'
        return {(summary.row, summary.target): summary for summary in self._summaries(f"rowid IN ({newest})", [])}

    def _summaries(self, where: str, values: list[str | None]) -> list[ReceiptSummary]:
        return [_summary(record) for record in self._rows("receipts", where, values, order_by="time")]

    def _rows(
        self, table: str, where: str, values: list[str | None], order_by: str | None = None, columns: str = "*"
    ) -> list[dict[str, Any]]:
        """Bring the index up to date with the receipts, and return the matching rows of one table."""
        if not (self._path.exists() or receipts.folder(self._workspace).exists()):
            return []

        def select(database: "Database") -> list[dict[str, Any]]:
            return list(database.table(table).rows_where(where, values, order_by, columns))

        if self._in_memory:
            return select(self._in_memory)
        with suppress(OSError, sqlite3.OperationalError):
            try:
                return self._read_file(select)
            except sqlite3.DatabaseError:  # The file is damaged, so it is built again.
                with self._workspace.locked():
                    self._path.unlink(missing_ok=True)
            return self._read_file(select)
        # The index cannot be written, as in a read-only clone or on a full disk. The receipts give the same answer.
        self._in_memory = _open(sqlite3.connect(":memory:"))
        self._update(self._in_memory)
        return select(self._in_memory)

    def _read_file(self, select: Callable[["Database"], list[dict[str, Any]]]) -> list[dict[str, Any]]:
        with closing(sqlite3.connect(self._path, timeout=60)) as connection:
            database = _open(connection)
            if _version(database) != _VERSION or (not self._is_checked and any(self._added_and_removed(database))):
                with self._workspace.locked():
                    self._update(database)
            self._is_checked = True
            return select(database)

    def _added_and_removed(self, database: "Database") -> tuple[set[str], set[str]]:
        """Return the IDs of the receipts that the index lacks, and of those that only the index still has."""
        indexed = {receipt_id for (receipt_id,) in database.execute("SELECT id FROM receipts")}
        present = {name[:-5] for name in self._list_folder() if len(name) == 69 and name.endswith(".json")}
        return present - indexed, indexed - present

    def _list_folder(self) -> list[str]:
        try:
            return os.listdir(receipts.folder(self._workspace))  # noqa: PTH208 (a Path each is too slow for 100,000)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _listing_digest(self) -> str:
        """Return a digest of the receipts' names. The folder is listed only if its times have moved."""
        settled, stamp = time.time_ns() - MIN_AGE_NS, stamp_of(str(receipts.folder(self._workspace)))
        if (cached := read_cache(self._workspace, "listing", tuple[Stamp, str])) and cached[0] == stamp:
            return cached[1]
        digest = sha256(os.fsencode("/".join(self._list_folder())))
        if stamp and stamp[-1] < settled:
            write_cache(self._workspace, "listing", (stamp, digest))
        return digest

    def _cache_version(self, listing: str) -> str:
        """Return what `latest` follows from: the receipts' names and the index's file."""
        return f"{listing} {stamp_of(str(self._path))}"

    def _update(self, database: "Database") -> None:
        if _version(database) != _VERSION:
            _create_tables(database)
        added, removed = self._added_and_removed(database)
        runs, divergences = database.table("receipts"), database.table("divergences")
        with database.atomic():
            for receipt_id in removed:
                divergences.delete_where("receipt = ?", [receipt_id])
                runs.delete_where("id = ?", [receipt_id])
            loaded = self._load(sorted(added))
            while batch := list(islice(loaded, _BATCH)):
                runs.insert_all(run for run, _ in batch)
                divergences.insert_all(record for _, records in batch for record in records)

    def _load(self, ids: list[str]) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
        """Yield each readable receipt's records for the two tables."""
        for receipt_id in progress(ids, "indexing receipts"):
            path = receipts.folder(self._workspace) / f"{receipt_id}.json"
            try:
                receipt = receipts.read(path).receipt
            except BadInput as error:
                note(f"skipped: {error}")
                self._has_skipped = True
                continue
            yield _receipt_record(receipt_id, receipt, path.stat().st_mtime), _divergence_records(receipt_id, receipt)


def _open(connection: sqlite3.Connection) -> "Database":
    # This import is slow, and the guard runs where the library is not installed.
    from sqlite_utils import Database

    return Database(connection, execute_plugins=False)


def _version(database: "Database") -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _create_tables(database: "Database") -> None:
    table = database.create_table("receipts", _RECEIPTS, pk="id", replace=True)
    table.create_index(["counts", "row", "target", "time"])
    table.create_index(["row", "time"])
    table = database.create_table(
        "divergences", _DIVERGENCES, foreign_keys=[("receipt", "receipts", "id")], replace=True
    )
    table.create_index(["receipt"])
    database.execute(f"PRAGMA user_version = {_VERSION}")


def _summary(record: dict[str, Any]) -> ReceiptSummary:
    decoded = {column: json.loads(record[column]) for column in _JSON_COLUMNS}
    return msgspec.convert(record | decoded, ReceiptSummary, strict=False)


def _receipt_record(receipt_id: str, receipt: Receipt, arrived: float) -> dict[str, Any]:
    summary = ReceiptSummary.of(receipt_id, receipt)
    return {
        **{column.name: getattr(summary, column.name) for column in fields(summary)},
        **{column: msgspec.json.encode(getattr(summary, column)).decode() for column in _JSON_COLUMNS},
        **{column: getattr(receipt, column) for column in ("engine", "backend", "dtype")},
        # Another machine's clock may run ahead, which must not let its receipt outrank every later run.
        "time": min(datetime.fromisoformat(receipt.created).timestamp(), arrived + 1),
        "counts": receipt.verdict == "fail" or not receipt.partial,
        "gate": receipt.judgement.gate,
        "against": receipt.judgement.against,
    }


def _divergence_records(receipt_id: str, receipt: Receipt) -> list[dict[str, Any]]:
    return [
        {"receipt": receipt_id, "case": result.case, "prompt": result.index}
        | {column: getattr(result.first, column) for column in ("position", "expected", "actual", "margin")}
        for result in receipt.judgement.prompts
        if result.first
    ]
