"""The CODEOWNERS lines that protect what the guard cannot: its own workflow and code, and its first signers."""

import codecs
import re
from pathlib import Path

from parity.host.files import read_bytes, write_atomic
from parity.workspace.root import Workspace
from parity.workspace.signers import POLICY, SIGNERS, read_signers

_PLACES = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS")
"""GitHub reads only the first of these that exists."""
_OWNER = re.compile(r"@[\w-]+(/[\w.-]+)?|[\w.+-]+@[\w-]+(\.[\w-]+)+", re.ASCII)
_HEADING = "# parity's guard cannot guard these files. A later line that matches one of them takes precedence."


def code_owners(workspace: Workspace) -> list[str]:
    """Return the signers, or else git's user, as far as their names are addresses or GitHub handles."""
    signers = [signer.name for signer in read_signers(workspace) if signer.active and _OWNER.fullmatch(signer.name)]
    return list(dict.fromkeys(signers)) or list(filter(_OWNER.fullmatch, [workspace.git_user]))


def write_codeowners(top: Path, prefix: str, owners: list[str]) -> str | None:
    """Add the lines and return the file's path, or None if they are there. Without owners they are comments.

    They go first, so that they take no file away from an owner whom the repository already names.
    """
    place = next((place for place in _PLACES if (top / place).is_file()), _PLACES[0])
    old = read_bytes(top / place).removeprefix(codecs.BOM_UTF8) if (top / place).exists() else b""
    if _HEADING.encode() in old:
        return None
    paths = [".github/", *([place] if place != _PLACES[0] else []), prefix + SIGNERS, prefix + POLICY]
    patterns = ["/" + re.sub(r"([\s#*?\[\]\\])", r"\\\1", path) for path in paths]
    lines = [f"{pattern} {' '.join(owners)}" if owners else f"# {pattern} @OWNER" for pattern in patterns]
    newline = "\r\n" if b"\r\n" in old else "\n"
    write_atomic((top / place).resolve(), newline.join([_HEADING, *lines, "", *([""] if old else [])]).encode() + old)
    return place
