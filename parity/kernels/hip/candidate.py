"""Building a HIP source file with the ROCm tree, and calling it as a task's candidate. See include/parity.h."""

import ctypes
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from parity.errors import BadInput, CannotRun, DidNotStart
from parity.kernels.hip.toolchain import build, find_toolchain

_Sizes = ctypes.POINTER(ctypes.c_int64)


class ParityArgument(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("dims", ctypes.c_int64),
        ("shape", _Sizes),
        ("strides", _Sizes),
        ("integer", ctypes.c_int64),
        ("real", ctypes.c_double),
    )


class ParityCall(ctypes.Structure):
    _fields_ = (("stream", ctypes.c_void_p), ("count", ctypes.c_int64), ("arguments", ctypes.POINTER(ParityArgument)))


def load_hip(path: Path, function: str | None, arch: str) -> tuple[Callable[..., None], list[Path]]:
    """Build a file for the card that is here. Return its `run` or another function, and the headers that it used."""
    if not arch.startswith("gfx"):
        raise CannotRun(
            f"{path.name} runs only on an AMD card. To check it without one: "
            f"parity kernel compile --source {path.name} --arch gfx950"
        )
    (library, headers), name = _built(path, arch), function or "run"
    if not hasattr(library, name):
        raise BadInput(f'{path} defines no `extern "C" hipError_t {name}(const ParityCall&)`.')
    entry = library[name]

    def run(**given: Any) -> None:
        arguments = [_argument(key, value) for key, value in given.items()]
        stream = torch.cuda.current_stream().cuda_stream
        call = ParityCall(stream, len(arguments), (ParityArgument * len(arguments))(*arguments))
        if status := entry(ctypes.byref(call)):
            raise RuntimeError(f"{name} returned HIP error {status}")

    return run, headers


def _built(path: Path, arch: str) -> tuple[ctypes.CDLL, list[Path]]:
    toolchain = find_toolchain()
    if not (tree := toolchain.tree):
        raise DidNotStart(f"building {path.name} needs a ROCm tree with a compiler. `parity doctor` shows the tree.")
    with tempfile.TemporaryDirectory(prefix="parity-hip-") as folder:
        # The library has no search path of its own, so it gets the HIP runtime that torch has already loaded.
        command = [*toolchain.command(arch, Path(folder), []), "-shared", "-fPIC", "-fno-rtlib-add-rpath"]
        output, rule = Path(folder, "kernels.so"), Path(folder, "kernels.d")
        command += [f"-L{tree}/lib", "-lamdhip64", "-MMD", "-MT", "output", "-MF", str(rule)]
        if errors := build(command, path, output, None):
            raise RuntimeError(f"it does not compile: {errors[0]}")
        return ctypes.CDLL(str(output)), _prerequisites(rule.read_text())


def _prerequisites(rule: str) -> list[Path]:
    """Return the files that a rule for Make depends on."""
    words = re.findall(r"(?:\\[ #]|\S)+", rule.replace("\\\n", " ").replace("$$", "$"))
    return [Path(re.sub(r"\\([ #])", r"\1", word)).resolve() for word in words[1:]]


def _argument(name: str, value: Any) -> ParityArgument:
    if isinstance(value, torch.Tensor):
        shape, strides = ((ctypes.c_int64 * value.dim())(*sizes) for sizes in (value.shape, value.stride()))
        return ParityArgument(name.encode(), value.data_ptr(), value.dim(), shape, strides)
    if isinstance(value, int):
        return ParityArgument(name.encode(), integer=value, real=value)
    if isinstance(value, float) or value is None:
        return ParityArgument(name.encode(), real=value or 0)
    raise BadInput(f"a HIP candidate takes tensors and numbers, and '{name}' is a {type(value).__name__}.")
