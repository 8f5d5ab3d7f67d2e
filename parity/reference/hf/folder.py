"""What a checkpoint holds, as far as its config and its headers tell without loading a tensor."""

import copy
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from parity.errors import BadInput, CannotRun, ParityError, brief

_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}
_OUTSIDE_TEXT_PATH = re.compile(
    r"(^|\.)(\w*(vision|visual|audio|multi_?modal|speech)\w*|mm_projector|talker|token2wav|mtp\w*)\."
)


class ModelFolder:
    """A folder that holds only pinned files. `ignored` lists the tensors that the last load had no use for."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.folder, self.trust_remote_code = folder, trust_remote_code
        self.ignored: list[str] = []

    @contextmanager
    def reading(self, what: str) -> Iterator[dict[str, Any]]:
        """Yield the options for `from_pretrained`, and turn whatever it raises into a short message."""
        try:
            yield {"local_files_only": True, "trust_remote_code": self.trust_remote_code}
        except ParityError:
            raise
        except Exception as error:  # transformers raises many kinds for a bad checkpoint
            if isinstance(error, ImportError) or is_out_of_memory(error):
                raise CannotRun(f"cannot load the {what} here ({brief(error)}).") from None
            if "trust_remote_code" in str(error) and not self.trust_remote_code:
                raise BadInput(
                    f"the {what} needs its own Python code, which parity runs only if the row asks for it: "
                    "`parity add --trust-remote-code`."
                ) from None
            raise BadInput(f"cannot load the {what} ({brief(error).replace(f'{self.folder}/', '')}).") from None

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        with self.reading("model") as options:
            return AutoConfig.from_pretrained(self.folder, **options)

    @property
    def auto_class(self) -> Any:
        """The class that loads this model. Some multimodal models have none for their text alone."""
        import transformers

        kind, own_code = type(self.config), getattr(self.config, "auto_map", {})
        is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_code
        if not is_causal and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def skeleton(self, dtype: str) -> Any:
        """Return the model as it would be built in a dtype, with shapes and no data."""
        import torch

        config = copy.deepcopy(self.config)
        with self.reading("model"), torch.device("meta"):
            return self.auto_class.from_config(
                config, dtype=getattr(torch, dtype), trust_remote_code=self.trust_remote_code
            )

    @cached_property
    def matrices(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each floating-point tensor with at least two axes."""
        from safetensors import safe_open

        found: dict[str, tuple[str, tuple[int, ...]]] = {}
        with self.reading("model"):
            for path in sorted(self.folder.rglob("*.safetensors")):
                with safe_open(path, "numpy") as file:
                    headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                    found |= {name: (each.get_dtype(), tuple(each.get_shape())) for name, each in headers.items()}
        for name, (dtype, shape) in found.items():
            if len(shape) == 2 and name.endswith(".weight") and dtype not in _FLOATS:
                raise BadInput(f"the tensor {name} is quantized to {dtype}, and config.json does not say how.")
        return {
            name: (_FLOATS[dtype], shape) for name, (dtype, shape) in found.items() if dtype in _FLOATS and shape[1:]
        }

    @property
    def dtype(self) -> str:
        """The dtype that most of the weights are stored in, whatever config.json says."""
        sizes = Counter[str]()
        for dtype, shape in self.matrices.values():
            sizes[dtype] += math.prod(shape)
        return max(sizes, key=sizes.__getitem__, default="float32")

    @property
    def unexplained(self) -> list[str]:
        """The ignored tensors that belong neither to another modality nor to a head for speculative decoding."""
        config = self.config.get_text_config()
        depth = getattr(config, "num_hidden_layers", 0)
        drafts = [f".layers.{depth + n}." for n in range(getattr(config, "num_nextn_predict_layers", None) or 0)]
        return [
            name
            for name in self.ignored
            if not _OUTSIDE_TEXT_PATH.search(name) and not any(layer in name for layer in drafts)
        ]


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
