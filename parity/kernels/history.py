"""What a row's past adds to a run: whether it has had a candidate, and the shapes on which one failed."""

from parity.kernels.files import CANDIDATE, task_path
from parity.ledger import receipts
from parity.ledger.index import Ledger
from parity.workspace.root import Workspace


def failed_cases(workspace: Workspace, row: str, backend: str) -> list[str]:
    """Return the cases that a row's findings name. A shape among them is checked for good, not left to chance."""
    paths = (
        path for path in workspace.list("findings") if path.startswith(f"findings/{row}-") and "/receipts/" in path
    )
    found = [receipts.parse_stored(workspace.read(path), path).receipt for path in paths if path.endswith(".json")]
    own = [receipt for receipt in found if (receipt.row, receipt.backend) == (row, backend)]
    own.sort(key=lambda receipt: receipt.created)
    return [problem.case for receipt in own for problem in receipt.judgement.problems if problem.case]


def had_candidate(workspace: Workspace, task: str, row: str | None) -> bool:
    """Return whether the row has passed here, or git holds a version of the task's candidate that was no stub."""
    if row and any(entry.verdict == "pass" and not entry.partial for entry in Ledger(workspace).history(row)):
        return True
    if not (repository := workspace.repository):
        return False
    path = repository.prefix + task_path(task, CANDIDATE)
    commits = repository.ask("log", "--format=%H", "--diff-filter=AM", "--", path) or ""
    return any(b"NotImplementedError" not in repository.git("show", f"{commit}:{path}") for commit in commits.split())
