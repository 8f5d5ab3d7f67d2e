"""Loading a user's Python, and telling apart the ways in which it can go wrong."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from parity.errors import BadInput, CannotRun, DidNotStart, ParityError, brief
from parity.kernels.files import is_candidate_file
from parity.kernels.harness.file_access import FILE_ACCESS, is_installed
from parity.kernels.hip.candidate import load_hip
from parity.store.records.kernel_contract import Fault

Kernel = Callable[..., Any]

_NO_GPU = re.compile("not compiled with CUDA|Found no NVIDIA driver|No (CUDA|HIP) GPUs are available")
_DRIVER_OUT_OF_MEMORY = re.compile("(CUDA|HIP) error: out of memory")
"""What torch raises where it does not cache its allocations, as under a sanitizer."""


class RoleFailed(Exception):
    """A role raised an exception. The device may be unusable now, so its process runs no more cases."""

    def __init__(self, fault: Fault, *, stub: bool = False) -> None:
        super().__init__(fault.message)
        self.fault = fault
        self.stub = stub
        """Its own file said `raise NotImplementedError`."""


def load_module(path: Path) -> ModuleType:
    """Run a file as a module. It is compiled from source, since cached bytecode could be older than the hashed file."""
    module = ModuleType(f"parity_task_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def load_kernel(path: Path, function: str | None, arch: str) -> Kernel:
    """Return the callable that a role's file defines: `function`, or else `run` or `launches`."""
    if path.suffix == ".hip":
        with role_errors(path):
            kernel, headers = load_hip(path, function, arch)
        FILE_ACCESS.executed.update(headers)  # so that the receipt has their hashes
        return kernel
    with role_errors(path):
        module = load_module(path)
    name = function or ("run" if hasattr(module, "run") or not hasattr(module, "launches") else "launches")
    found: Kernel | None = getattr(module, name, None)
    if not callable(found):
        wanted = f"{name}(out, ...)" if function else "run(out, ...) or launches(arch, out, ...)"
        raise BadInput(f"{path} defines no {wanted}.")
    return launching(found, arch) if name == "launches" else found


def launching(launches: Kernel, arch: str) -> Kernel:
    """Turn a function that lists Triton launches into one that makes them."""

    def run(**tensors: torch.Tensor) -> None:
        for kernel, grid, arguments, options in launches(arch, **tensors):
            kernel[grid](*arguments, **options)

    return run


@contextmanager
def role_errors(path: Path, code: str = "crash") -> Iterator[None]:
    """Turn an exception from a role's code into RoleFailed."""
    try:
        yield
    except (RoleFailed, ParityError):
        raise
    except (Exception, SystemExit) as error:
        _raise_if_machine_lacks_something(error, path)
        last = traceback.extract_tb(error.__traceback__)[-1]
        stub = isinstance(error, NotImplementedError) and last.filename == str(path)
        raise RoleFailed(Fault(code, describe_error(error, path)), stub=stub) from None


@contextmanager
def task_errors(path: Path) -> Iterator[None]:
    """Turn an exception from the reference or its checks into BadInput."""
    try:
        yield
    except ParityError:
        raise
    except Exception as error:
        _raise_if_machine_lacks_something(error, path)
        raise BadInput(f"the task is broken: {path.parent.name}/{describe_error(error, path)}") from None


def _raise_if_machine_lacks_something(error: BaseException, path: Path) -> None:
    """Raise CannotRun if an error comes from a missing library, a missing GPU or too little memory.

    A wrong name inside an installed library is a bug in the kernel, and so is a missing helper of the candidate's.
    """
    package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if (
        package
        and not is_candidate_file(package)
        and package not in sys.modules
        and not importlib.util.find_spec(package)
    ):
        hint = "Install parity's extra `kernels`." if package == "triton" else "Install or restore it."
        raise DidNotStart(f"{path.name} needs the module '{package}', which was not found. {hint}") from None
    if isinstance(error, OSError | ImportError) and "cannot open shared object file" in str(error):
        raise DidNotStart(f"{path.name} needs a library that is not installed: {error}.") from None
    if (
        isinstance(error, AssertionError | RuntimeError)
        and _NO_GPU.search(str(error))
        and not torch.cuda.is_available()
    ):
        raise CannotRun(f"{path.name} needs a GPU ({brief(error, 120)}). Run it with --backend cuda or rocm.") from None
    if isinstance(error, AssertionError) and not torch.cuda.is_initialized() and _asserts_is_cuda(error):
        raise CannotRun(f"{path.name} asserts that it is on a GPU. Run it with --backend cuda or rocm.") from None
    if _needs_the_compiler(error):
        raise CannotRun(
            f"{path.name} uses libdevice or inline assembly, which Triton's interpreter cannot run. "
            "Run it with --backend cuda or rocm."
        ) from None
    if isinstance(error, torch.OutOfMemoryError) or _DRIVER_OUT_OF_MEMORY.match(str(error)):
        raise CannotRun(f"the device has too little free memory for this case ({brief(error, 120)}).") from None


def _asserts_is_cuda(error: BaseException) -> bool:
    return ".is_cuda" in (traceback.extract_tb(error.__traceback__)[-1].line or "")


def _needs_the_compiler(error: BaseException) -> bool:
    if type(error).__name__ != "InterpreterError":
        return False
    lines = [frame.line or "" for frame in _own_frames(error)]
    return "not supported in interpreter mode" in str(error) or any("libdevice." in line for line in lines[-1:])


def _own_frames(error: BaseException | None) -> list[traceback.FrameSummary]:
    """Return the frames in the user's files that an error and its causes passed through, the innermost last."""
    frames: list[traceback.FrameSummary] = []
    while error:
        frames += traceback.extract_tb(error.__traceback__)
        error = error.__cause__
    return [frame for frame in frames if (file := Path(frame.filename)).is_file() and not is_installed(file.resolve())]


def describe_error(error: BaseException, path: Path) -> str:
    """Return the file, line and message of an error's innermost cause.

    Triton wraps that in errors that only quote source.
    """
    line, elsewhere = None, [frame for frame in _own_frames(error)[-1:] if frame.filename != str(path)]
    while True:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((frame.lineno for frame in reversed(frames) if frame.filename == str(path)), line)
        if error.__cause__ is None:
            break
        error = error.__cause__
    reason = getattr(error, "error_message", None)
    message = f"{type(error).__name__}: {str(reason)[:300]}" if reason else brief(error)
    inner = "".join(f", in {Path(frame.filename).name}, line {frame.lineno}" for frame in elsewhere)
    return f"{path.name}{f', line {line}{inner}' if line else ''}: {message}"
