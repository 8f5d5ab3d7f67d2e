"""Which code an engine is made of: the files that its command names, and what its processes really run or import."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from parity.engines.built_in import BUILT_IN
from parity.errors import CannotRun
from parity.store.host import process
from parity.store.host.descendants import descendants
from parity.store.host.python import PACKAGE
from parity.store.records.codec import digest
from parity.store.workspace.root import Workspace
from parity.store.workspace.source import SCRIPT_SUFFIXES, files_below, is_code

PLUGIN_GROUP = "parity.engines"
_LIBRARY = re.compile(r"lib.+\.(so(\.\d+)*|dylib)")
_SHELLS = {"sh", "bash", "dash", "zsh", "env"}
_REMOTE = {"docker", "podman", "nerdctl", "kubectl", "ssh", "srun"}
_PYTHON = re.compile(r"python[\d.]*t?", re.IGNORECASE)
_PRINT_PATH = "import sys; print(sys.base_prefix, *sys.path, sep='\\n')"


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
        libraries = [each for each in beside if _LIBRARY.fullmatch(each.name) and not each.is_symlink()]
        paths = [executable, *paths, *libraries]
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
    spec = find_spec(top) if top else None
    if not spec:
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


class Started(NamedTuple):
    """One of an engine's processes."""

    argv: Sequence[str]
    folder: Path
    env: Mapping[str, str]
    mapped: Sequence[Path] = ()
    """The programs and libraries in its memory."""


def processes_of(leader: int) -> Iterator[Started]:
    import psutil

    for pid in {leader, *descendants(leader)}:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied, FileNotFoundError, ProcessLookupError):
            found, maps = psutil.Process(pid), Path(f"/proc/{pid}/maps")
            regions = os.fsdecode(maps.read_bytes()) if sys.platform == "linux" else ""
            mapped = {found.exe(), *re.findall(r"(?m)^\S+ ..x. \S+ \S+ \S+ +(/.*)$", regions)}
            if argv := found.cmdline():
                yield Started(argv, Path(found.cwd()), found.environ(), [Path(name) for name in mapped])


def why_unidentified(processes: Sequence[Started]) -> str | None:
    """Return why none of these processes is the one that computes, if that is so."""
    names = [Path(each.argv[0]).name for each in processes]
    if remote := _REMOTE.intersection(names):
        return f"it runs behind {min(remote)}"
    engines = [each for each, name in zip(processes, names, strict=True) if name not in _SHELLS]
    if not any(each.mapped or not _is_shell_script(each) for each in engines):
        return "its script ended before parity saw what it starts"
    return None


def code_of(workspace: Workspace, processes: Iterable[Started]) -> dict[str, str]:
    """Return the digests of the code that some processes run. Raise CannotRun if that cannot be seen."""
    files: set[Path] = set()
    modules: set[Path] = set()
    for each in processes:
        files.update(each.mapped, scripts_among(each.folder, each.argv))
        if _PYTHON.fullmatch(Path(each.argv[0]).name):
            modules.update(_modules_of(workspace, each))
    # A folder of installed packages speaks for the many libraries in it, and Python's executable for its own.
    files = {path for path in files if modules.isdisjoint(path.parents) and path.parent.name != "lib-dynload"}
    return _digests(workspace, files | modules)


def code_of_this_process(workspace: Workspace) -> dict[str, str]:
    return _digests(workspace, _importable([Path(name).absolute() for name in sys.path], sys.base_prefix))


def code_digest(workspace: Workspace, name: str) -> str | None:
    """Return today's digest of a file, a package, a folder of installed packages, or the modules `FOLDER/*`."""
    path = workspace.root / Path(name).expanduser()
    if path.name == "*":
        packages = (each.parent for each in path.parent.glob("*/__init__.py"))
        parts = _unseen_by_git(workspace, [*path.parent.glob("*.py"), *path.parent.glob("*.so"), *packages])
    else:
        parts = list(path.glob("*.dist-info/RECORD")) or [path]
    files = [part for part in parts if not part.is_dir()]
    files += [file for part in parts for file in files_below(part) if is_code(file.name)]
    try:
        return digest({str(file.relative_to(path.parent)): workspace.hashes.sha256(file) for file in files})[:16]
    except OSError:  # it is gone
        return None


def _digests(workspace: Workspace, paths: Iterable[Path]) -> dict[str, str]:
    names = {_portable(workspace, path) for path in paths}
    digests = {name: code_digest(workspace, name) for name in sorted(names)}
    return {name: found for name, found in digests.items() if found}


def _portable(workspace: Workspace, path: Path) -> str:
    """Return a name for a path that stays true when the checkout moves, and names no user."""
    if path.is_relative_to(workspace.root):
        return str(path.relative_to(workspace.root))
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)


def _is_shell_script(started: Started) -> bool:
    if (program := find_program(started.folder, started.argv[0], started.env.get("PATH"))) is None:
        return False
    with program.open("rb") as file:
        return bool(re.match(rb"#!.*\b(ba|da|z)?sh\b", file.readline(200)))


def _modules_of(workspace: Workspace, python: Started) -> Iterator[Path]:
    """Yield what a Python process can import, by asking the same interpreter with the same options."""
    executable = find_program(python.folder, python.argv[0], python.env.get("PATH"))
    options, main = [], ""
    arguments = iter(python.argv[1:])
    for argument in arguments:
        if argument in ("-W", "-X"):
            next(arguments, "")
        elif argument == "-m" or not argument.startswith("-") or argument == "-c":
            main = next(arguments, "") if argument == "-m" else argument
            break
        elif re.fullmatch(r"-[BbuOIEPSs]+", argument):
            options.append(argument)
    asked = process.run([str(executable or python.argv[0]), *options, "-c", _PRINT_PATH], python.folder, env=python.env)
    if asked.returncode or not asked.stdout:
        raise CannotRun(f"{python.argv[0]} does not show its import path")
    prefix, *names = os.fsdecode(asked.stdout).splitlines()
    folders = [python.folder / name for name in names if name]
    folders.append((python.folder / main).resolve().parent if main.endswith(".py") else python.folder)
    yield from _importable(folders, prefix)
    if "-m" in python.argv:  # the package may have no __init__.py, or be installed and then edited
        package = main.partition(".")[0]
        places = (folder / name for folder in folders for name in (package, f"{package}.py"))
        yield from _unseen_by_git(workspace, [path for path in places if package and path.exists()])


def _importable(folders: Iterable[Path], prefix: str) -> Iterator[Path]:
    """Yield the code on an import path, apart from Python's own and parity's."""
    plain = []
    for folder in folders:
        if installed := list(folder.glob("*.dist-info")):
            yield folder
            projects = filter(None, map(_editable_project, installed))
            plain += [project / below for project in projects for below in ("", "src", "python")]
        if folder.name not in ("site-packages", "dist-packages") and not folder.is_relative_to(Path(prefix, "lib")):
            plain.append(folder)
    yield from (folder / "*" for folder in plain if folder.is_dir() and folder != PACKAGE.parent)


def _editable_project(record: Path) -> Path | None:
    if not (path := record / "direct_url.json").is_file():
        return None
    origin = json.loads(path.read_bytes())
    return Path(unquote(urlsplit(origin["url"]).path)) if origin.get("dir_info", {}).get("editable") else None


def _unseen_by_git(workspace: Workspace, paths: list[Path]) -> list[Path]:
    """Leave out what git sees, which the target's `sources` cover."""
    if (repository := workspace.repository) is None:
        return paths
    inside = {os.fsencode(path.resolve()): path for path in paths if path.resolve().is_relative_to(repository.top)}
    if inside:
        ignored = process.run(["git", "check-ignore", "--stdin", "-z"], repository.top, b"\0".join(inside) + b"\0")
        inside = {name: path for name, path in inside.items() if name not in ignored.stdout.split(b"\0")}
    return [path for path in paths if path not in inside.values()]
