"""parity reads each format as its makers do, and refuses what it does not understand."""

import inspect

import pytest
import torch
from safetensors.torch import load_file

from parity.errors import BadInput
from parity.reference.quantization.registry import open_quantized
from tests.support import quantized
from tests.support.quantized import FIXTURES, LAYER, ORIGINAL, WRITTEN_BY_TOOLS, editing, fixture

DOWN = f"{LAYER}.mlp.down_proj"


def read(folder):
    return {each.name: each for each in open_quantized(folder).tensors(None)}


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", WRITTEN_BY_TOOLS)
def test_weights_are_those_that_the_tool_itself_reads(name, tmp_path):
    tensors, theirs = read(fixture(name, tmp_path / "model")), load_file(FIXTURES / name / "reading.safetensors")
    assert len(theirs) == 7
    for key, product in theirs.items():
        values = tensors[key].values
        assert error(values @ torch.arange(values.shape[1]).float().mul(0.7).sin(), product) < 0.008  # theirs: 16 bits


@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "compressed-tensors"])
def test_weights_are_those_that_transformers_loads(kind, gpt_oss, tmp_path):
    import transformers

    write, original, settings = {
        "fp8": (lambda *paths: quantized.transformers_fp8(*paths, (32, 32)), ORIGINAL, "FineGrainedFP8Config"),
        "mxfp4": (quantized.gpt_oss_mxfp4, gpt_oss, "Mxfp4Config"),
        "compressed-tensors": (
            lambda *paths: quantized.compressed(*paths, "MXFP4"),
            ORIGINAL,
            "CompressedTensorsConfig",
        ),
    }[kind]
    folder, settings = write(original, tmp_path / "model"), getattr(transformers, settings)
    # transformers 5.12 has another name for this, for compressed-tensors.
    is_older = "dequantize" not in inspect.signature(settings).parameters
    settings = settings(run_compressed=False) if is_older else settings(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings).state_dict()
    ours = [each for each in read(folder).values() if each.allowed_error]
    assert ours and all(error(each.values, theirs[each.name].float()) < 0.004 for each in ours)


def test_columns_follow_their_group_index(tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    folder = quantized.compressed(ORIGINAL, tmp_path / "model", "W4A16")
    expected, order = read(folder)[f"{DOWN}.weight"].values, torch.arange(96) * 7 % 96
    with editing(folder) as (tensors, config):
        values = unpack_from_int32(tensors[f"{DOWN}.weight_packed"], 4, (64, 96))
        tensors |= {f"{DOWN}.weight_packed": pack_to_int32(values[:, order], 4), f"{DOWN}.weight_g_idx": order // 32}
        config["quantization_config"]["config_groups"]["all"]["weights"]["actorder"] = "group"
    assert torch.equal(read(folder)[f"{DOWN}.weight"].values, expected[:, order])


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("modelopt-fp8", {"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        ("modelopt-fp8", {"quant_algo": "NVFP4"}, "_proj.weight is stored as F8_E4M3"),
        ("autoawq-int4", {"version": "gemv"}, "'gemv'"),
        ("autoawq-int4", {"group_size": 64}, "groups of 64"),
        ("auto-round-int4", {"bits": 8}, "8 bits"),
        ("llm-compressor-int4-gptq", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ("llm-compressor-int4-gptq", {"ignore": [DOWN]}, f"{DOWN}.weight_packed"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(name, settings, named, tmp_path):
    with editing(folder := fixture(name, tmp_path / "model")) as (_, config):
        config["quantization_config"] |= settings
    with pytest.raises(BadInput, match=named):
        read(folder)


def test_one_scale_in_place_of_one_for_each_row_is_refused(tmp_path):
    with editing(folder := quantized.compressed(ORIGINAL, tmp_path / "model", "FP8_DYNAMIC")) as (tensors, _):
        tensors[f"{DOWN}.weight_scale"] = tensors[f"{DOWN}.weight_scale"][:1]
    with pytest.raises(BadInput, match="64 by 1 scales"):
        read(folder)


def test_settings_that_lie_only_in_their_own_file_count(tmp_path):
    with editing(folder := fixture("modelopt-fp8", tmp_path / "model")) as (_, config):
        del config["quantization_config"]
    assert open_quantized(folder).method == "ModelOpt fp8" and not quantized.problems(folder)


@pytest.mark.parametrize("factor", [1, 1e-4, 1e4])
def test_a_wrong_input_scale_cannot_raise_the_allowed_noise(factor, tmp_path):
    with editing(folder := quantized.compressed(ORIGINAL, tmp_path / "model", "W8A8")) as (tensors, config):
        scheme = config["quantization_config"]["config_groups"]["all"]
        scheme["input_activations"] |= {"dynamic": False, "strategy": "tensor"}
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name.replace("weight_", "input_")] = torch.tensor([factor / 127])
    inputs = torch.linspace(-1, 1, 960).reshape(10, 96)
    assert 0.001 < error(read(folder)[f"{DOWN}.weight"].round_inputs(inputs), inputs) < 0.02
