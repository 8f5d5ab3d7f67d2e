"""What to compile and for which architecture, what the code needs, and the results that `parity status` shows."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from parity.errors import BadInput
from parity.kernels.harness.protocol import RoleJob, WorkerReply
from parity.kernels.sources import RoleFile, changed_imports, hash_sources
from parity.store.host.files import read_bytes, write_atomic
from parity.store.records.codec import FORMAT, Record, Sha256, convert, parse_json, readable
from parity.store.records.judgement import Problem, Verdict
from parity.store.workspace.root import Workspace

Constant = bool | int | float | str
Language = Literal["Triton", "HIP", "FlyDSL"]


class KernelSpec(Record):
    """One Triton kernel, with its arguments spelt out. A key is an argument's name or its position from zero."""

    file: str
    function: str
    signature: dict[str, str]
    constexprs: dict[str, Constant] | list[Constant] = {}
    options: dict[str, Constant] = {}
    matrix: bool = False


class KernelSpecs(Record):
    kernels: Annotated[list[KernelSpec], Meta(min_length=1)]
    format: int = FORMAT


class Compiled(Record):
    case: str
    kernel: str
    settings: dict[str, Any]
    registers: int
    spills: int
    shared: int
    """Bytes of LDS, or of NVIDIA's shared memory."""
    matrix: dict[str, int]
    """How often each matrix instruction occurs in the code."""
    has_dot: bool
    language: Language = "Triton"
    scratch: int = 0
    """Bytes that each lane keeps in memory, whether spilled or an array that was never in registers."""


class CompileReport(Record):
    """The result of compiling one task. It never becomes a receipt, since compiling shows nothing about outputs."""

    format: int
    task: str
    arch: str
    created: str
    triton: str
    candidate: str
    sources: dict[str, Sha256]
    imported: dict[str, Sha256]
    kernels: list[Compiled]
    skipped: dict[str, str]
    """Why each of these cases was not compiled."""
    problems: list[Problem]
    verdict: Verdict
    compilers: list[str] = []
    """Those other than Triton, with their versions."""
    controls: list[Language] = []
    """The languages other than Triton whose known-bad controls were all caught."""


@dataclass(frozen=True, slots=True)
class Architecture:
    target: tuple[str, str | int, int]
    """The arguments of Triton's GPUTarget."""
    shared: int
    """The most bytes of LDS or shared memory that one program may have."""
    unsupported_formats: tuple[str, ...]
    """The FP8 formats that its matrix units do not read."""


_OCP, _FNUZ = ("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fnuz", "float8_e5m2fnuz")
ARCHITECTURES = {
    "gfx950": Architecture(("hip", "gfx950", 64), 160 << 10, _FNUZ),
    "gfx942": Architecture(("hip", "gfx942", 64), 64 << 10, _OCP),
    "sm_90": Architecture(("cuda", 90, 32), 227 << 10, _FNUZ),
}


class CompileRequest(Record):
    """A request to compile one case of a job, one specification, or what one function of a file launches."""

    arch: str
    case: str
    job: RoleJob | None = None
    spec: KernelSpec | None = None
    source: tuple[str, str] | None = None
    """A Python file, and the name of a function in it that takes no arguments."""


class CompileReply(WorkerReply):
    triton: str = ""
    compiler: str = ""
    """The compiler and its version, if it is not Triton."""
    kernels: list[Compiled] = []
    errors: list[str] = []
    skipped: str | None = None
    imported: dict[str, Sha256] = {}


def save_report(workspace: Workspace, report: CompileReport) -> None:
    write_atomic(_path(workspace, report.task, report.arch), readable(report))


def _path(workspace: Workspace, task: str, arch: str) -> Path:
    return workspace.state / "compiled" / f"{task}.{arch}.json"


def compile_states(workspace: Workspace, task: str) -> dict[str, str]:
    """Return `compiles`, `fails` or `stale` for each architecture that the task was compiled for here."""
    states, current = {}, hash_sources(workspace, task, RoleFile.candidate(workspace, task, None))
    for arch in ARCHITECTURES:
        with suppress(BadInput):
            path = _path(workspace, task, arch)
            report = convert(parse_json(read_bytes(path), str(path)), CompileReport, str(path))
            if report.sources != current or changed_imports(workspace, report.imported):
                states[arch] = "stale"
            elif report.verdict != "not-run":
                states[arch] = "compiles" if report.verdict == "pass" else "fails"
    return states
