"""Compiling several tasks for several architectures."""

from collections.abc import Iterator
from pathlib import Path

from parity.errors import CANNOT_RUN, FAILED, OK, CannotRun, worst
from parity.kernels.compiling import gate
from parity.schema.compiled import CompileReport
from parity.workspace.root import Workspace


def compile_all(
    workspace: Workspace | None,
    tasks: list[str],
    spec: Path | None,
    arches: list[str],
    candidate: str | None,
    seconds: float,
) -> Iterator[tuple[CompileReport, int]]:
    """Yield a report for each task and architecture, with the number of registers that the control spilled.

    The control is a kernel that must spill. The number is 0 if it could not be checked.
    """
    failed = False
    for arch in [*map(gate.check_arch, dict.fromkeys(arches))]:
        try:
            for report, spills in _compile_for(arch, workspace, tasks, spec, candidate, seconds):
                failed |= report.verdict == "fail"
                yield report, spills
        except CannotRun as error:
            # An architecture that cannot be checked does not erase a failure on an earlier one.
            if not failed:
                raise
            yield from ((gate.not_compiled(name, arch, str(error)), 0) for name in ([spec.name] if spec else tasks))


def _compile_for(
    arch: str, workspace: Workspace | None, tasks: list[str], spec: Path | None, candidate: str | None, seconds: float
) -> Iterator[tuple[CompileReport, int]]:
    spills = gate.check_control(arch) if not spec else 0
    if spec:
        report = gate.compile_specs(spec, arch, seconds)
        try:
            spills = gate.check_control(arch)
        except CannotRun:
            if report.verdict != "fail":
                raise
        yield report, spills
    for task in tasks:
        assert workspace
        try:
            yield gate.compile_task(workspace, task, arch, candidate, seconds), spills
        except CannotRun as error:
            yield gate.not_compiled(task, arch, str(error)), spills


def exit_status(reports: list[CompileReport], *, each_must_run: bool) -> int:
    """Return the command's exit status.

    Without `each_must_run`, a task may be skipped on an architecture that lacks its number format.
    """
    verdicts = [report.verdict for report in reports]
    lacking = [report for report in reports if report.verdict == "not-run" and (each_must_run or not report.triton)]
    missing = lacking or set(verdicts) == {"not-run"}
    return worst([FAILED if "fail" in verdicts else OK, CANNOT_RUN if missing else OK])
