"""Checkpoints that are themselves quantized."""

from collections.abc import Iterator
from contextlib import contextmanager

from parity.errors import BadInput
from parity.host.files import read_bytes
from parity.schema.codec import parse_json
from parity.workspace.pins import Weights


@contextmanager
def plain_weights(weights: Weights) -> Iterator[Weights]:
    """Yield the files to load, which hold floating-point tensors. transformers would drop scales it does not know."""
    config = parse_json(read_bytes(weights.paths["config.json"]), "config.json")
    if isinstance(config, dict) and (settings := config.get("quantization_config")):
        raise BadInput(f"the checkpoint is quantized with '{settings.get('quant_method')}', which parity cannot load.")
    yield weights
