"""Compiling tasks, a source file or a list of kernels, and checking the code against an architecture's limits."""

import importlib.util
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

import msgspec
from msgspec.structs import replace

from parity.errors import CANNOT_RUN, FAILED, OK, BadInput, CannotRun, unknown, worst
from parity.kernels.compiling.amdgcn import kernels_in
from parity.kernels.compiling.protocol import (
    ARCHITECTURES,
    Compiled,
    CompileReply,
    CompileReport,
    CompileRequest,
    KernelSpecs,
    Language,
    save_report,
)
from parity.kernels.files import read_contract
from parity.kernels.hip.toolchain import Toolchain, build, find_toolchain
from parity.kernels.sources import RoleFile, hash_sources
from parity.kernels.tools import CONTROLS
from parity.kernels.workers import ask, environment_for
from parity.store.host import process
from parity.store.host.console import progress
from parity.store.host.files import read_bytes
from parity.store.host.process import Child
from parity.store.host.python import python_command
from parity.store.records.codec import FORMAT, convert, now, parse_toml
from parity.store.records.judgement import Problem, Verdict
from parity.store.records.kernel_contract import Fault
from parity.store.workspace.root import Workspace

_CONTROL_SECONDS = 600.0
_CONTROL_FILES = {"HIP": ["known-bad.hip", "known-bad-lds.hip"], "FlyDSL": ["known_bad_flydsl.py"]}
_CONTROL_PROBLEMS = {"sound": [], "spill": ["spill"], "no_matrix": ["no-matrix"], "lds": ["lds"]}
"""The codes of the problems that each kernel in those files must have."""
_LDS_ERROR = re.compile(r"local memory \(\d+\) exceeds limit|Shared Memory Overflow")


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
    for arch in [*map(check_arch, dict.fromkeys(arches))]:
        try:
            for report, spills in _compile_for(arch, options):
                failed |= report.verdict == "fail"
                yield report, spills
        except CannotRun as error:
            # An architecture that cannot be checked does not erase a failure on an earlier one.
            if not failed:
                raise
            yield from ((not_compiled(name, arch, str(error)), 0) for name in options.names)


def _compile_for(arch: str, options: CompileOptions) -> Iterator[tuple[CompileReport, int]]:
    if options.source:
        yield compile_source(options.source, arch, options.includes, options.seconds, matrix=options.matrix), 0
    elif options.spec:
        report, spills = compile_specs(options.spec, arch, options.seconds), 0
        try:
            spills = check_control(arch)
        except CannotRun:
            if report.verdict != "fail":
                raise
        yield report, spills
    else:
        assert options.workspace
        is_hip = options.candidate and RoleFile.given(options.candidate).path.suffix == ".hip"
        spills = 0 if is_hip else check_control(arch)
        for task in options.tasks:
            try:
                yield compile_task(options.workspace, task, arch, options.candidate, options.seconds), spills
            except CannotRun as error:
                yield not_compiled(task, arch, str(error)), spills


def exit_status(reports: list[CompileReport], *, each_must_run: bool) -> int:
    """Return the command's exit status.

    Without `each_must_run`, a task may be skipped on an architecture that lacks its number format.
    """
    verdicts = [report.verdict for report in reports]
    lacking = [report for report in reports if report.verdict == "not-run" and (each_must_run or not report.triton)]
    missing = lacking or set(verdicts) == {"not-run"}
    return worst([FAILED if "fail" in verdicts else OK, CANNOT_RUN if missing else OK])


def check_arch(arch: str) -> str:
    if arch not in ARCHITECTURES:
        raise unknown("architecture", arch, ARCHITECTURES)
    return arch


def compile_task(workspace: Workspace, task: str, arch: str, given: str | None, seconds: float) -> CompileReport:
    """Compile every launch of every full case. Only the result for the task's own candidate is saved."""
    contract, candidate = read_contract(workspace, task), RoleFile.candidate(workspace, task, given)
    if not candidate.path.exists():
        raise CannotRun("the candidate is not implemented.")
    sources = hash_sources(workspace, task, candidate)
    job = candidate.job(workspace, task, contract, "cpu", contract.seed)
    if candidate.path.suffix == ".hip":
        answers = _compile_file(candidate, arch, [], seconds)
    else:
        answers = dict(_compile([CompileRequest(arch, case, job) for case in contract.cases], workspace.root, seconds))
    report = _controlled(_report(task, arch, answers, set(answers if contract.matrix else ())))
    report = replace(report, candidate=candidate.shown(workspace), sources=sources)
    if given is None:
        save_report(workspace, report)
    return report


def compile_specs(path: Path, arch: str, seconds: float) -> CompileReport:
    """Compile the kernels that a specification file lists."""
    specs = convert(parse_toml(read_bytes(path), str(path)), KernelSpecs, str(path)).kernels
    requests = []
    for number, spec in enumerate(specs):
        case = f"{path.name}: kernels[{number}]"
        file = path.parent / spec.file
        if not file.is_file():
            raise BadInput(f"{case}: there is no file {file}.")
        requests.append(CompileRequest(arch, case, spec=replace(spec, file=str(file.resolve()))))
    products = {request.case for request in requests if request.spec and request.spec.matrix}
    return _report(path.name, arch, dict(_compile(requests, Path.cwd(), seconds)), products)


def compile_source(source: RoleFile, arch: str, includes: list[Path], seconds: float, *, matrix: bool) -> CompileReport:
    """Compile every kernel of a HIP file, or those that a function of a Python file launches through FlyDSL."""
    answers = _compile_file(source, arch, includes, seconds)
    return _controlled(_report(source.path.name, arch, answers, set(answers if matrix else ())))


def _compile_file(source: RoleFile, arch: str, includes: list[Path], seconds: float) -> dict[str, CompileReply]:
    name = source.path.name
    if ARCHITECTURES[arch].target[0] != "hip":
        raise BadInput(f"{name} can be compiled only for AMD's architectures, not for {arch}.")
    if source.path.suffix != ".py":
        return {name: compile_hip(source.path, arch, includes, seconds)}
    request = CompileRequest(arch, name, source=(str(source.path), source.function or "main"))
    return dict(_compile([request], Path.cwd(), seconds))


def _controlled(report: CompileReport) -> CompileReport:
    """Return a report, once a pass of HIP or FlyDSL kernels is shown to mean something."""
    languages = sorted({kernel.language for kernel in report.kernels} - {"Triton"}) if report.verdict == "pass" else []
    for language in languages:
        check_controls(language, report.arch)
    return replace(report, controls=languages)


def check_controls(language: Language, arch: str) -> None:
    """Compile a sound kernel, and one that must fail each check. Raise CannotRun if any is misjudged."""
    answers = {}
    for name in _CONTROL_FILES[language]:
        [answer] = _compile_file(RoleFile(CONTROLS / name), arch, [], _CONTROL_SECONDS).values()
        if reason := answer.cannot_run or next(filterfalse(_LDS_ERROR.search, answer.errors), None):
            raise CannotRun(f"the {language} controls cannot be compiled, so no result would count: {reason}")
        for kernel in answer.kernels:
            case = re.sub(r"_\d+$", "", kernel.kernel)  # FlyDSL numbers its kernels.
            answers[case] = CompileReply(kernels=[replace(kernel, case=case)])
        if answer.errors:  # A HIP compiler stops at too much LDS.
            answers["lds"] = answer
    problems = _report("controls", arch, answers, {"sound", "no_matrix"}).problems
    for name, expected in _CONTROL_PROBLEMS.items():
        found = [problem.code for problem in problems if problem.case == name]
        if name not in answers or found != expected:
            seen = ", ".join(found) or "no problem" if name in answers else "no code"
            raise CannotRun(f"the {language} control '{name}' shows {seen}, so no result would count.")


def check_control(arch: str) -> int:
    """Compile a kernel that must spill registers, and return how many it does.

    Raise CannotRun if no spill is seen, since any kernel would then pass.
    """
    report = compile_specs(CONTROLS / f"oversized-{ARCHITECTURES[arch].target[0]}.toml", arch, _CONTROL_SECONDS)
    if "spill" not in {problem.code for problem in report.problems}:
        raise CannotRun(f"with Triton {report.triton} the oversized control shows no spill, so no result would count.")
    return report.kernels[0].spills


def not_compiled(task: str, arch: str, reason: str) -> CompileReport:
    return _report(task, arch, {"every case": CompileReply(skipped=reason.rstrip("."))}, set())


def _compile(requests: Sequence[CompileRequest], cwd: Path, seconds: float) -> Iterator[tuple[str, CompileReply]]:
    if not importlib.util.find_spec("triton"):
        raise CannotRun("compiling needs Triton. Install parity's extra `kernels`.")
    env = environment_for("cpu", {}) | {"TRITON_INTERPRET": "0"}
    child: Child | None = None
    scratch = tempfile.TemporaryDirectory(prefix="parity-compile-")
    command = python_command("parity.kernels.compiling.worker", scratch.name)
    try:
        for request in progress(requests, f"compiling for {requests[0].arch}"):
            child = child or Child(command, cwd, env, talks=True)
            try:
                answer = ask(child, msgspec.json.encode(request), seconds, CompileReply)
            except CannotRun as error:
                yield request.case, CompileReply(cannot_run=str(error))
                return
            if isinstance(answer, Fault) and "cannot open shared object file" in answer.message:
                # In older releases, FlyDSL's `compile` also tries to load the kernel.
                yield request.case, CompileReply(cannot_run=f"the compiler lacks a library: it {answer.message}.")
                return
            if isinstance(answer, Fault):
                yield request.case, CompileReply(errors=[f"the compiler {answer.message}"])
                return
            yield request.case, answer
            if answer.compiler:
                # FlyDSL shows a kernel's code only the first time that a process compiles it.
                child.stop()
                child = None
    finally:
        if child:
            child.stop()
        scratch.cleanup()


def _report(name: str, arch: str, answers: dict[str, CompileReply], products: set[str]) -> CompileReport:
    problems = []
    stops = {case: answer.cannot_run for case, answer in answers.items() if answer.cannot_run}
    for case, answer in answers.items():
        problems += [Problem("lds" if _LDS_ERROR.search(error) else "compile", error, case) for error in answer.errors]
        problems += [problem for kernel in answer.kernels for problem in _exceeded_limits(kernel, arch)]
        if not (answer.kernels or answer.errors or answer.skipped or answer.cannot_run):
            stops[case] = f"it launches no Triton kernel on case {case}, and no FlyDSL kernel."
        if case in products and answer.kernels and not any(one.matrix or one.has_dot for one in answer.kernels):
            problems.append(Problem("no-matrix", "no kernel of this product uses a matrix instruction", case))
    if stops and not problems:
        raise CannotRun(next(stops[case] for case in answers if case in stops))
    kernels = [kernel for answer in answers.values() for kernel in answer.kernels]
    skipped = {case: answer.skipped for case, answer in answers.items() if answer.skipped} | stops
    imported = {path: found for answer in answers.values() for path, found in answer.imported.items()}
    triton = max(answer.triton for answer in answers.values())
    verdict: Verdict = "fail" if problems else "pass" if kernels else "not-run"
    report = CompileReport(FORMAT, name, arch, now(), triton, "", {}, imported, kernels, skipped, problems, verdict)
    return replace(report, compilers=sorted({answer.compiler for answer in answers.values()} - {""}))


def _exceeded_limits(kernel: Compiled, arch: str) -> Iterator[Problem]:
    if kernel.spills:
        yield Problem("spill", f"{kernel.kernel} spills {kernel.spills:,} registers", kernel.case)
    elif kernel.scratch:
        yield Problem("spill", f"{kernel.kernel} keeps {kernel.scratch:,} bytes a lane in scratch memory", kernel.case)
    if kernel.shared > (limit := ARCHITECTURES[arch].shared):
        yield Problem(
            "lds", f"{kernel.kernel} needs {kernel.shared:,} bytes of LDS, and {arch} has {limit:,}", kernel.case
        )
    if kernel.has_dot and not kernel.matrix:
        yield Problem("no-matrix", f"{kernel.kernel} multiplies without a matrix instruction", kernel.case)


def compile_hip(source: Path, arch: str, includes: list[Path], seconds: float) -> CompileReply:
    """Compile a file's device code to assembly, and describe each of its kernels."""
    toolchain = find_toolchain()
    with tempfile.TemporaryDirectory(prefix="parity-hip-") as folder:
        command = [*toolchain.command(arch, Path(folder), includes), "--cuda-device-only", "-S"]
        output = Path(folder, "kernels.s")
        errors = build(command, source, output, seconds)
        kernels = [] if errors else kernels_in(output.read_text(errors="replace"), source.name, "HIP")
    if not (kernels or errors):
        raise CannotRun(f"{source.name} defines no __global__ function. A template counts once it is instantiated.")
    names = _demangled(toolchain, [kernel.kernel for kernel in kernels])
    kernels = [replace(kernel, kernel=name) for kernel, name in zip(kernels, names, strict=True)]
    return CompileReply(kernels=kernels, errors=errors, compiler=toolchain.version)


def _demangled(toolchain: Toolchain, names: list[str]) -> list[str]:
    """Return C++ names as the source has them, or unchanged where no program for that is installed."""
    program = shutil.which("llvm-cxxfilt", path=Path(toolchain.clang).parent) or shutil.which("c++filt")
    if not (program and names):
        return names
    lines = process.run([program, "-p", *names]).stdout.decode(errors="replace").splitlines()
    return lines if len(lines) == len(names) else names
