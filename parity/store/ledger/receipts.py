"""Receipts on disk, each named by the digest of its content."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

from parity.errors import BadInput
from parity.store.host.files import read_bytes, write_atomic
from parity.store.records.codec import convert, digest, parse_json, plain, readable
from parity.store.records.receipt import Receipt
from parity.store.workspace.root import Workspace

_ID = re.compile(r"[0-9a-f]{64}")

Origin = Literal["here", "elsewhere", "unjudged"]
"""Where a receipt was made. An ingested one is `unjudged` if it was made against other goldens than those here."""


@dataclass(frozen=True, slots=True)
class StoredReceipt:
    """A receipt with its ID. `content` is what was hashed, so a later release writes the same receipt back."""

    id: str
    receipt: Receipt
    content: Any

    @property
    def data(self) -> bytes:
        return readable(self.content)


def to_stored(receipt: Receipt) -> StoredReceipt:
    """Return a receipt with the ID that its content gives it."""
    content = plain(receipt)
    return StoredReceipt(digest(content), receipt, content)


def parse_stored(data: bytes, path: str) -> StoredReceipt:
    """Parse a receipt's file. Raise BadInput if its content does not have the ID that it claims."""
    content = parse_json(data, path)
    claimed = content.pop("id", None) if isinstance(content, dict) else None  # as `parity show --json` prints it
    if not isinstance(content, dict) or "judgement" not in content:
        raise BadInput(
            f"{path} is not a receipt. Receipts are in .parity/receipts/, or come from `parity run --export`."
        )
    name, found = str(claimed or PurePath(path).stem), digest(content)
    if _ID.fullmatch(name) and name != found:
        raise BadInput(f"{path} was edited: its content no longer has the hash that names it.")
    return StoredReceipt(found, convert(content, Receipt, path), content)


def folder(workspace: Workspace) -> Path:
    return workspace.state / "receipts"


def store(workspace: Workspace, stored: StoredReceipt, *, aside: bool = False, origin: Origin = "here") -> None:
    """Write a receipt to the workspace. One that is put `aside` can be shown and compared, but changes no status."""
    path = folder(workspace) / ("aside" if aside else "") / f"{stored.id}.json"
    origin_path = _origin_path(workspace, stored.id)
    if origin != "here" and (not path.exists() or (origin_path.exists() and origin == "elsewhere")):
        write_atomic(origin_path, origin.encode())
    if not path.exists():
        write_atomic(path, stored.data)


def origin(workspace: Workspace, name: str) -> Origin:
    """Return where the receipt with this ID was made."""
    origin_path = _origin_path(workspace, name)
    if not origin_path.exists():
        return "here"
    return "elsewhere" if origin_path.read_bytes() == b"elsewhere" else "unjudged"


def ingested(workspace: Workspace) -> set[str]:
    """Return the IDs of the receipts that were not made here."""
    folder = workspace.state / "origins"
    return set(os.listdir(folder)) if folder.is_dir() else set()  # noqa: PTH208 (a Path each is too slow for 100,000)


def _origin_path(workspace: Workspace, name: str) -> Path:
    return workspace.state / "origins" / name


def read(path: Path) -> StoredReceipt:
    return parse_stored(read_bytes(path), str(path))


def find(workspace: Workspace, prefix: str) -> StoredReceipt:
    """Return the receipt that a file name or the start of an ID names, searching the ledger and the findings."""
    if prefix.endswith(".json"):
        return read(Path(prefix))
    if not re.fullmatch(r"[0-9a-f]{4,64}", prefix):
        raise BadInput(f"'{prefix}' is not a receipt's ID: give at least four of its hexadecimal digits.")
    exact = folder(workspace) / f"{prefix}.json"
    if exact.exists():
        return read(exact)
    in_findings = (workspace.root / "findings").glob(f"*/receipts/{prefix}*.json")
    paths = {path.name: path for path in (*in_findings, *folder(workspace).rglob(f"{prefix}*.json"))}
    if len(paths) > 1:
        raise BadInput(f"{len(paths)} receipts start with {prefix}. Give more of the ID.")
    if not paths:
        raise BadInput(f"no receipt starts with {prefix}. `parity history ROW` lists them.")
    return read(paths.popitem()[1])
