"""A target's own program: its command line, and the hashes of the files that it is made of."""

import os
import shutil
from pathlib import Path

from parity.engines.base import Job
from parity.engines.code import Started, find_program, named_files, processes_of, program_files
from parity.errors import CannotRun, EngineFailure
from parity.store.host.process import Child
from parity.store.workspace.pins import resolve

WEIGHTS = "{weights}"


class Program:
    def __init__(self, job: Job, argv: list[str]) -> None:
        """Raise CannotRun if there is no such program, or no weights for a `{weights}` in `argv`."""
        self._job, self._root = job, job.workspace.root
        self._check_executable(argv[0])
        self.argv = argv
        if any(WEIGHTS in argument for argument in argv):
            folder = str(weights_folder(job))
            self.argv = [argument.replace(WEIGHTS, folder) for argument in argv]
        code = program_files(self._root, argv, job.target.env.get("PATH"))
        self.executables = {name: job.workspace.hashes.sha256(path) for name, path in code.items()}

    def start(self, *, talks: bool = False) -> Child:
        self._child = Child(self.argv, self._root, self._job.target.env, talks=talks)
        return self._child

    def processes(self) -> list[Started]:
        """Return the processes that it has now. The command itself stands in for one that has already ended."""
        asked = Started(self.argv, self._root, {**os.environ, **self._job.target.env})
        return list(processes_of(self._child.pid)) or [asked]

    def files(self) -> list[Path]:
        return named_files(self._root, self.argv)

    def _check_executable(self, name: str) -> None:
        if path := find_program(self._root, name, self._job.target.env.get("PATH")):
            if not os.access(path, os.X_OK):
                raise CannotRun(f"cannot start '{name}': it is not executable. Run `chmod +x` on it.")
        elif "/" in name:
            raise CannotRun(f"cannot start '{name}': no such file. Build it first; the path starts at the workspace.")
        else:
            hint = f" For the file in the workspace, write './{name}'." if shutil.which(self._root / name) else ""
            if " " in name:
                hint = " No shell splits it: give each argument as a string of its own."
            raise CannotRun(f"cannot start '{name}': it is not on PATH.{hint}")


def weights_folder(job: Job) -> Path:
    """Return the folder that holds the row's model, after checking its files against the pinned hashes."""
    weights = resolve(job.workspace, job.pin, job.weights)
    if mismatch := weights.mismatch(job.pin):
        raise EngineFailure("wrong-weights", mismatch)
    return weights.folder
