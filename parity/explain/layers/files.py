"""Reading and writing hidden states as safetensors and NumPy files."""

import io
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from parity.errors import BadInput, brief
from parity.store.host.files import write_atomic

_SUFFIXES = (".safetensors", ".npy", ".npz")
_HOW_TO_SAVE = "Save the tensors as .safetensors, .npy or .npz."


def read_tensors(paths: list[Path]) -> dict[str, Tensor]:
    """Return the tensors of some files and folders by name. That of a .npy file is the file's own.

    Where files use the same name, each gets its file's name in its place, or in front if the file holds several.
    """
    files = {file: _read(file) for path in paths for file in _files_in(path)}
    uses = Counter(name for tensors in files.values() for name in tensors)
    found: dict[str, Tensor] = {}
    for file, tensors in files.items():
        for name, tensor in tensors.items():
            unique = name if uses[name] == 1 else file.stem if len(tensors) == 1 else f"{file.stem}/{name}"
            if unique in found:
                raise BadInput(f"{file} and an earlier file both give the tensor '{unique}'. Leave one of them out.")
            found[unique] = tensor
    return found


def _files_in(path: Path) -> list[Path]:
    if not path.exists():
        raise BadInput(f"cannot read {path}: no such file or folder.")
    if not path.is_dir():
        return [path]
    if not (files := sorted(file for file in path.glob("[!.]*") if file.suffix in _SUFFIXES)):
        raise BadInput(f"{path} holds no tensors. {_HOW_TO_SAVE}")
    return files


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix not in _SUFFIXES:
        raise BadInput(f"cannot read {path}: parity loads neither pickles nor raw bytes. {_HOW_TO_SAVE}")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {path.stem: _from_numpy(loaded)}
        with loaded:
            return {name: _from_numpy(loaded[name]) for name in loaded.files}
    except (SafetensorError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise BadInput(f"cannot read {path} as tensors ({brief(error)}).") from None


def _from_numpy(array: Any) -> Tensor:
    if array.dtype.kind == "V" and array.itemsize == 2:  # how JAX, MLX and ml_dtypes write bfloat16
        return torch.from_numpy(array.copy().view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def as_floats(tensor: Tensor, name: str) -> Tensor:
    """Return hidden states in a floating-point type. NumPy lacks bfloat16, so 16-bit integers are taken as its bits."""
    if tensor.dtype in (torch.uint16, torch.int16):
        return tensor.view(torch.bfloat16)
    if tensor.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise BadInput(f"the tensor '{name}' holds {str(tensor.dtype).removeprefix('torch.')}. Save it as float32.")
    return tensor


def check_destination(path: Path) -> None:
    if path.suffix not in (".safetensors", ".npz"):
        raise BadInput(f"cannot write {path}: its name must end in .safetensors or .npz.")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    if path.suffix == ".safetensors":
        return write_atomic(path, save({name: tensor.contiguous() for name, tensor in tensors.items()}))
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    np.savez(archive := io.BytesIO(), **arrays)
    write_atomic(path, archive.getvalue())
