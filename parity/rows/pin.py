"""Pointing a row at other model files."""

import tomlkit

from parity.errors import BadInput
from parity.host.files import decode_text
from parity.schema.changes import changed_keys
from parity.schema.codec import plain
from parity.workspace.pins import make_pin
from parity.workspace.root import Workspace
from parity.workspace.rows import read_row, row_path


def repin(workspace: Workspace, name: str, model: str | None, revision: str | None) -> list[str]:
    """Rewrite the row's [model] table and nothing else. Return the files whose hashes changed."""
    old, path = read_row(workspace, name).model, row_path(name)
    if not (source := model or old.repo or (old.path and str(workspace.root / old.path))):
        raise BadInput(f"{path} names no repository or folder. Pass --model.")
    new = make_pin(workspace, source, revision, old.trust_remote_code)
    if new != old:
        with workspace.locked():
            document = tomlkit.parse(decode_text(workspace.read(path), path))
            document["model"] = plain(new)
            workspace.write(path, tomlkit.dumps(document).encode())
    return sorted(changed_keys(old.files, new.files))
