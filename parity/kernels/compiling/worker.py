"""The compiling process. A candidate is called on tensors that have no data, and each launch is only compiled."""

import re
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import Mock, patch

import msgspec
import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import Autotuner, JITFunction, KernelInterface

from parity.errors import BadInput, CannotRun, unknown
from parity.kernels.compiling import fly
from parity.kernels.compiling.protocol import ARCHITECTURES, Compiled, CompileReply, CompileRequest, KernelSpec
from parity.kernels.compiling.signature import resolve
from parity.kernels.harness.launches import LAUNCHES
from parity.kernels.harness.loading import RoleFailed, describe_error, load_kernel, load_module, role_errors
from parity.kernels.harness.protocol import RoleJob
from parity.kernels.harness.stand_in import stand_in_for
from parity.kernels.harness.task import KernelTask, Operands, tensors_of
from parity.kernels.harness.worker import imported, open_task, serve
from parity.store.host import process


class LaunchCompiler:
    """Compiles a candidate's launches through Triton's own launch path, so that the code is what a GPU would get."""

    def __init__(self, job: RoleJob, arch: str) -> None:
        self._job, self._arch, self._file = job, arch, Path(job.file)
        self._compiled: dict[str, Any] = {}
        self._errors: list[str] = []
        self._take_over_launches()
        self._task = open_task(job, torch.device("meta"))
        self._modules = set(sys.modules)
        self._kernel = load_kernel(self._file, job.function, arch)

    def case(self, case: str) -> CompileReply:
        arguments = self._task.arguments(case, self._shapes(case))
        formats = {str(tensor.dtype).removeprefix("torch.") for tensor in tensors_of(arguments).values()}
        if unsupported_formats := formats.intersection(ARCHITECTURES[self._arch].unsupported_formats):
            return CompileReply(skipped=f"{self._arch} has no {min(unsupported_formats)}")
        self._compiled, self._errors = {}, []
        try:
            with role_errors(self._file):
                self._kernel(**arguments)
        except (RoleFailed, CannotRun):
            # A launch that did not compile has failed, whatever stopped the call after it.
            if not self._errors:
                raise
        kernels = [describe(case, kernel) for kernel in self._compiled.values()]
        return CompileReply(kernels=kernels, errors=self._errors, imported=imported(self._job, self._modules))

    def _shapes(self, case: str) -> Operands:
        try:
            return self._task.inputs(case, "first")
        except BadInput:
            # Some generators look at the values that they have drawn.
            real = KernelTask(Path(self._job.folder), self._job.contract, torch.device("cpu"), self._job.seed)
            inputs = real.inputs(case, "first")
            return inputs | {name: tensor.to("meta") for name, tensor in tensors_of(inputs).items()}

    def _take_over_launches(self) -> None:
        stand_in_for(ARCHITECTURES[self._arch].target, torch.device("meta"))
        LAUNCHES.watch(self._arch)
        launch = JITFunction.run

        def compile_only(function: Any, *arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
            try:
                kernel = launch(function, *arguments, grid=grid, warmup=True, **keywords)
            except Exception as error:
                self._errors.append(f"{function.__name__} does not compile: {describe_error(error, self._file)}")
                return None
            return self._compiled.setdefault(kernel.hash, kernel)

        def every_choice(tuner: Any, *arguments: Any, **keywords: Any) -> None:
            tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
            for config in tuner.prune_configs(keywords):
                tuner.fn.run(*arguments, **keywords, **config.all_kwargs())

        JITFunction.run, Autotuner.run = compile_only, every_choice


def compile_spec(spec: KernelSpec, arch: str, where: str) -> CompileReply:
    file = Path(spec.file)
    sys.path.append(str(file.parent))
    with role_errors(file):
        members = vars(load_module(file))
    kernels = {name: member for name, member in members.items() if isinstance(member, KernelInterface)}
    if spec.function not in kernels:
        raise unknown("Triton kernel", spec.function, kernels, where)
    function = kernels[spec.function]
    while not isinstance(function, JITFunction):
        function = function.fn
    declared = [parameter.name for parameter in function.params if parameter.is_constexpr]
    arguments = resolve(spec, function.arg_names, declared, where)
    target = GPUTarget(*ARCHITECTURES[arch].target)
    known = vars(make_backend(target).parse_options({}))
    if unknown_options := spec.options.keys() - known.keys():
        raise unknown("option", min(unknown_options), known, where)
    hints = {(index,): [["tt.divisibility", 16]] for index in arguments.aligned}
    try:
        kernel = triton.compile(ASTSource(function, arguments.types, arguments.constants, hints), target, spec.options)
    except Exception as error:
        return CompileReply(errors=[f"{spec.function} does not compile: {describe_error(error, file)}"])
    return CompileReply(kernels=[describe(where, kernel)])


def call_source(file: Path, function: str, arch: str) -> CompileReply:
    """Call a function that takes no arguments, so that FlyDSL compiles whatever it launches."""
    stand_in_for(ARCHITECTURES[arch].target, torch.device("meta"))
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(file.parent))  # as for a script
    with role_errors(file):
        found = getattr(load_module(file), function, None)
        if not callable(found):
            raise BadInput(f"{file.name} defines no {function}(), to launch each kernel on CPU or meta tensors.")
        found()
    return CompileReply()


def main() -> NoReturn:
    compiler: LaunchCompiler | None = None
    dumps: fly.FlyDumps | None = None
    # A FlyDSL launcher takes the stream as an argument.
    stream = Mock(spec=["cuda_stream"], cuda_stream=0)
    patch.multiple(torch.cuda, current_stream=lambda device=None: stream, stream=nullcontext).start()

    def answer(line: bytes) -> CompileReply:
        nonlocal compiler, dumps
        request = msgspec.json.decode(line, type=CompileRequest)
        dumps = dumps or fly.FlyDumps(request.arch, Path(tempfile.mkdtemp(dir=sys.argv[1])))
        try:
            if request.spec:
                found = compile_spec(request.spec, request.arch, request.case)
            elif request.source:
                found = call_source(Path(request.source[0]), request.source[1], request.arch)
            else:
                assert request.job
                compiler = compiler or LaunchCompiler(request.job, request.arch)
                found = compiler.case(request.case)
        except RoleFailed as failure:
            if failure.stub:
                raise CannotRun("the candidate is not implemented.") from None
            if fly.is_compile_error(failure):
                return CompileReply(compiler=fly.version(), errors=[f"it does not compile: {failure}"])
            if request.source:
                raise CannotRun(f"{request.case} stopped before its kernels were compiled ({failure}).") from None
            raise CannotRun(f"it cannot be called without a GPU ({failure}). Name its kernels with --spec.") from None
        if kernels := dumps.new_kernels(request.case):
            found = replace(found, kernels=[*found.kernels, *kernels], compiler=fly.version())
        return replace(found, triton=triton.__version__)

    serve(answer, CompileReply)


def describe(case: str, kernel: Any) -> Compiled:
    code, metadata = kernel.asm, kernel.metadata
    if "amdgcn" in code:
        text = code["amdgcn"]
        registers = _largest_match(r"\.vgpr_count:\s*(\d+)", text)
        spills = _largest_match(r"\.vgpr_spill_count:\s*(\d+)", text) + _largest_match(
            r"\.sgpr_spill_count:\s*(\d+)", text
        )
        matrix = re.findall(r"^\s*(v_s?mfmac?_\w+)", text, re.MULTILINE)
    else:
        usage = _usage(code["cubin"])
        registers, spills = _largest_match(r"\bREG:(\d+)", usage), _largest_match(r"\bSTACK:(\d+)", usage) // 4
        matrix = re.findall(r"\b(wgmma\.mma_async|mma\.sync)(?:\.\w+)*?(\.m\d+n\d+k\d+)", code["ptx"])
        matrix = [name.partition(".")[0] + shape for name, shape in matrix]
    names = kernel.src.fn.arg_names
    constants = {names[path[0]]: _plain(value) for path, value in kernel.src.constants.items()}
    settings = constants | {"num_warps": metadata.num_warps, "num_stages": metadata.num_stages}
    has_dot = re.search(r"\btt\.dot", code["ttir"]) is not None
    return Compiled(case, kernel.name, settings, registers, spills, metadata.shared, dict(Counter(matrix)), has_dot)


def _plain(value: Any) -> Any:
    value = getattr(value, "value", value)
    return value if isinstance(value, bool | int | None) else str(value)[:40]


def _usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return process.run([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]).stdout.decode()


def _largest_match(pattern: str, text: str) -> int:
    if not (found := re.findall(pattern, text)):
        raise CannotRun(f"parity cannot read the register counts in the code of Triton {triton.__version__}.")
    return max(map(int, found))
