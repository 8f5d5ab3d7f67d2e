"""Loading exactly the pinned files, and nothing that lies beside them."""

import gc
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from parity.errors import BadInput
from parity.reference.hf.folder import ModelFolder
from parity.reference.hf.placement import Placement
from parity.store.host.files import read_bytes
from parity.store.records.codec import parse_json
from parity.store.workspace.pins import Weights

_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tiktoken.model", "tekken.json"}


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would spend seconds scanning the objects of torch and transformers."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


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
        return AutoTokenizer.from_pretrained(checkpoint.folder, **options)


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
