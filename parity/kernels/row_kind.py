"""The kind of row that holds a GPU kernel to its contract.

The guard loads this module without NumPy or torch, so whatever runs or shows a kernel is imported where it is used.
"""

import re
from collections.abc import Callable
from typing import Any

from parity.kernels.files import CANDIDATE, TOOLS, is_candidate_file, kernel_items, task_path
from parity.store.records.job import Measurement
from parity.store.records.judgement import Problem
from parity.store.records.kernel_report import CaseTiming
from parity.store.records.keys import Key
from parity.store.records.receipt import Identity, Receipt
from parity.store.records.row import Row
from parity.store.workspace.items import Items, item
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import RowKind
from parity.store.workspace.tree import Tree

_MEASURED = ("error", "inexact", "slow", "unseen-cost", "flaky", "range", "race", "wears-out", "unlisted-shape")
"""The codes of problems whose messages hold measured values, which vary between runs."""


class KernelRow(RowKind):
    rests_on_repository = False  # a receipt lists the task's files and all that they import
    starts_own_processes = True
    has_timings = True

    def measure(self, job: JobSpec) -> Measurement:
        from parity.kernels.run import measure

        return measure(job)

    def why_receipt_is_invalid(self, job: JobSpec, receipt: Receipt) -> str | None:
        from parity.kernels.verify import why_pass_is_invalid

        return why_pass_is_invalid(job, receipt) if receipt.verdict == "pass" else None

    def protected_values(self, tree: Tree, path: str, name: str, row: Row) -> Items:
        return {Key.of("pin", name): item(path, {"kernel": row.kernel}), **kernel_items(tree, name, str(row.kernel))}

    def reads(self, row: Row, path: str) -> bool:
        return path.startswith((f"{task_path(str(row.kernel))}/", TOOLS))

    def changed_files(self, job: JobSpec, ran: Identity) -> list[str]:
        from parity.kernels.sources import changed_candidate

        changed = changed_candidate(job.workspace, str(job.row.kernel), ran.executables, job.options.trial.candidate)
        return ["candidate"] if changed else []

    def tested_sources(self, tree: Tree, pin: dict[str, Any], ran: Identity) -> dict[str, str]:
        def path_of(name: str) -> str:
            # A receipt names the candidate's helpers from the task's folder, and its imports from the workspace.
            if name == "candidate":
                return task_path(pin["kernel"], CANDIDATE)
            return task_path(pin["kernel"], name) if is_candidate_file(name) and not tree.has(name) else name

        in_workspace = {name: digest for name, digest in ran.executables.items() if not name.startswith("/")}
        return {path_of(name): digest for name, digest in in_workspace.items()} if "kernel" in pin else {}

    def problem_detail(self, receipt: Receipt, problem: Problem, normalize: Callable[[str], str]) -> str | None:
        from parity.kernels.judge import ONLY_ADDED

        if problem.code in _MEASURED:
            return problem.message.partition(":")[0]  # the role, such as "candidate"
        # A fault's message ends with the checks that happened to meet it, in brackets. The cause that an added
        # check gives is prose, and no part of the symptom either.
        return normalize(re.sub(r" \([^()]*\)$", "", problem.message).partition(ONLY_ADDED)[0])

    def receipt_lines(self, receipt: Receipt) -> list[str]:
        from parity.kernels.text import kernel_lines

        return list(kernel_lines(receipt))

    def receipt_json(self, receipt: Receipt) -> dict[str, Any]:
        from parity.kernels.text import kernel_json

        return kernel_json(receipt)

    def timings(self, receipt: Receipt) -> list[CaseTiming]:
        """Return the timings of a pass. A wrong kernel's speed is not worth showing."""
        if (report := receipt.kernel) is None or receipt.verdict != "pass":
            return []
        times = {
            case: {str(role): time for role in report.roles if (time := report.time(role, case))}
            for case in report.cases
        }
        return [CaseTiming(case, roles, report.speedup(case)) for case, roles in times.items() if roles]

    def compile_states(self, workspace: Workspace, row: Row) -> dict[str, str]:
        from parity.kernels.compiling.protocol import compile_states

        return compile_states(workspace, str(row.kernel))
