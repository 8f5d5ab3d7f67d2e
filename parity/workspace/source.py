"""Which source tree a run was made from."""

import hashlib
import os
from pathlib import Path

from parity.host.files import HashCache
from parity.host.git import Repository
from parity.schema.codec import digest
from parity.schema.receipt import Source
from parity.workspace.root import Workspace

_LARGE = 16 << 20


def describe_source(workspace: Workspace) -> Source | None:
    return _describe(workspace.repository, workspace.hashes) if workspace.repository else None


def _describe(repository: Repository, hashes: HashCache) -> Source:
    records = repository.prefix + "findings/"
    entries = (entry.split("\t", 1) for entry in repository.fields("ls-files", "--stage", "-z"))
    contents: dict[str, str | None] = {path: details.split()[1] for details, path in entries}
    status = repository.fields("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    changed = [entry[3:].rstrip("/") for entry in status if not entry.startswith(records, 3)]
    for path in changed:
        contents[path] = _content(repository.top / path, hashes)
    product = {path: content for path, content in contents.items() if content and _is_product(path, repository.prefix)}
    return Source(repository.commit("HEAD"), bool(changed), digest(product))


def _is_product(path: str, prefix: str) -> bool:
    """Recording a finding or editing a row is no change to the software under test."""
    if path.startswith(prefix + "models/") and path.endswith(".toml"):
        return False
    return not path.startswith((prefix + "findings/", prefix + "goldens/", prefix + "specs/")) and (
        "__pycache__/" not in path
    )


def _content(path: Path, hashes: HashCache) -> str | None:
    """The ID that git would give this file, so that committing it changes nothing."""
    try:
        if path.is_symlink():
            data = os.fsencode(path.readlink())
        elif path.is_dir():
            nested = Repository.around(path) if (path / ".git").exists() else None
            return _describe(nested, hashes).tree if nested else None
        elif path.stat().st_size > _LARGE:
            return hashes.sha256(path)
        else:
            data = path.read_bytes()
    except OSError:
        return None
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()
