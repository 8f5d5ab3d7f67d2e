"""Designing a tiny model: the smallest config that has every kind of layer of the original, and its recipe."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from parity.errors import BadInput, CannotRun, brief
from parity.reference.hf.loading import ModelFolder, quiet_transformers
from parity.reference.tiny.shrink import Settings, smaller_configs
from parity.reference.tiny.weights import Balancer, as_saved, choose_draws
from parity.store.host.console import note
from parity.store.workspace.seeded import FloatType, Recipe

MOST_WEIGHTS = 100_000_000
"""Not counting the tables that have a row for each token."""
_MOST_FAILURES = 4
# Which layer stores the keys for those that share them is a matter of its place, and not of its kind.
_NOT_A_SWITCH = re.compile("_|store_|kv_sharing_mode")
_DTYPES: dict[str, FloatType] = {"bfloat16": "BF16", "float16": "F16"}
_QUANTIZATION = ("quantization_config", "quantization", "compression_config", "expert_dtype")


@dataclass(frozen=True, slots=True)
class TinyModel:
    config: Settings
    recipe: Recipe
    layers: tuple[int, int]
    """How many layers the original has, and how many this model has."""
    weights: tuple[int, int]
    """The same for their weights."""


def design(given: Settings, where: str, keep_vocabulary: bool) -> TinyModel:
    """Return a tiny model of the architecture that a config.json describes."""
    given = _of_known_type(_unquantized(given), where)
    with _refusing(f"transformers cannot build the model that {where} describes"):
        config, full = _skeleton(given)
    wanted, failures = _layer_kinds(full), list[str]()
    candidates = list(smaller_configs(given | {"architectures": [type(full).__name__]}, config, keep_vocabulary))
    for settings in candidates:
        if len(failures) >= _MOST_FAILURES and settings not in candidates[-2:]:  # the last keep all the layers
            continue
        try:
            with _refusing("a smaller copy does not run"):
                small = _skeleton(settings)[1]
                if _layer_kinds(small) != wanted or not _starts_alike(small, full):
                    continue
                _check_size(small)
                recipe = recipe_for(settings)
        except BadInput as error:
            failures.append(str(error))
        else:
            depths, sizes = (_depth(full), _depth(small)), (full.num_parameters(), small.num_parameters())
            return TinyModel(settings, recipe, depths, sizes)
    raise BadInput(
        f"cannot shrink the '{config.model_type}' model of {where}: "
        f"{failures[0] if failures else 'every smaller copy has other kinds of layer.'} "
        "Make its sizes small in a copy of the config, and give that to --model."
    )


def recipe_for(settings: Settings) -> Recipe:
    """Return the recipe of lively weights for a config as it stands."""
    with quiet_transformers(), torch.random.fork_rng(devices=[]), torch.no_grad():
        config, model_class = _read(settings)
        stored = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
        model = model_class._from_config(config, dtype=torch.float32, attn_implementation="eager").float()
        balancer = Balancer(model, choose_draws(model))
        balancer.balance()
        if not balancer.logits(use_cache=True).isfinite().all():
            raise BadInput("its logits are not finite with random weights.")
        return Recipe(_DTYPES.get(stored, "F32"), as_saved(model, balancer.draws))


def config_file(settings: Settings) -> bytes:
    return (json.dumps(settings, indent=2, sort_keys=True) + "\n").encode()


def _unquantized(settings: Settings) -> Settings:
    """Return a config without what says how the weights are quantized, or where the model's own code is."""
    kept = {key: value for key, value in settings.items() if key not in (*_QUANTIZATION, "auto_map")}
    return {key: _unquantized(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _of_known_type(settings: Settings, where: str) -> Settings:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str):
        raise BadInput(f"{where} has no model_type, so it is not a config that transformers can read.")
    if model_type in transformers.CONFIG_MAPPING:
        return settings
    # Some models, such as Kimi K2, have a type of their own and the class of another.
    for known, class_name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if settings.get("architectures") == [class_name]:
            note(f"transformers has no model type '{model_type}', so this {class_name} gets the type '{known}'")
            return settings | {"model_type": known}
    raise BadInput(
        f"{where}: transformers {transformers.__version__} has no architecture '{model_type}', and --tiny does not "
        "run a model's own code. A newer transformers may have it."
    )


def _read(settings: Settings) -> tuple[Any, Any]:
    """Return the config as transformers reads it from a file, and the class whose tensors a checkpoint of it holds."""
    with tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        Path(scratch, "config.json").write_bytes(config_file(settings))
        folder = ModelFolder(Path(scratch), trust_remote_code=False)
        config = folder.config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        auto_class = folder.auto_class
    if type(config) not in auto_class._model_mapping or config.is_encoder_decoder:
        raise BadInput(f"'{config.model_type}' is not a causal language model, so parity cannot track it.")
    # A multimodal checkpoint keeps its towers, even where transformers has a class for its text alone.
    with_towers = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return config, (with_towers if type(config) in with_towers else auto_class._model_mapping)[type(config)]


def _skeleton(settings: Settings) -> tuple[Any, Any]:
    """Return a config as it is read, and its model with shapes and no data."""
    config, model_class = _read(settings)
    with torch.device("meta"):
        return config, model_class._from_config(_read(settings)[0])


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except (BadInput, CannotRun):
        raise
    except ImportError as error:
        raise CannotRun(f"{what} here ({brief(error)}).") from None
    except Exception as error:  # an architecture's code raises what it likes for sizes that do not fit together
        raise BadInput(f"{what} ({brief(error.__cause__ or error)}).") from None


def _stacks(model: Any) -> list[Any]:
    """Return the decoder's outermost lists of modules, the longest of which holds its layers."""
    stacks = {name: each for name, each in model.get_decoder().named_modules() if isinstance(each, torch.nn.ModuleList)}
    return [stack for name, stack in stacks.items() if not any(name.startswith(f"{outer}.") for outer in stacks)]


def _depth(model: Any) -> int:
    return max(map(len, _stacks(model)), default=0)


def _layer_kinds(model: Any) -> set[frozenset[tuple[str, ...]]]:
    """Return each distinct layer, as the names, classes and switches of its modules."""

    def switches(module: Any) -> Iterator[str]:
        named = {key: value for key, value in vars(module).items() if not _NOT_A_SWITCH.match(key)}
        return (f"{key}={value}" for key, value in named.items() if isinstance(value, bool | str) or "window" in key)

    def kind(layer: Any) -> frozenset[tuple[str, ...]]:
        modules = layer.named_modules()
        return frozenset((re.sub(r"\d+", "", name), type(each).__name__, *switches(each)) for name, each in modules)

    return {kind(layer) for stack in _stacks(model) for layer in stack}


def _starts_alike(small: Any, full: Any) -> bool:
    """Return whether the small model's layers have the types of the first ones. Gemma 4 overrides its last layer's."""
    few, all_types = (getattr(each.config.get_text_config(), "layer_types", None) or [] for each in (small, full))
    return few == all_types[: len(few)]


def _check_size(model: Any) -> None:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    sizes = {name: each.numel() for name, each in model.named_parameters() if vocabulary not in each.shape[:1]}
    if (total := sum(sizes.values())) > MOST_WEIGHTS:
        raise BadInput(f"it still has {total:,} weights, and the most are in {max(sizes, key=sizes.__getitem__)}.")
