"""A model's folder, read one tensor at a time."""

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from parity.errors import BadInput
from parity.store.records.codec import parse_json

OTHER_MODALITY = re.compile(r"(^|\.)(\w*(vision|visual|audio|multi_modal)\w*|connector)\.")
_NOT_WEIGHTS = re.compile(r"inv_freq$|\.(attn|attention)\.(masked_)?bias$")
_DRAFT_HEAD = re.compile(r"(^|\.)mtp\w*\.")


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

    def is_computed_with(self, name: str) -> bool:
        """Return whether the text path reads a tensor. A quantized model may leave out any other."""
        config = self.config.get_text_config()
        layer = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
        # DeepSeek and GLM number the layers that only draft tokens on from the last real one.
        is_draft = layer is not None and int(layer[1]) >= getattr(config, "num_hidden_layers", math.inf)
        return not (is_draft or any(each.search(name) for each in (OTHER_MODALITY, _NOT_WEIGHTS, _DRAFT_HEAD)))

    def read(self, name: str) -> Tensor:
        """Return a tensor in the dtype in which it is stored."""
        with safe_open(self.files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def shape(self, name: str) -> tuple[int, ...]:
        with safe_open(self.files[name], "pt") as file:
            return tuple(file.get_slice(name).get_shape())
