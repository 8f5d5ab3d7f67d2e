"""Reading a checkpoint's config and headers, and loading exactly its pinned files and nothing beside them."""

import copy
import logging
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from parity.errors import BadInput, CannotRun, ParityError, brief
from parity.reference.hf.placement import Placement
from parity.store.host.files import read_bytes
from parity.store.records.codec import parse_json
from parity.store.workspace.pins import Weights

_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}
_OUTSIDE_TEXT_PATH = re.compile(
    r"(^|\.)(\w*(vision|visual|audio|multi_?modal|speech)\w*|mm_projector|talker|token2wav|mtp\w*)\."
)
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tiktoken.model", "tekken.json"}


class ModelFolder:
    """A folder that holds only pinned files. `ignored` lists the tensors that the last load had no use for."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.folder, self.trust_remote_code = folder, trust_remote_code
        self.ignored: list[str] = []
        self.keeps_tower = False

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
        needs_tower = (
            self.keeps_tower and not own_code and any(re.search("vision|visual", name) for name in self.matrices)
        )
        if (needs_tower or not is_causal) and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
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


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers' warnings and progress bars, and put both back as they were."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    # disable_progress_bar() would also overwrite the caller's settings in huggingface_hub.
    hook = logging.set_tqdm_hook(lambda factory, arguments, named: factory(*arguments, **named | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


@contextmanager
def opened(weights: Weights, trust_remote_code: bool) -> Iterator[ModelFolder]:
    """Yield a folder of links to the pinned files, so that no unpinned adapter or tokenizer file is loaded."""
    with quiet_transformers(), tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        for name, path in weights.paths.items():
            link = Path(scratch, "model", name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
        yield ModelFolder(Path(scratch, "model"), trust_remote_code)


def load_model(checkpoint: ModelFolder, dtype: str, attention: str | None, placement: Placement) -> Any:
    """Load each weight straight to its place. Those on disk can be read only while the checkpoint is open."""
    import torch
    from transformers.utils import is_accelerate_available

    home = None if placement.is_spread else next(iter(placement.sizes))
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # parity has said what is offloaded
    # An image without accelerate can still run a model that fits on its GPU, by way of host memory.
    by_accelerate = home != "cpu" and is_accelerate_available()
    with checkpoint.reading("model") as options:
        model, report = checkpoint.auto_class.from_pretrained(
            checkpoint.folder,
            dtype=getattr(torch, dtype),
            attn_implementation=attention,
            use_safetensors=True,
            output_loading_info=True,
            device_map=placement.device_map if by_accelerate else None,
            offload_folder=str(checkpoint.folder.with_name("offloaded")),
            **options,
        )
        model = model if by_accelerate else model.to(home)
    # transformers would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise BadInput(f"the weights lack {len(missing)} of the model's tensors, such as {missing[0]}.")
    checkpoint.ignored = sorted(report["unexpected_keys"])
    return model.eval().requires_grad_(False)


def load_tokenizer(weights: Weights, trust_remote_code: bool) -> Any:
    """Return the model's tokenizer, or None if it comes without one."""
    if not weights.paths.keys() & _VOCABULARIES:
        return None
    from transformers import AutoTokenizer

    with opened(weights, trust_remote_code) as checkpoint, checkpoint.reading("tokenizer") as options:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, **options)
        if not tokenizer.chat_template and (path := weights.paths.get("chat_template.json")):  # a processor's file
            tokenizer.chat_template = parse_json(read_bytes(path), path.name)["chat_template"]
        return tokenizer


def end_tokens(weights: Weights, config: Any) -> list[int]:
    """Return the end-of-sequence IDs. The sampling settings in generation_config.json are ignored."""
    found = None
    if path := weights.paths.get("generation_config.json"):
        found = parse_json(read_bytes(path), path.name).get("eos_token_id")
    if found is None:
        found = getattr(config.get_text_config(), "eos_token_id", None)
    return [] if found is None else [found] if isinstance(found, int) else list(found)


def context_length(config: Any) -> int | None:
    length: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length
