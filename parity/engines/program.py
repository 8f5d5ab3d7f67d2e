"""A target's own program: its command line, and the hashes of the files that it is made of."""

import os
import re
import shutil
from pathlib import Path

from parity.engines.base import Job
from parity.errors import CannotRun, EngineFailure
from parity.host.process import Child
from parity.workspace.pins import resolve

WEIGHTS = "{weights}"
_CODE_SUFFIXES = {".py", ".pyz", ".sh", ".js", ".mjs", ".ts", ".rb", ".pl", ".jl", ".jar", ".wasm", ".so", ".dll"}
_LIBRARY = re.compile(r"lib.+\.(so(\.\d+)*|dylib)")


class Program:
    def __init__(self, job: Job, argv: list[str]) -> None:
        """Raises CannotRun if there is no such program, or no weights for a `{weights}` in `argv`."""
        self._job, self._root = job, job.workspace.root
        self._executable = self._find(argv[0])
        self.argv = argv
        if any(WEIGHTS in argument for argument in argv):
            folder = self._weights_folder()
            self.argv = [argument.replace(WEIGHTS, folder) for argument in argv]
        self.executables = {name: job.workspace.hashes.sha256(path) for name, path in self._code().items()}

    def start(self, *, talks: bool = False) -> Child:
        return Child(self.argv, self._root, self._job.target.env, talks=talks)

    def files(self) -> list[Path]:
        """The files that its arguments name, as `FILE` or `--flag=FILE`."""
        paths = (self._root / argument.rpartition("=")[2] for argument in self.argv[1:])
        # Path.is_file raises for an argument that is too long to be a name, such as an inline script.
        return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113

    def _find(self, name: str) -> Path:
        if "/" not in name:
            folders = self._job.target.env.get("PATH", os.environ.get("PATH", os.defpath)).split(os.pathsep)
            if found := shutil.which(name, path=os.pathsep.join(str(self._root / folder) for folder in folders)):
                return Path(found)
            hint = f" For the file in the workspace, write './{name}'." if shutil.which(self._root / name) else ""
            if " " in name:
                hint = " No shell splits it: give each argument as a string of its own."
            raise CannotRun(f"cannot start '{name}': it is not on PATH.{hint}")
        if not os.path.isfile(path := self._root / name):  # noqa: PTH113
            raise CannotRun(f"cannot start '{name}': no such file. Build it first; the path starts at the workspace.")
        if not os.access(path, os.X_OK):
            raise CannotRun(f"cannot start '{name}': it is not executable. Run `chmod +x` on it.")
        return path

    def _weights_folder(self) -> str:
        job = self._job
        weights = resolve(job.workspace, job.pin, job.weights)
        if mismatch := weights.mismatch(job.pin):
            raise EngineFailure("wrong-weights", mismatch)
        return str(min(weights.paths.values(), key=lambda path: len(path.parts)).parent.absolute())

    def _code(self) -> dict[str, Path]:
        """An interpreter's code is in its script, and llama-server's is in the libraries that are built beside it."""
        scripts = [path for path in self.files() if path.suffix in _CODE_SUFFIXES or _is_program(path)]
        beside = sorted(self._executable.resolve().parent.glob("lib*"))
        libraries = [path for path in beside if _LIBRARY.fullmatch(path.name) and not path.is_symlink()]
        code: dict[str, Path] = {}
        for path in dict.fromkeys([self._executable, *scripts, *libraries]):
            if path.is_file() and os.access(path, os.R_OK):
                code[f"{path.parent.name}/{path.name}" if path.name in code else path.name] = path
        return code


def _is_program(path: Path) -> bool:
    """Some file systems mark every file as executable, so the first bytes decide."""
    if not os.access(path, os.X_OK | os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe"))
