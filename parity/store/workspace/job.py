"""A job: one target of one row, with the options to run it by."""

from dataclasses import dataclass, field, replace
from typing import Any

from parity.store.records.job import RunOptions
from parity.store.records.row import Row, Target
from parity.store.workspace.root import Workspace


@dataclass(frozen=True, slots=True, eq=False)
class JobSpec:
    workspace: Workspace
    row_name: str
    row: Row
    target_name: str
    options: RunOptions = field(default_factory=RunOptions)
    goldens_from: Workspace | None = None
    """The workspace to read the row's files from, where the job runs in a checkout of a commit that lacks them."""

    @property
    def target(self) -> Target:
        return self.row.targets[self.target_name]

    @property
    def engine_workspace(self) -> Workspace:
        """Where the engine starts, and so where the target's relative paths begin."""
        return Workspace(self.options.engine_folder) if self.options.engine_folder else self.workspace

    @property
    def table(self) -> str:
        """Where the target is defined, for messages."""
        return f"models/{self.row_name}.toml: [targets.{self.target_name}]"

    def with_options(self, **changes: Any) -> "JobSpec":
        return replace(self, options=replace(self.options, **changes))

    def __str__(self) -> str:
        return f"{self.row_name} {self.target_name}"
