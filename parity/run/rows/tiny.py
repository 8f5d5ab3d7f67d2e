"""Adding a row for a tiny model: a small copy of an architecture, with seeded weights.

The workspace keeps the model's config, its tokenizer and the recipe of its weights. The weights are never committed.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.errors import BadInput
from parity.reference.hf.loading import collector_paused
from parity.run.rows.add import NewRow, add_pinned, check_new, would_overwrite
from parity.store.host.console import note, step
from parity.store.host.files import read_bytes, write_atomic
from parity.store.records.codec import parse_json
from parity.store.records.row import Pin, Row, Seeded
from parity.store.workspace.pins import files_but_weights, make_pin
from parity.store.workspace.root import Workspace
from parity.store.workspace.seeded import RECIPE, materialize_tiny, recipe_file

# The files are pinned by their hashes, so git must neither convert their line ends nor ignore any of them.
_GIT_SETTINGS = {".gitattributes": b"* -text\n", ".gitignore": b"!*\n.*.partial\n"}
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"}
_OF_THE_WEIGHTS = {"params.json", "hf_quant_config.json", "quant_config.json", "quantize_config.json"}


def add_tiny(workspace: Workspace, new: NewRow, model: str, revision: str | None, seed: int) -> tuple[Row, Path]:
    """Add the row, and return it with the folder from which an engine can load its model."""
    check_new(workspace, new)
    files, description = _tiny_files(model, revision)
    place = f"specs/tiny/{new.name}"
    kept = {f"{place}/{name}": data for name, data in (_GIT_SETTINGS | files).items()}
    for path in workspace.list(place):
        if workspace.read(path) != kept.get(path):
            raise would_overwrite(path, "a file of another tiny model")
    with tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        for name, data in files.items():
            write_atomic(Path(scratch, name), data)
        folder = materialize_tiny(Path(scratch), seed)
    pin = Pin(make_pin(workspace, str(folder), None, False).files, seeded=Seeded(seed, folder=place))
    return add_pinned(workspace, replace(new, description=description), pin, folder, kept), folder


def _tiny_files(model: str, revision: str | None) -> tuple[dict[str, bytes], str]:
    """Return the files that the workspace keeps of a tiny model, and a description of that model."""
    config_alone = Path(model).expanduser()
    is_file = config_alone.is_file() or model.endswith(".json")
    paths = {"config.json": config_alone} if is_file else files_but_weights(model, revision)
    if "config.json" not in paths:
        raise BadInput(f"{model} has no config.json.")
    given: Any = parse_json(read_bytes(paths["config.json"]), model if is_file else f"{model}/config.json")
    if not isinstance(given, dict):
        raise BadInput(f"the config of {model} is not a JSON object.")
    has_tokenizer = bool(paths.keys() & _VOCABULARIES)
    with step("making the tiny model"), collector_paused():
        from parity.reference.tiny.model import config_file, design

        tiny = design(given, model, keep_vocabulary=has_tokenizer)
    note(
        f"the tiny model has {tiny.layers[1]} of the {tiny.layers[0]} layers, and {tiny.weights[1]:,} weights in place "
        f"of {tiny.weights[0]:,}{'' if has_tokenizer else '. It has no tokenizer, so its prompts are token IDs'}"
    )
    files = {name: read_bytes(path) for name, path in paths.items() if has_tokenizer and name not in _OF_THE_WEIGHTS}
    files |= {"config.json": config_file(tiny.config), RECIPE: recipe_file(tiny.recipe)}
    return files, f"A tiny {tiny.config['architectures'][0]} with synthetic, seeded weights"
