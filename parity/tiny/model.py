"""Making a tiny model's config and the recipe of its weights."""

import json
from pathlib import Path
from typing import Any

from parity.engines.hf.folder import ModelFolder
from parity.engines.hf.loading import quiet_transformers
from parity.host.files import write_atomic
from parity.schema.recipe import Recipe
from parity.tiny.weights import as_saved, choose_draws
from parity.workspace.recipes import weights_file


def save_model(config: dict[str, Any], folder: Path, seed: int = 0) -> None:
    """Save a checkpoint of a config as it stands, with seeded weights."""
    import transformers
    from msgspec.structs import replace

    write_atomic(folder / "config.json", json.dumps(config, indent=2, sort_keys=True).encode())
    with quiet_transformers():
        model = getattr(transformers, config["architectures"][0])(ModelFolder(folder, False).config)
        draws = choose_draws(model)
        for name, draw in draws.items():
            if name.endswith(("model.norm.weight", "embedding_norm.weight")):
                draws[name] = replace(draw, mean=draw.mean - 1, either_side=1.0)
        recipe = Recipe("F32", as_saved(model, draws))
    write_atomic(folder / "model.safetensors", weights_file(recipe, seed))
