"""Making FlyDSL compile each launch without running it, and reading the assembly that it dumps.

This uses only FlyDSL's environment variables, so it does not import FlyDSL or depend on one release of it.
"""

import os
import re
import sys
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from parity.errors import CannotRun
from parity.kernels.compiling.amdgcn import kernels_in
from parity.kernels.compiling.protocol import Compiled
from parity.kernels.hip.toolchain import triton_amd_folder
from parity.store.host.sdk import find_rocm

_FIRST_DUMP = "00_origin.mlir"
_NO_LINKER = '#!/bin/sh\nwhile [ "$1" != -o ]; do last=$1; shift; done\ncp "$last" "$2"\n'
"""FlyDSL links a code object that parity never loads, so without ROCm this takes the place of ld.lld."""


class FlyDumps:
    """Make one before FlyDSL compiles anything. It sets variables for the rest of the process."""

    def __init__(self, arch: str, scratch: Path) -> None:
        self._scratch = scratch
        self._folders: list[Path] = []
        self._read = 0
        settings = {"COMPILE_ONLY": "1", "FLYDSL_DUMP_IR": "1", "FLYDSL_RUNTIME_ENABLE_CACHE": "0"}
        os.environ.update(settings, ARCH=arch, FLYDSL_GPU_ARCH=arch, FLYDSL_DUMP_DIR=str(scratch / "0"))
        os.environ["ROCM_PATH"] = str(self._toolkit())
        sys.addaudithook(self._on_audit_event)

    def _toolkit(self) -> Path:
        """Return a folder with the device libraries and a linker where FlyDSL looks for them."""
        if rocm := find_rocm():
            return rocm.build_tree
        folder = self._scratch / "toolkit"
        linker = folder / "llvm/bin/ld.lld"
        linker.parent.mkdir(parents=True)
        linker.write_text(_NO_LINKER)
        linker.chmod(0o755)
        if amd := triton_amd_folder():
            (folder / "amdgcn").mkdir()
            (folder / "amdgcn/bitcode").symlink_to(amd / "lib")
        return folder

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Give the next compilation another folder, since two variants of a kernel would overwrite each other."""
        if event == "open" and str(arguments[0]).endswith(_FIRST_DUMP) and arguments[2] & os.O_WRONLY:
            self._folders.append(Path(arguments[0]).parent)
            os.environ["FLYDSL_DUMP_DIR"] = str(self._scratch / str(len(self._folders)))

    def new_kernels(self, case: str) -> list[Compiled]:
        """Return the kernels that have been compiled since the last call."""
        folders, self._read = self._folders[self._read :], len(self._folders)
        return [kernel for folder in folders for kernel in _kernels_of(folder, case)]


def _kernels_of(folder: Path, case: str) -> list[Compiled]:
    found = [kernel for path in folder.glob("*_final_isa.s") for kernel in kernels_in(path.read_text(), case, "FlyDSL")]
    if not found:
        raise CannotRun(f"{version()} wrote no assembly for {folder.name}.")
    launcher = (folder / _FIRST_DUMP).read_text()
    return [replace(kernel, shared=kernel.shared + _dynamic_lds(launcher, kernel.kernel)) for kernel in found]


def _dynamic_lds(launcher: str, kernel: str) -> int:
    """Return the most LDS that any launch of a kernel asks for, on top of what its code declares."""
    sizes = [0]
    for value in re.findall(rf"launch_func.*@{re.escape(kernel)} .*dynamic_shared_memory_size (%\w+)", launcher):
        if not (constant := re.search(rf"{value} = arith.constant (\d+)", launcher)):
            raise CannotRun(f"the LDS of {kernel} is known only at run time. Give `smem` a constant.")
        sizes.append(int(constant[1]))
    return max(sizes)


def is_compile_error(error: BaseException | None) -> bool:
    """Return whether an error, or one that led to it, was raised while FlyDSL traced or compiled a kernel."""
    if error is None:
        return False
    files = {frame.filename.rpartition("flydsl/compiler/")[2] for frame in traceback.extract_tb(error.__traceback__)}
    # Older releases refuse a meta tensor as an argument, which is no fault of the kernel.
    return ("jit_function.py" in files and "jit_argument.py" not in files) or is_compile_error(error.__context__)


def version() -> str:
    return f"FlyDSL {metadata.version('flydsl')}"
