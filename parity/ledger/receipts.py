"""Receipts on disk, each named by the digest of its content."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

from parity.errors import BadInput
from parity.host.files import read_bytes, write_atomic
from parity.schema.codec import convert, digest, parse_json, plain, readable
from parity.schema.receipt import Receipt
from parity.workspace.root import Workspace

_NAME = re.compile(r"[0-9a-f]{64}")

Origin = Literal["here", "elsewhere", "unjudged"]
"""Where a receipt was made. One from elsewhere is `unjudged` if it was for other goldens when it was taken in."""


@dataclass(frozen=True, slots=True)
class StoredReceipt:
    """A receipt with its ID. `content` is what was hashed, so a later release writes the same receipt back."""

    id: str
    receipt: Receipt
    content: Any

    @property
    def data(self) -> bytes:
        return readable(self.content)


def seal(receipt: Receipt) -> StoredReceipt:
    content = plain(receipt)
    return StoredReceipt(digest(content), receipt, content)


def unseal(data: bytes, path: str) -> StoredReceipt:
    content = parse_json(data, path)
    claimed = content.pop("id", None) if isinstance(content, dict) else None  # as `parity show --json` prints it
    if not isinstance(content, dict) or "judgement" not in content:
        raise BadInput(
            f"{path} is not a receipt. Receipts are in .parity/receipts/, or come from `parity run --export`."
        )
    name, found = str(claimed or PurePath(path).stem), digest(content)
    if _NAME.fullmatch(name) and name != found:
        raise BadInput(f"{path} was edited: its content no longer has the hash that names it.")
    return StoredReceipt(found, convert(content, Receipt, path), content)


def folder(workspace: Workspace) -> Path:
    return workspace.state / "receipts"


def store(workspace: Workspace, sealed: StoredReceipt, *, aside: bool = False, origin: Origin = "here") -> None:
    """One that is put `aside` can be shown and compared, but bears on no status."""
    path, mark = folder(workspace) / ("aside" if aside else "") / f"{sealed.id}.json", _mark(workspace, sealed.id)
    if origin != "here" and (not path.exists() or (mark.exists() and origin == "elsewhere")):
        write_atomic(mark, origin.encode())
    if not path.exists():
        write_atomic(path, sealed.data)


def origin(workspace: Workspace, name: str) -> Origin:
    if not (mark := _mark(workspace, name)).exists():
        return "here"
    return "elsewhere" if mark.read_bytes() == b"elsewhere" else "unjudged"


def _mark(workspace: Workspace, name: str) -> Path:
    return workspace.state / "origins" / name


def read(path: Path) -> StoredReceipt:
    return unseal(read_bytes(path), str(path))


def find(workspace: Workspace, prefix: str) -> StoredReceipt:
    """A receipt by its file, or by the start of its ID: one made or ingested here, or one that a finding holds."""
    if prefix.endswith(".json"):
        return read(Path(prefix))
    if not re.fullmatch(r"[0-9a-f]{4,64}", prefix):
        raise BadInput(f"'{prefix}' is not a receipt's ID: give at least four of its hexadecimal digits.")
    if (whole := folder(workspace) / f"{prefix}.json").exists():
        return read(whole)
    held = (workspace.root / "findings").glob(f"*/receipts/{prefix}*.json")
    paths = {path.name: path for path in (*held, *folder(workspace).rglob(f"{prefix}*.json"))}
    if len(paths) > 1:
        raise BadInput(f"{len(paths)} receipts start with {prefix}. Give more of the ID.")
    if not paths:
        raise BadInput(f"no receipt starts with {prefix}. `parity history ROW` lists them.")
    return read(paths.popitem()[1])
