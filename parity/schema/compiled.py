"""Records for compiling kernels without their GPU: what to compile, and the resources that the code needs."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from parity.schema.codec import FORMAT, Record, Sha256
from parity.schema.judgement import Problem, Verdict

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
