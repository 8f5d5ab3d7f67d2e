"""Compiling the kernels of a HIP source file to assembly."""

import shutil
import tempfile
from pathlib import Path

from msgspec.structs import replace

from parity.errors import CannotRun
from parity.host import process
from parity.kernels.compiling.amdgcn import kernels_in
from parity.kernels.compiling.protocol import CompileReply
from parity.kernels.hip.build import build
from parity.kernels.hip.toolchain import Toolchain, find_toolchain


def compile_hip(source: Path, arch: str, includes: list[Path], seconds: float) -> CompileReply:
    """Compile a file's device code to assembly, and describe each of its kernels."""
    toolchain = find_toolchain()
    with tempfile.TemporaryDirectory(prefix="parity-hip-") as folder:
        command = [*toolchain.command(arch, Path(folder), includes), "--cuda-device-only", "-S"]
        errors = build(command, source, output := Path(folder, "kernels.s"), seconds)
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
