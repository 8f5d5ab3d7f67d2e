"""The kind of row that holds a GPU kernel to its contract.

The guard loads this module without NumPy or torch, so whatever runs or shows a kernel is imported where it is used.
"""

from typing import Any

from parity.kernels.files import TOOLS, kernel_items, task_path
from parity.schema.job import Measurement
from parity.schema.kernel import CaseTiming
from parity.schema.keys import Key
from parity.schema.receipt import Identity, Receipt
from parity.schema.row import Row
from parity.workspace.items import Items, item
from parity.workspace.job import JobSpec
from parity.workspace.root import Workspace
from parity.workspace.row_kind import RowKind
from parity.workspace.tree import Tree


class KernelRow(RowKind):
    rests_on_repository = False  # a receipt lists the task's files and all that they import
    starts_own_processes = True

    def measure(self, job: JobSpec) -> Measurement:
        from parity.kernels.measure import measure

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

    def receipt_lines(self, receipt: Receipt) -> list[str]:
        from parity.kernels.text import kernel_lines

        return list(kernel_lines(receipt))

    def receipt_json(self, receipt: Receipt) -> dict[str, Any]:
        from parity.kernels.text import kernel_json

        return kernel_json(receipt)

    def timings(self, receipt: Receipt) -> list[CaseTiming]:
        """A kernel that is wrong has no time worth showing."""
        if (report := receipt.kernel) is None or receipt.verdict != "pass":
            return []
        times = {
            case: {str(role): time for role in report.roles if (time := report.time(role, case))}
            for case in report.cases
        }
        return [CaseTiming(case, roles, report.speedup(case)) for case, roles in times.items() if roles]

    def compile_states(self, workspace: Workspace, row: Row) -> dict[str, str]:
        from parity.kernels.compiling.gate import compile_states

        return compile_states(workspace, str(row.kernel))
