"""Compiling several tasks for several architectures."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from parity.errors import CANNOT_RUN, FAILED, OK, CannotRun, worst
from parity.kernels.compiling import gate
from parity.kernels.sources import RoleFile
from parity.schema.compiled import CompileReport
from parity.workspace.root import Workspace


@dataclass(frozen=True, slots=True)
class CompileOptions:
    """What `parity kernel compile` was asked for: tasks of a workspace, a specification, or a source file."""

    workspace: Workspace | None
    tasks: list[str]
    candidate: str | None
    spec: Path | None
    source: RoleFile | None
    includes: list[Path]
    matrix: bool
    seconds: float

    @property
    def names(self) -> list[str]:
        return [self.spec.name] if self.spec else [self.source.path.name] if self.source else self.tasks


def compile_all(options: CompileOptions, arches: list[str]) -> Iterator[tuple[CompileReport, int]]:
    """Yield a report for each task and architecture, with the number of registers that Triton's control spilled.

    The control is a kernel that must spill. The number is 0 if it was not checked.
    """
    failed = False
    for arch in [*map(gate.check_arch, dict.fromkeys(arches))]:
        try:
            for report, spills in _compile_for(arch, options):
                failed |= report.verdict == "fail"
                yield report, spills
        except CannotRun as error:
            # An architecture that cannot be checked does not erase a failure on an earlier one.
            if not failed:
                raise
            yield from ((gate.not_compiled(name, arch, str(error)), 0) for name in options.names)


def _compile_for(arch: str, options: CompileOptions) -> Iterator[tuple[CompileReport, int]]:
    if options.source:
        yield gate.compile_source(options.source, arch, options.includes, options.seconds, matrix=options.matrix), 0
    elif options.spec:
        report, spills = gate.compile_specs(options.spec, arch, options.seconds), 0
        try:
            spills = gate.check_control(arch)
        except CannotRun:
            if report.verdict != "fail":
                raise
        yield report, spills
    else:
        assert options.workspace
        is_hip = options.candidate and RoleFile.given(options.candidate).path.suffix == ".hip"
        spills = 0 if is_hip else gate.check_control(arch)
        for task in options.tasks:
            try:
                yield gate.compile_task(options.workspace, task, arch, options.candidate, options.seconds), spills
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
