"""Quantized safetensors checkpoints: the committed fixtures, and others that the makers' libraries write here."""

import json
import re
import shutil
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.dequantize import write_dequantized
from parity.reference.quantization.fidelity import compare_tensors
from parity.reference.quantization.registry import open_quantized
from testkit.project import CHECKOUT

FIXTURES = CHECKOUT / "tests/reference/quantization/formats/fixtures"
ORIGINAL = FIXTURES / "original"
WRITTEN_BY_TOOLS = sorted(path.parent.name for path in FIXTURES.glob("*/reading.safetensors"))
LAYER = "model.layers.0"


def fixture(name, folder):
    """A copy of a fixture, with the original's tokenizer."""
    shutil.copytree(ORIGINAL, folder)
    return shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("reading.*"))


@contextmanager
def editing(folder):
    """Yield a checkpoint's tensors and config, and save what is done to them."""
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    yield tensors, config
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(config))


def scale_of(tensors, module):
    return next(name for name in tensors if re.fullmatch(rf"{module}[._](scales|(weight_)?scale(_inv)?)", name))


def drop_scale(folder, module):
    """Make a weight's scales one, as if its values had been saved without them."""
    with editing(folder) as (tensors, _):
        scale = tensors[name := scale_of(tensors, module)]
        tensors[name] = torch.full(scale.shape, 127 if scale.dtype == torch.uint8 else 1).to(scale.dtype)


def problems(folder, original=ORIGINAL):
    """The messages with which a folder fails to be a faithful copy."""
    weights, pin = open_quantized(folder), Checkpoint(original)
    shutil.rmtree(plain := folder.with_name(f"{folder.name}-plain"), ignore_errors=True)
    plain.mkdir()
    storage = write_dequantized(weights, pin, plain, torch.float32)
    found = weights.differences(pin) + compare_tensors(weights, storage, Checkpoint(plain), pin).problems
    return [each.message for each in found]


def transformers_fp8(original, folder, block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=block)
    with editing(shutil.copytree(original, folder)) as (tensors, config):
        projections = {name: each for name, each in tensors.items() if name.endswith(("_proj.weight", "_proj"))}
        tensors |= Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert(projections)
        config["quantization_config"] = settings.to_dict()
    return folder


def compress(weight, scheme):
    """Round a matrix to nearest with compressed-tensors, and return the tensors that it would save."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, maybe_pad_tensor_for_block_quant

    arguments = scheme.weights
    height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    blocks = (
        maybe_pad_tensor_for_block_quant(weight, (height, width)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    )
    scale, zero = calculate_qparams(blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3)), arguments)
    parts = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    return BaseCompressor.get_value_from_registry(scheme.format).compress(parts, scheme)


def preset(name):
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(name, ["Linear"])
    for arguments in (scheme.weights, scheme.input_activations):
        if arguments and arguments.group_size == 128:
            arguments.group_size = 32
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def compressed(original, folder, name):
    from compressed_tensors.quantization import QuantizationConfig

    scheme = preset(name)
    with editing(shutil.copytree(original, folder)) as (tensors, config):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            tensors |= {
                key.removesuffix("weight") + role: each for role, each in compress(tensors.pop(key), scheme).items()
            }
        settings = {"format": scheme.format, "ignore": ["lm_head"], "quantization_status": "compressed"}
        config["quantization_config"] = QuantizationConfig(config_groups={"all": scheme}, **settings).model_dump(
            mode="json"
        )
    return folder


def gpt_oss_mxfp4(original, folder):
    """OpenAI's own quantizer needs a GPU, so compressed-tensors packs the blocks, and transformers can read them."""
    with editing(shutil.copytree(original, folder)) as (tensors, config):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts = [compress(each.T.contiguous(), preset("MXFP4A16")) for each in tensors.pop(key)]
            tensors[f"{key}_blocks"] = torch.stack([each["weight_packed"].unflatten(1, (-1, 16)) for each in experts])
            tensors[f"{key}_scales"] = torch.stack([each["weight_scale"] for each in experts])
        config["quantization_config"] = {"quant_method": "mxfp4"}
    return folder


WRITERS = {
    "transformers-fp8-blocks": partial(transformers_fp8, block=(32, 32)),
    "transformers-fp8-tensor": partial(transformers_fp8, block=None),
    **{name: partial(compressed, name=name) for name in ("FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "MXFP4")},
}
