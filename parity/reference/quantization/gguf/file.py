"""Reading a GGUF file, which may be split into parts. llama.cpp's own `gguf` library dequantizes its tensors."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from parity.engines.gguf_header import DAMAGED, Header
from parity.errors import BadInput, CannotRun, brief
from parity.store.workspace.quantized import shard_names

OTHER_MODALITIES = ("v.", "mm.", "a.")
"""How the names of the vision and audio tensors begin, which Ollama's converter keeps in the text model's file."""


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    kind: Any
    """One of `gguf.GGMLQuantizationType`."""
    data: NDArray[np.uint8]
    """Its bytes, with those of each row on the last axis. They are mapped, and not yet read."""


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, StoredTensor] = {}
        self._fields, *others = [self._open(path.with_name(name)) for name in shard_names(path.name)]
        parts = self.value("split.count") or 1
        if parts != 1 + len(others):
            raise BadInput(f"{path} is one of {parts} parts. Name the first, which ends in -00001-of-{parts:05}.gguf.")
        self.architecture: str = self.value("general.architecture", "")
        self.has_other_modalities = any(name.startswith(OTHER_MODALITIES) for name in self.tensors)
        if self.architecture == "gemma3":
            self._complete_as_ollama_does()

    def _open(self, path: Path) -> dict[str, Any]:
        """Add the tensors of one part, and return its fields."""
        try:
            import gguf
        except ImportError:
            raise CannotRun("reading a GGUF file needs an extra: `pip install 'parity[quantized]'`.") from None
        try:
            with path.open("rb") as file:
                header = Header(file)
                fields, entries = dict(header.fields()), list(header.tensors())
                start = file.tell() + -file.tell() % (fields.get("general.alignment") or gguf.GGUF_DEFAULT_ALIGNMENT)
            data = np.memmap(path, mode="r")[start:]
            for name, shape, number, offset in entries:
                if number not in gguf.GGML_QUANT_SIZES:
                    raise BadInput(
                        f"{name} in {path} has the type {number}, which the gguf library does not know. "
                        "Upgrade it with `pip install -U gguf`, or use a file of another type."
                    )
                kind = gguf.GGMLQuantizationType(number)
                sizes = gguf.quant_shape_to_byte_shape(shape, kind)
                own = f"{name}.bias" if name.endswith(".ssm_dt") else name  # Ollama's converter leaves off the ending
                self.tensors[own] = StoredTensor(shape, kind, data[offset : offset + math.prod(sizes)].reshape(sizes))
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}.") from None
        except (*DAMAGED, IndexError, TypeError) as error:
            raise BadInput(f"{path} is cut short or damaged ({brief(error)}). Download or convert it again.") from None
        return fields

    def _complete_as_ollama_does(self) -> None:
        """Ollama's own Gemma 3 files give some constants other names, and leave others for Ollama to fill in."""
        renamed = {"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"}
        marks = [*(f"gemma3.{key}" for key in renamed.values()), "gemma3.mm.tokens_per_image"]
        marks += ["tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"]
        if not (self.has_other_modalities or self._fields.keys() & marks):
            return
        implied: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
        if self.constant("context_length", 0) >= 131_072:
            implied |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
        implied |= {key: self.constant(own) for key, own in renamed.items() if self.constant(own)}
        self._fields = {f"gemma3.{key}": value for key, value in implied.items()} | self._fields

    def value(self, key: str, default: Any = None) -> Any:
        return self._fields.get(key, default)

    def constant(self, key: str, default: Any = None) -> Any:
        """Return one of the architecture's own values, such as `rope.freq_base`."""
        return self.value(f"{self.architecture}.{key}", default)

    @property
    def layer_count(self) -> int:
        """The number of layers, without the last ones that only draft tokens for speculative decoding."""
        return int(self.constant("block_count", 0) - self.constant("nextn_predict_layers", 0))

    def type_of(self, name: str) -> str:
        return str(self.tensors[name].kind.name)

    def read(self, name: str, expert: int | None = None) -> torch.Tensor:
        """Return a tensor in float32, or one expert's part of a tensor that stacks them all."""
        import gguf

        _, kind, data = self.tensors[name]
        try:
            values = gguf.dequantize(data if expert is None else data[expert], kind)
        except NotImplementedError:
            raise BadInput(f"{name} has the type {kind.name}, which the gguf library cannot read.") from None
        return torch.from_numpy(np.array(values, np.float32))
