"""Telling a task that has no candidate yet from one whose candidate was deleted or replaced by a stub."""

from parity.kernels.files import CANDIDATE, task_path
from parity.ledger.index import Ledger
from parity.workspace.root import Workspace


def had_candidate(workspace: Workspace, task: str, row: str | None) -> bool:
    """Return whether the row has passed here, or git holds a version of the task's candidate that was no stub."""
    if row and any(entry.verdict == "pass" and not entry.partial for entry in Ledger(workspace).history(row)):
        return True
    if not (repository := workspace.repository):
        return False
    path = repository.prefix + task_path(task, CANDIDATE)
    commits = repository.ask("log", "--format=%H", "--diff-filter=AM", "--", path) or ""
    return any(b"NotImplementedError" not in repository.git("show", f"{commit}:{path}") for commit in commits.split())
