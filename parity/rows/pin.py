"""Finding a row's model files, and pointing it at others."""

from pathlib import Path

import tomlkit

from parity.errors import BadInput
from parity.host.files import decode_text
from parity.schema.changes import changed_keys
from parity.schema.codec import plain
from parity.schema.row import Pin
from parity.workspace.pins import make_pin, resolve
from parity.workspace.root import Workspace
from parity.workspace.rows import read_row, row_path
from parity.workspace.seeded import materialize_tiny


def model_folder(workspace: Workspace, name: str) -> Path:
    """Return the folder that holds a row's pinned files, after downloading or generating them if need be."""
    pin = read_row(workspace, name).model
    weights = resolve(workspace, pin)
    if mismatch := weights.mismatch(pin):
        raise BadInput(mismatch)
    return min(weights.paths.values(), key=lambda path: len(path.parts)).parent.absolute()


def repin(workspace: Workspace, name: str, model: str | None, revision: str | None) -> list[str]:
    """Rewrite the row's [model] table and nothing else. Return the files whose hashes changed."""
    old, path = read_row(workspace, name).model, row_path(name)
    if source := model or old.repo or (old.path and str(workspace.root / old.path)):
        new = make_pin(workspace, source, revision, old.trust_remote_code)
    elif old.seeded and old.seeded.folder:
        generated = materialize_tiny(workspace.root / old.seeded.folder, old.seeded.seed)
        new = Pin(make_pin(workspace, str(generated), None, False).files, seeded=old.seeded)
    else:
        raise BadInput(f"{path} names no repository or folder. Pass --model.")
    if new != old:
        with workspace.locked():
            document = tomlkit.parse(decode_text(workspace.read(path), path))
            document["model"] = plain(new)
            workspace.write(path, tomlkit.dumps(document).encode())
    return sorted(changed_keys(old.files, new.files))
