"""Finding the files that an engine's code is in, without starting or importing it."""

import os
import re
import shutil
from collections.abc import Sequence
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from parity.engines.built_in import BUILT_IN
from parity.store.workspace.source import SCRIPT_SUFFIXES

PLUGIN_GROUP = "parity.engines"
_LIBRARY = re.compile(r"lib.+\.(so(\.\d+)*|dylib)")


def find_program(root: Path, name: str, search_path: str | None) -> Path | None:
    """Return the file that a command's first word names. `search_path` is the target's own PATH, if it sets one."""
    if "/" in name:
        return root / name if os.path.isfile(root / name) else None  # noqa: PTH113
    folders = (search_path or os.environ.get("PATH", os.defpath)).split(os.pathsep)
    found = shutil.which(name, path=os.pathsep.join(str(root / folder) for folder in folders))
    return Path(found) if found else None


def named_files(root: Path, argv: Sequence[str]) -> list[Path]:
    """Return the files that a command's arguments name, as `FILE` or `--flag=FILE`."""
    paths = (root / argument.rpartition("=")[2] for argument in argv[1:])
    # Path.is_file raises for an argument that is too long to be a name, such as an inline script.
    return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113


def scripts_among(root: Path, argv: Sequence[str]) -> list[Path]:
    return [path for path in named_files(root, argv) if path.suffix in SCRIPT_SUFFIXES or _is_program(path)]


def program_files(root: Path, argv: Sequence[str], search_path: str | None) -> dict[str, Path]:
    """Return a command's code by name: its executable, the scripts that it is given, and the libraries beside it."""
    paths = scripts_among(root, argv)
    if executable := find_program(root, argv[0], search_path):
        beside = sorted(executable.resolve().parent.glob("lib*"))
        paths = [
            executable,
            *paths,
            *(each for each in beside if _LIBRARY.fullmatch(each.name) and not each.is_symlink()),
        ]
    code: dict[str, Path] = {}
    for path in dict.fromkeys(paths):
        if path.is_file() and os.access(path, os.R_OK):
            code[f"{path.parent.name}/{path.name}" if path.name in code else path.name] = path
    return code


def plugin_file(engine: str) -> Path | None:
    """Return the module that defines an engine, whether it is built in or another package's."""
    name = BUILT_IN.get(engine) or next((each.value for each in entry_points(group=PLUGIN_GROUP, name=engine)), "")
    # Asking for a dotted name would import the packages above it.
    top, *below = name.partition(":")[0].strip().split(".")
    if not top or not (spec := find_spec(top)):
        return None
    inside = [Path(folder, *below) for folder in spec.submodule_search_locations or ()]
    places = [file for path in inside for file in (path / "__init__.py", path.with_suffix(".py"))]
    return next((path for path in [*places, Path(spec.origin or "")] if path.is_file()), None)


def _is_program(path: Path) -> bool:
    """Some file systems mark every file as executable, so the first bytes decide."""
    if not os.access(path, os.X_OK | os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe"))
