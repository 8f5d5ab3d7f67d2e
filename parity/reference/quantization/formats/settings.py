"""Finding where a model's folder says how it is quantized."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parity.errors import BadInput
from parity.store.host.files import read_bytes
from parity.store.records.codec import parse_json
from parity.store.records.quantization import CacheType

CONFIG_KEYS = ("quantization_config", "compression_config")
SETTINGS_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
"""The files in which some tools keep their settings outside `config.json`, and the method that each implies."""


def quantization_settings(paths: Mapping[str, Path]) -> dict[str, Any] | None:
    """Return a model's quantization settings, with `quant_method` filled in, or None if it is not quantized."""
    config = _read(paths["config.json"]) if "config.json" in paths else {}
    inline = (part.get(key) for part in (config, config.get("text_config") or {}) for key in CONFIG_KEYS)
    settings: Any = next(filter(None, inline), {})
    if not isinstance(settings, dict):
        raise BadInput("the quantization_config in config.json is not a JSON object.")
    for name, method in SETTINGS_FILES.items():
        if name in paths and settings.get("quant_method", method) == method:
            own = _read(paths[name])
            settings = {"quant_method": method} | own.get("quantization", own) | settings
    return settings | {"quant_method": str(settings.get("quant_method", "")).lower()} if settings else None


def folder_settings(folder: Path) -> dict[str, Any] | None:
    return quantization_settings({path.name: path for path in folder.glob("*config.json")})


def cache_type(folder: Path) -> CacheType | None:
    """Return the type of KV cache that a checkpoint asks for. vLLM and SGLang then use it without being told to."""
    settings = folder_settings(folder) or {}
    return "fp8" if settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo") else None


def _read(path: Path) -> dict[str, Any]:
    if not isinstance(contents := parse_json(read_bytes(path), path.name), dict):
        raise BadInput(f"{path.name} is not a JSON object.")
    return contents
