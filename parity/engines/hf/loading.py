"""Loading exactly the pinned files, and nothing that lies beside them."""

import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from parity.errors import BadInput, CannotRun, brief
from parity.host.files import read_bytes
from parity.schema.codec import parse_json
from parity.workspace.pins import Weights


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
def _pinned_folder(weights: Weights, trust_remote_code: bool, what: str) -> Iterator[str]:
    """Yield a folder of links to the pinned files, so that no unpinned adapter or tokenizer file is loaded."""
    with quiet_transformers(), tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        for name, path in weights.paths.items():
            link = Path(scratch, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
        try:
            yield scratch
        except (ImportError, MemoryError) as error:
            raise CannotRun(f"cannot load the {what} here ({brief(error)}).") from None
        except Exception as error:  # transformers raises many kinds for a bad checkpoint
            if "trust_remote_code" in str(error) and not trust_remote_code:
                raise BadInput(
                    f"the {what} needs its own Python code, which parity runs only if the row asks for it: "
                    "`parity add --trust-remote-code`."
                ) from None
            raise BadInput(f"cannot load the {what} ({brief(error).replace(scratch + '/', '')}).") from None


def load_model(weights: Weights, dtype: str, attention: str | None, trust_remote_code: bool) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    with _pinned_folder(weights, trust_remote_code, "model") as folder:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            attn_implementation=attention,
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    # transformers would fill these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise BadInput(f"the weights lack {len(missing)} of the model's tensors, such as {missing[0]}.")
    return model.eval().requires_grad_(False)


def load_tokenizer(weights: Weights, trust_remote_code: bool) -> Any:
    """Return the model's tokenizer, or None if it comes without one."""
    if not weights.paths.keys() & {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"}:
        return None
    from transformers import AutoTokenizer

    with _pinned_folder(weights, trust_remote_code, "tokenizer") as folder:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=trust_remote_code)


def end_tokens(weights: Weights, model: Any) -> list[int]:
    """Return the end-of-sequence IDs. The sampling settings in generation_config.json are ignored."""
    found = None
    if path := weights.paths.get("generation_config.json"):
        found = parse_json(read_bytes(path), path.name).get("eos_token_id")
    if found is None:
        found = getattr(model.config.get_text_config(), "eos_token_id", None)
    return [] if found is None else [found] if isinstance(found, int) else list(found)


def context_length(model: Any) -> int | None:
    length: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return length
