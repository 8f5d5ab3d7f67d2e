"""Hashing the files that a kernel report was made from, and finding those that have changed since."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from parity.errors import BadInput
from parity.kernels.files import (
    CANDIDATE,
    is_candidate_file,
    kernel_items,
    shown_path,
    source_hash,
    task_files,
    task_path,
)
from parity.kernels.harness.protocol import RoleJob
from parity.store.host.files import read_bytes
from parity.store.records.changes import changed_keys
from parity.store.records.codec import digest
from parity.store.records.kernel_contract import Contract
from parity.store.records.kernel_report import KernelReport
from parity.store.records.row import Backend
from parity.store.workspace.root import Workspace

HARNESS = Path(__file__).parent / "harness"


@dataclass(frozen=True, slots=True)
class RoleFile:
    """The file that holds a baseline or a candidate, and the function to call if it is not the default."""

    path: Path
    function: str | None = None

    @classmethod
    def candidate(cls, workspace: Workspace, task: str, given: str | None, start: Path | None = None) -> Self:
        """Return the kernel that `given` names, or the task's own candidate if it is None.

        `given` is FILE or FILE:FUNCTION, relative to `start` or else to the working folder.
        """
        if given is None:
            return cls(workspace.root / task_path(task, CANDIDATE))
        return cls.given(given, start)

    @classmethod
    def given(cls, given: str, start: Path | None = None) -> Self:
        file, colon, function = given.rpartition(":")
        if not (colon and function.isidentifier()):
            file, function = given, ""
        path = ((start or Path.cwd()) / file).resolve()
        if not path.is_file():
            raise BadInput(f"there is no file {file}. Give a kernel as FILE.py, FILE.py:FUNCTION or FILE.hip.")
        return cls(path, function or None)

    def __str__(self) -> str:
        return f"{self.path}:{self.function}" if self.function else str(self.path)

    def shown(self, workspace: Workspace) -> str:
        return shown_path(workspace.root, self.path) + (f":{self.function}" if self.function else "")

    def job(
        self, workspace: Workspace, task: str, contract: Contract, backend: Backend, seed: int, repeat: int = 0
    ) -> RoleJob:
        folder = workspace.root / task_path(task)
        return RoleJob(str(workspace.root), str(folder), contract, str(self.path), self.function, backend, seed, repeat)


def harness_hash() -> str:
    return digest({path.name: source_hash(path.read_bytes()) for path in sorted(HARNESS.glob("*.py"))})


def hash_sources(workspace: Workspace, task: str, candidate: RoleFile) -> dict[str, str]:
    """Return the hashes of the harness, the task's protected files and the candidate, by name."""
    return (
        {"harness": harness_hash()} | _protected_hashes(workspace, task) | _candidate_hashes(workspace, task, candidate)
    )


def _protected_hashes(workspace: Workspace, task: str) -> dict[str, str]:
    return {key.replace(":", "", 1): found.digest for key, found in kernel_items(workspace, "", task).items()}


def _candidate_hashes(workspace: Workspace, task: str, candidate: RoleFile) -> dict[str, str]:
    sources = {"candidate": source_hash(read_bytes(candidate.path))} if candidate.path.is_file() else {}
    if candidate.path == workspace.root / task_path(task, CANDIDATE):
        helpers = (name for name in task_files(workspace, task) if is_candidate_file(name) and name != CANDIDATE)
        sources |= {name: source_hash(workspace.read(task_path(task, name))) for name in helpers}
    return sources


def changed_imports(workspace: Workspace, imported: dict[str, str]) -> list[str]:
    """Return the paths among `imported` whose files no longer have the given hashes."""
    paths = {name: workspace.root / name for name in imported}
    return changed_keys(
        imported, {name: source_hash(read_bytes(path)) for name, path in paths.items() if path.is_file()}
    )


def changed_task(workspace: Workspace, report: KernelReport) -> list[str]:
    """Return the names of the task's protected sources that differ from those that a report was made with."""
    then = {name: found for name, found in report.sources.items() if name != "harness" and not is_candidate_file(name)}
    return changed_keys(then, _protected_hashes(workspace, report.task))


def changed_candidate(
    workspace: Workspace, task: str, executables: dict[str, str], given: str | None = None
) -> list[str]:
    """Return the paths of the candidate's files that were changed, added or deleted since a receipt was made.

    `executables` is that receipt's `identity.executables`: the task's own candidate, its helpers and what it imported.
    `given` is the file that a trial ran in place of the task's own.
    """
    current = _candidate_hashes(workspace, task, RoleFile.candidate(workspace, task, given))
    own = {name: found for name, found in executables.items() if name in current or _was_in_task(workspace, name)}
    paths = [task_path(task, CANDIDATE if name == "candidate" else name) for name in changed_keys(own, current)]
    imported = {name: found for name, found in executables.items() if name not in own}
    return sorted({*paths, *changed_imports(workspace, imported)})


def _was_in_task(workspace: Workspace, name: str) -> bool:
    """Return whether a name in a receipt is one of the candidate's helpers, and not a file that it imported.

    Helpers are named from the task's folder and imports from the workspace. Both may start with `candidate`.
    """
    return is_candidate_file(name) and not (workspace.root / name).is_file()
