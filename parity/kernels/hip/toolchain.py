"""Finding a HIP compiler, its headers and AMD's device libraries, and running it on one source file.

A ROCm tree has all three. Without one, any recent clang will do, since Triton's package holds copies of the other two.
"""

import importlib.util
import re
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from parity.errors import CannotRun
from parity.store.host import process
from parity.store.host.console import step
from parity.store.host.sdk import find_rocm

INCLUDE = Path(__file__).parent / "include"

_DEVICE_SETTINGS = {
    "finite_only_opt": "i8 0",
    "unsafe_math_opt": "i8 0",
    "daz_opt": "i8 0",
    "correctly_rounded_sqrt32": "i8 1",
    "wavefrontsize64": "i8 1",
    "wavefrontsize_log2": "i32 6",
    "ABI_version": "i32 600",
}
"""The constants that the device libraries read, with the values that clang gives them by default."""
_MOST_ERRORS = 5
_ERROR = re.compile(r"(?m)^(?:(\S.*?):(\d+):\d+: |\S+: )?(?:fatal )?error: (.*)")
_HEADERS = {
    r"(c10|ATen)/(hip|cuda)/": "a ROCm build of torch has",
    r"(hip|roc|thrust|ck|miopen|rccl|hsa|amd_comgr)\w*[/.]": "ROCm has",
    r"cuda|cublas|cub/": "only CUDA has (hipify the source first)",
    r"(torch|c10|ATen|pybind11)/": "torch has",
    r"Python\.h|pyconfig\.h": "Python's development package has",
    r"[a-z_]+$": "the C++ standard library has",
}
"""Who supplies a header, by how its name starts. Any other missing header is the source's own fault."""


@dataclass(frozen=True, slots=True)
class Toolchain:
    clang: str
    tree: Path | None
    """The ROCm tree that the compiler is part of, if any."""

    @property
    def version(self) -> str:
        return f"clang {process.run([self.clang, '-dumpversion']).stdout.decode().strip()}"

    def command(self, arch: str, scratch: Path, includes: list[Path]) -> list[str]:
        """Return the command that compiles HIP for an architecture, up to its files and the kind of its output."""
        libraries = self._tree_flags(self.tree) if self.tree else self._triton_flags(arch, scratch)
        flags = ["-x", "hip", f"--offload-arch={arch}", "-O3", "-std=c++20", "-D__HIP_PLATFORM_AMD__=1"]
        own = [f"-I{folder}" for folder in includes]
        return [self.clang, *flags, *own, "-isystem", str(INCLUDE), *libraries, *_torch_flags()]

    def _tree_flags(self, tree: Path) -> list[str]:
        bitcode = device_libraries(tree)
        return [f"--rocm-path={tree}", *([f"--rocm-device-lib-path={bitcode}"] if bitcode else [])]

    def _triton_flags(self, arch: str, scratch: Path) -> list[str]:
        flags = ["-nogpuinc", "-nogpulib"]
        if not (amd := triton_amd_folder()):
            return flags
        flags += ["-idirafter", str(amd / "include"), "-include", "__clang_hip_runtime_wrapper.h"]
        for library in (amd / "lib/ocml.bc", amd / "lib/ockl.bc", self._device_settings(arch, scratch)):
            flags += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(library)]
        return flags

    def _device_settings(self, arch: str, scratch: Path) -> Path:
        """Write the library of constants that a ROCm tree has as files, and that Triton makes as it compiles."""
        values = _DEVICE_SETTINGS | {"ISA_version": f"i32 {arch[3:5]}0{arch[5]}"}  # gfx942 is 9402
        code = "".join(f"@__oclc_{name} = linkonce_odr addrspace(4) constant {each}\n" for name, each in values.items())
        flags = ["--target=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-nogpulib", "-emit-llvm", "-c"]
        path = scratch / "oclc.bc"
        done = process.run([self.clang, *flags, "-x", "ir", "-", "-o", str(path)], stdin=code.encode())
        if done.returncode:
            raise CannotRun(f"{self.clang} ({self.version}) cannot compile for {arch}. Use clang 22 or later, or ROCm.")
        return path


def find_toolchain() -> Toolchain:
    """Return the ROCm tree's compiler, or else the `clang++` on PATH."""
    if rocm := find_rocm():
        for folder in ("llvm/bin", "lib/llvm/bin"):
            if clang := shutil.which("clang++", path=rocm.build_tree / folder):
                return Toolchain(clang, rocm.build_tree)
    if clang := shutil.which("clang++"):
        return Toolchain(clang, None)
    raise CannotRun("compiling HIP needs a ROCm tree, or a clang++ on PATH, such as conda-forge's clangxx=22.")


def device_libraries(tree: Path) -> Path | None:
    """Return the folder of a ROCm tree that holds ocml.bc and ockl.bc."""
    folders = (tree / "amdgcn/bitcode", tree / "lib/llvm/amdgcn/bitcode")
    return next((folder for folder in folders if (folder / "ockl.bc").is_file()), None)


def triton_amd_folder() -> Path | None:
    """Return the folder in which Triton keeps HIP's runtime headers and the device libraries."""
    package = _package_folder("triton")
    return package / "backends/amd" if package and (package / "backends/amd/lib/ockl.bc").is_file() else None


def _torch_flags() -> list[str]:
    """Return the headers and macros that a torch extension's source expects."""
    if not (torch := _package_folder("torch")):
        return []
    folders = (torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include"))
    headers = [word for folder in folders for word in ("-idirafter", str(folder))]
    return [*headers, "-DUSE_ROCM=1", "-DTORCH_EXTENSION_NAME=extension"]


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def build(command: list[str], source: Path, output: Path, seconds: float | None) -> list[str]:
    """Run a compiler's command on a source, and return the source's errors.

    Raise CannotRun if the fault is this machine's, as when it lacks one of ROCm's headers.
    """
    log, command = output.with_suffix(".log"), [*command, str(source.absolute()), "-o", str(output)]
    with step(f"compiling {source.name}"):
        child = process.Child(["/bin/sh", "-c", 'exec "$@" >"$0" 2>&1', str(log), *command], Path.cwd())
        status = child.run_to_end(seconds)
    if status is None:
        return [f"the compiler did not finish within {seconds:g} s"]
    if status:
        return _errors(log.read_text(errors="replace"), source) or [f"clang {process.describe_exit(status)}"]
    return []


def _errors(log: str, source: Path) -> list[str]:
    if refusal := re.search(r"(?m)^clang\S*: error: (?!.*(?:command failed|local memory))(.*)", log):
        raise CannotRun(f"clang cannot compile HIP here: {refusal[1]}")
    if missing := re.search(r"fatal error: '(.+)' file not found", log):
        for pattern, supplier in _HEADERS.items():
            if re.match(pattern, missing[1]):
                raise CannotRun(
                    f"{source.name} needs the header {missing[1]}, which {supplier}. It was not found here. Compile in "
                    "a ROCm image, or name the folder that holds it with --include."
                )
    found = (f"{Path(file).name}, line {line}: {text}" if file else text for file, line, text in _ERROR.findall(log))
    return list(dict.fromkeys(found))[:_MOST_ERRORS]
