"""The supported architectures, and the messages between parity and the compiling process."""

from dataclasses import dataclass

from parity.kernels.harness.protocol import RoleJob, WorkerReply
from parity.schema.codec import Record, Sha256
from parity.schema.compiled import Compiled, KernelSpec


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
