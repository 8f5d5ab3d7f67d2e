"""A model's folder, read one tensor at a time."""

from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from parity.errors import BadInput
from parity.schema.codec import parse_json


class Checkpoint:
    """A folder with `config.json` and safetensors files."""

    def __init__(self, folder: Path, *, trust_remote_code: bool = False) -> None:
        self.folder, self.trust_remote_code = folder, trust_remote_code

    @cached_property
    def config(self) -> Any:
        """The configuration as transformers reads it, with its defaults filled in."""
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    @cached_property
    def files(self) -> dict[str, Path]:
        """The file that holds each tensor, by the tensor's name."""
        if (index := self.folder / "model.safetensors.index.json").exists():
            shards = set(parse_json(index.read_bytes(), str(index))["weight_map"].values())
            paths = [self.folder / name for name in sorted(shards)]
        else:
            paths = sorted(self.folder.glob("model*.safetensors")) or sorted(self.folder.glob("*.safetensors"))
        if not paths:
            raise BadInput(f"{self.folder} has no safetensors file, which comparing quantized weights needs.")
        files: dict[str, Path] = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                files |= dict.fromkeys(file.keys(), path)
        return files

    def read(self, name: str) -> Tensor:
        """Return a tensor in the dtype in which it is stored."""
        with safe_open(self.files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def shape(self, name: str) -> tuple[int, ...]:
        with safe_open(self.files[name], "pt") as file:
            return tuple(file.get_slice(name).get_shape())
