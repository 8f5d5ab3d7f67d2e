"""What the safetensors formats share: finding each weight's parts, and accounting for every stored tensor."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError, safe_open
from torch import Tensor

from parity.errors import BadInput, CannotRun, brief
from parity.reference.quantization.base import DequantizedTensor, QuantizedWeights
from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.experts import fused_name, in_layout_of
from parity.reference.quantization.formats.settings import folder_settings
from parity.store.records.judgement import Problem

FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
_CACHE_SCALES = re.compile(r"(attn|attention|[kv]_proj)\.(kv|k|v|q|prob)_(scale|zero_point)$")
"""The scales of a quantized KV cache. They belong to the engine's cache, and change no weight."""
_MLP_PRODUCT = re.compile(r"(?P<mlp>.+)\.(?P<product>gate|up|down)_proj\.weight")


@dataclass(frozen=True, slots=True)
class StoredWeight:
    """One quantized weight, and the stored tensors that make it up."""

    name: str
    """Its name in an unquantized checkpoint."""
    stored_as: str
    parts: dict[str, str]
    """The name of each stored tensor that it needs, by the role that `dequantize` knows it under."""
    dequantize: Callable[["StoredWeight", dict[str, Tensor]], DequantizedTensor]
    optional: dict[str, str] = field(default_factory=dict)


class QuantizedFolder(QuantizedWeights):
    """A folder whose settings name one of `methods`. A subclass says which stored tensors make up each weight."""

    methods: ClassVar[tuple[str, ...]]
    title: ClassVar[str]
    library: ClassVar[str] = "compressed_tensors"
    fits_bfloat16: ClassVar[bool] = False
    """Whether bfloat16 holds every dequantized value exactly."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.checkpoint = Checkpoint(path)
        self.settings: dict[str, Any] = folder_settings(path) or {}
        if not find_spec(self.library):
            raise CannotRun(f"reading {self.title} weights needs an extra: pip install 'parity[quantized]'.")

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return path.is_dir() and (folder_settings(path) or {}).get("quant_method") in cls.methods

    @abstractmethod
    def weight_at(self, key: str) -> StoredWeight | None:
        """Return the weight whose quantized values a stored tensor holds, or None if it holds something else."""

    @cached_property
    def dtypes(self) -> dict[str, str]:
        """The dtype of each stored tensor, as safetensors names it."""
        found: dict[str, str] = {}
        try:
            for path in dict.fromkeys(self.checkpoint.files.values()):
                with safe_open(path, "pt") as file:
                    found |= {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118 (not a dict)
        except (SafetensorError, OSError) as error:
            raise BadInput(f"cannot read the quantized weights ({brief(error)}).") from None
        return found

    @cached_property
    def weights(self) -> list[StoredWeight]:
        return [weight for key, dtype in self.dtypes.items() if dtype not in FLOATS and (weight := self.weight_at(key))]

    @cached_property
    def unquantized(self) -> list[str]:
        """The stored tensors that are no part of a quantized weight."""
        used = {key for weight in self.weights for key in (weight.parts | weight.optional).values()}
        keys = [key for key in self.dtypes if key not in used and not _CACHE_SCALES.search(key)]
        for key in keys:
            if self.dtypes[key] not in (*FLOATS, "I64", "BOOL"):
                raise BadInput(
                    f"the tensor {key} is stored as {self.dtypes[key]}, which {self.title} does not explain."
                )
        return keys

    @property
    def is_exact_in_bfloat16(self) -> bool:
        return self.fits_bfloat16 and all(self.dtypes[key] == "BF16" for key in self.unquantized)

    @property
    def method(self) -> str:
        commonest = Counter(weight.stored_as for weight in self.weights).most_common(1)
        return " ".join([self.title, *(kind for kind, _ in commonest if kind != self.title.lower())])

    def check_headers(self, original: Checkpoint) -> None:
        _ = self.unquantized  # sorting the stored tensors refuses any that the settings do not explain

    def differences(self, original: Checkpoint) -> list[Problem]:
        lacking = self._lacking()
        return [*([Problem("weights", lacking)] if lacking else []), *super().differences(original)]

    def tensors(self, original: Checkpoint | None) -> Iterator[DequantizedTensor]:
        # Beside an original, a weight that lacks a part is a failed check, which `differences` reports.
        if original is None and (lacking := self._lacking()):
            raise BadInput(f"{lacking}.")
        return in_layout_of(original, self.checkpoint, self._as_stored(original))

    def _as_stored(self, original: Checkpoint | None) -> Iterator[DequantizedTensor]:
        for key in self.unquantized:
            values = self.checkpoint.read(key)
            is_extra = original is not None and not original.files.keys() & {key, fused_name(key)}
            # AutoGPTQ saves a bias of zeros for each layer that has none.
            if not (is_extra and key.endswith(".bias") and not values.any()):
                yield DequantizedTensor(key, values.float(), str(values.dtype).removeprefix("torch."))
        for weight in self.weights:
            if self.dtypes.keys() >= set(weight.parts.values()):
                tensor = self._dequantized(weight)
                yield self._without_padding(tensor, original) if original else tensor

    def _without_padding(self, tensor: DequantizedTensor, original: Checkpoint) -> DequantizedTensor:
        """Leave out the channels of zeros with which an MLP was widened, so that its groups divide among GPUs."""
        product = _MLP_PRODUCT.fullmatch(tensor.name)
        if not product or tensor.name not in original.files:
            return tensor
        axis = int(product["product"] == "down")
        size, pinned = tensor.values.shape[axis], original.shape(tensor.name)[axis]
        ups = (each for each in self.weights if each.name == f"{product['mlp']}.up_proj.weight")
        up = next(ups, None) if size > pinned and not self._lacking() else None
        if up is None:
            return tensor
        # A channel to which the up projection gives nothing adds nothing, whatever the other two hold for it.
        is_used = self._dequantized(up).values.any(dim=1)
        if (len(is_used), int(is_used.sum())) != (size, pinned):
            return tensor
        return replace(tensor, values=tensor.values[:, is_used] if axis else tensor.values[is_used])

    def _dequantized(self, weight: StoredWeight) -> DequantizedTensor:
        keys = {role: key for role, key in (weight.parts | weight.optional).items() if key in self.dtypes}
        parts = {role: self.checkpoint.read(key) for role, key in keys.items()}
        try:
            return weight.dequantize(weight, parts)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            shapes = ", ".join(f"{keys[role].rpartition('.')[2]} {list(each.shape)}" for role, each in parts.items())
            raise BadInput(f"cannot dequantize {weight.name} from {shapes} ({brief(error)}).") from None

    def _lacking(self) -> str | None:
        absent = [key for weight in self.weights for key in weight.parts.values() if key not in self.dtypes]
        others = f" and {len(absent) - 1} more such tensors" if len(absent) > 1 else ""
        return f"the quantized weights lack {absent[0]}{others}" if absent else None
