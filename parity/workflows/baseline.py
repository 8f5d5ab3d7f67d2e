"""Did it fail before my change? The same target, run in a clean worktree of another commit."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.host.console import note
from parity.ledger import receipts
from parity.ledger.receipts import StoredReceipt
from parity.review.symptoms import symptoms_of
from parity.schema.receipt import Receipt
from parity.workflows.build import build
from parity.workflows.measure import LoadedTarget, RunOptions, measure
from parity.workflows.plan import JobSpec, task_for
from parity.workflows.run import run_target
from parity.workspace.root import Workspace

Conclusion = Literal["predates", "differs", "introduced", "fixed", "passes", "unknown"]


@dataclass(frozen=True, slots=True)
class Baseline:
    ref: str
    commit: str
    conclusion: Conclusion
    sealed: StoredReceipt | None = None
    reason: str | None = None


def resolve_ref(workspace: Workspace, ref: str) -> str:
    if not (commit := workspace.need_repository("--against").commit(ref)):
        raise BadInput(f"unknown commit '{ref}'. Fetch it, or name one that this clone has.")
    return commit


def baseline(workspace: Workspace, ref: str, task: JobSpec, options: RunOptions, current: Receipt) -> Baseline:
    """The receipt is kept apart from the ledger, since it says nothing of the tree as it is now."""
    commit, repository = resolve_ref(workspace, ref), workspace.need_repository("--against")
    note(f"running {task} at {ref}")
    try:
        with repository.worktree(commit) as top:
            (top / repository.prefix).mkdir(parents=True, exist_ok=True)
            earlier = _run_in(Workspace(top / repository.prefix), workspace, task, options)
    except (BadInput, CannotRun) as error:
        return Baseline(ref, commit, "unknown", reason=str(error))
    receipts.store(workspace, sealed := receipts.seal(earlier), aside=True)
    return Baseline(ref, commit, _conclusion(earlier, current), sealed)


def _run_in(old: Workspace, workspace: Workspace, task: JobSpec, options: RunOptions) -> Receipt:
    """With that commit's own row and goldens or, where it lacks the target, with today's."""
    try:
        then, source = task_for(old, task.row_name, task.target_name), old
    except BadInput:
        if task.row.kernel:
            raise
        then, source = task, workspace
    if then.target.borrows_server:
        raise CannotRun("the server at its `url` is not that commit's. Give the target a `serve` command.")
    build(old, replace(then.target, build=_moved(then.target.build or task.target.build, workspace, old)))
    if then.row.kernel:
        return run_target(old, then, dataclasses.replace(options, build=False))
    pin = then.row.model
    if pin.path and not options.weights and not all((old.root / pin.path / name).exists() for name in pin.files):
        options = dataclasses.replace(options, weights=workspace.root / Path(pin.path).expanduser())
    programs = {name: _moved(getattr(then.target, name), workspace, old) for name in ("command", "serve")}
    subject = LoadedTarget.read(source, then.row_name, then.row, then.target_name)
    return measure(dataclasses.replace(subject, workspace=old, target=replace(then.target, **programs)), options)


def _moved(argv: list[str] | None, workspace: Workspace, old: Workspace) -> list[str] | None:
    """An absolute path into the repository must lead to the old commit's file, where it has one."""
    here, there = (each.need_repository("--against").top for each in (workspace, old))

    def moved(argument: str) -> str:
        path = Path(argument)
        if path.is_relative_to(here) and (there / path.relative_to(here)).exists():
            return str(there / path.relative_to(here))
        return argument

    return argv and [moved(argument) for argument in argv]


def _conclusion(earlier: Receipt, current: Receipt) -> Conclusion:
    if "not-run" in (earlier.verdict, current.verdict):
        return "unknown"
    if current.verdict == "pass":
        return "passes" if earlier.verdict == "pass" else "fixed"
    if earlier.verdict == "pass":
        return "introduced"
    return "predates" if symptoms_of(earlier) == symptoms_of(current) else "differs"
