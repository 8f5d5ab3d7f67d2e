"""Reading a GGUF file, which may be split into parts, with llama.cpp's own `gguf` library."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from parity.errors import BadInput, CannotRun, brief
from parity.host.console import step
from parity.workspace.quantized import shard_names


class GgufFile:
    def __init__(self, path: Path) -> None:
        try:
            import gguf
        except ImportError:
            raise CannotRun("reading a GGUF file needs an extra: `pip install 'parity[quantized]'`.") from None
        self.path = path
        try:
            with step(f"reading {path.name}"):
                readers = [gguf.GGUFReader(path.with_name(name)) for name in shard_names(path.name)]
        except (ValueError, IndexError, KeyError, OverflowError) as error:
            raise BadInput(f"{path} is cut short, damaged or newer than the gguf library ({brief(error)}).") from None
        self._fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        if (parts := self.value("split.count") or 1) != len(readers):
            raise BadInput(f"{path} is one of {parts} parts. Name the first, which ends in -00001-of-{parts:05}.gguf.")
        self.architecture: str = self.value("general.architecture", "")

    def value(self, key: str, default: Any = None) -> Any:
        return self._fields[key].contents() if key in self._fields else default

    def constant(self, key: str, default: Any = None) -> Any:
        """Return one of the architecture's own values, such as `rope.freq_base`."""
        return self.value(f"{self.architecture}.{key}", default)

    def type_of(self, name: str) -> str:
        return str(self.tensors[name].tensor_type.name)

    def read(self, name: str, expert: int | None = None) -> torch.Tensor:
        """Return a tensor in float32, or one expert's part of a tensor that stacks them all."""
        import gguf

        tensor = self.tensors[name]
        try:
            values = gguf.dequantize(tensor.data if expert is None else tensor.data[expert], tensor.tensor_type)
        except NotImplementedError:
            raise BadInput(f"{name} has the type {self.type_of(name)}, which the gguf library cannot read.") from None
        return torch.from_numpy(np.array(values, np.float32))
