"""The results of a whole command, with where their rows now stand, and its exit status."""

from dataclasses import dataclass, field
from typing import Literal

from parity.errors import CANNOT_RUN, FAILED, OK, worst
from parity.run.result import RunResult
from parity.run.status.overview import Status, overview
from parity.store.host import actions
from parity.store.records.keys import Key
from parity.store.workspace.goldens import quantized_path
from parity.store.workspace.root import Workspace

BISECT_SKIP = 125
"""The exit status with which `git bisect run` skips a commit."""

MustRun = Literal["each target", "each row", "any target"]
"""What must have given a verdict for the exit status to be 0."""


@dataclass(frozen=True, slots=True)
class RunSummary:
    results: list[RunResult]
    rows: dict[str, Status]
    failing_targets: dict[str, list[str]]
    """By row, every target that is failing now, whether or not it was run."""
    self_reviewed: bool
    must_run: MustRun
    allow_known: bool = False
    only: bool = False
    """Whether only these runs count toward the exit status, whatever the rest of their rows do."""
    uncommitted_goldens: list[str] = field(default_factory=list)
    """The goldens of quantized targets that CI made itself, and will throw away."""

    @classmethod
    def of(
        cls,
        workspace: Workspace,
        results: list[RunResult],
        must_run: MustRun,
        *,
        allow_known: bool = False,
        only: bool = False,
    ) -> "RunSummary":
        seen = overview(workspace, list(dict.fromkeys(result.row for result in results)))
        rows = {row.row: row.status for row in seen.rows}
        # A failure that could not be saved is in no ledger.
        rows |= {result.row: "failing" for result in results if result.unsaved and result.verdict == "fail"}
        failing = {row.row: [each.target for each in row.targets if each.status == "failing"] for row in seen.rows}
        goldens = _uncommitted_goldens(workspace, results) if allow_known or actions.in_actions() else []
        return cls(results, rows, failing, seen.self_review, must_run, allow_known, only, goldens)

    @property
    def exit_status(self) -> int:
        statuses = [result.exit_status(allow_known=self.allow_known) for result in self.results]
        if self._has_failing_row() or self.uncommitted_goldens:
            statuses.append(FAILED)
        ran = [result.row for result in self.results if result.verdict != "not-run"]
        has_run = {
            "each target": len(ran) == len(self.results),
            "each row": self.rows.keys() <= {*ran},
            "any target": True,
        }
        return worst([*statuses, OK if ran and has_run[self.must_run] else CANNOT_RUN])

    @property
    def bisect_status(self) -> int:
        verdicts = {result.verdict for result in self.results}
        return FAILED if "fail" in verdicts else OK if verdicts == {"pass"} else BISECT_SKIP

    def _has_failing_row(self) -> bool:
        """With `only`, a target that passed still counts as failing while a finding of its own is open."""
        if self.allow_known:
            return False
        if not self.only:
            return "failing" in self.rows.values()
        counted = (each for each in self.results if not (each.stored and each.stored.receipt.scope == "trial"))
        return any(each.target in self.failing_targets.get(each.row, ()) for each in counted)


def _uncommitted_goldens(workspace: Workspace, results: list[RunResult]) -> list[str]:
    ran = [result.stored.receipt for result in results if result.stored]
    quantized = [run for run in ran if Key.of("quantized", run.row, run.target) in run.inputs]
    paths, repository = [quantized_path(run.row, run.target) for run in quantized], workspace.repository
    return [path for path in paths if repository and not repository.git("ls-files", "--", repository.prefix + path)]
