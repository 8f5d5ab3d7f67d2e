"""The files that a patched run rests on, and whether it shows that its patch took part in producing the tokens."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from parity.errors import BadInput, DidNotStart
from parity.kernels.files import CANDIDATE, TASKS, is_candidate_file, shown_path, source_hash, task_files, task_path
from parity.store.host.files import read_bytes
from parity.store.records.changes import changed_keys
from parity.store.records.labels import Label
from parity.store.records.receipt import Identity
from parity.store.records.row import Target
from parity.store.records.target_table import TransformersTarget
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row


def kernel_row_of(target: Target) -> str | None:
    """Return the kernel row whose candidate a target's patch is given, if there is one."""
    return target.kernel_row if isinstance(target, TransformersTarget) else None


@dataclass(frozen=True, slots=True)
class Patch:
    """What a target's `patch` and `kernel_row` name."""

    workspace: Workspace
    file: Path
    function: str
    task: str | None

    @classmethod
    def of(cls, workspace: Workspace, target: Target) -> Self:
        file, _, function = str(target.patch_function).rpartition(":")
        task = None
        if (row := kernel_row_of(target)) and not (task := read_row(workspace, row).kernel):
            raise BadInput(f"a target's `kernel_row` must name a kernel row, and '{row}' is not one.")
        return cls(workspace, (workspace.root / file).resolve(), function, task)

    @property
    def candidate(self) -> Path | None:
        return self.workspace.root / task_path(self.task, CANDIDATE) if self.task else None

    def check_files(self) -> None:
        for path in filter(None, (self.file, self.candidate)):
            if not path.is_file():
                name = shown_path(self.workspace.root, path)
                raise DidNotStart(f"the target's patch needs {name}, which is missing. Paths start at the workspace.")

    def hashes(self) -> dict[str, str]:
        """Return the hashes of the patch's file, the candidate and its helpers, by their paths in the workspace."""
        names = filter(is_candidate_file, task_files(self.workspace, self.task)) if self.task else ()
        root = self.workspace.root
        return hash_files(root, [self.file, *(root / task_path(str(self.task), name) for name in names)])


def hash_files(root: Path, paths: list[Path]) -> dict[str, str]:
    return {shown_path(root, path): source_hash(read_bytes(path)) for path in paths if path.is_file()}


def tested_files(ran: Identity) -> dict[str, str]:
    """Return the hashes of the files that a patched run was made from, by their paths in the workspace."""
    return {name: ran.executables.get(name, "") for name in ran.patch.files} if ran.patch else {}


def changed_patch(workspace: Workspace, target: Target, ran: Identity) -> list[str]:
    """Return `candidate`, `patch`, both or neither, for what has changed since a run."""
    then = tested_files(ran)
    now = hash_files(workspace.root, [workspace.root / name for name in then])
    with suppress(BadInput):
        changed = changed_keys(then, now | Patch.of(workspace, target).hashes())
        return sorted({"candidate" if name.startswith(f"{TASKS}/") else "patch" for name in changed})
    return ["kernel row"]


def why_unproven(target: Target, ran: Identity) -> str | None:
    """Return why a run of this target cannot be a pass, however well its tokens match."""
    if not (name := target.patch_function):
        return None
    if not (patch := ran.patch):
        return f"nothing shows that the patch {name} was applied"
    if row := kernel_row_of(target):
        if not patch.kernel_calls:
            return f"the patched model never called the candidate of {row}"
    elif not (patch.called or patch.uncalled):
        return f"the patch {name} changed none of the code that the model runs"
    if patch.uncalled:
        return f"the model never called {'; '.join(patch.uncalled[:3])}, which the patch put in place"
    if patch.emulated:
        return "Triton's interpreter emulated the kernel on the CPU. Only a run on a GPU can pass"
    if row and not patch.kernel_matters:
        return f"the model gives the same output without the candidate of {row}, so its result is not used"
    return None


def patch_labels(target: Target, ran: Identity) -> list[str]:
    if not (name := target.patch_function) or not (patch := ran.patch):
        return []
    labels = [Label.PATCHED.text(name)]
    if row := kernel_row_of(target):
        labels.append(Label.KERNEL_CALLS.text(f"{patch.kernel_calls:,}", row))
    return labels + [Label.EMULATED.text()] * patch.emulated
