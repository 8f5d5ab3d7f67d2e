"""A right checkpoint is a faithful copy, however its method moved the weights, and a damaged one is not."""

import shutil

import pytest
import torch

from parity.reference.quantization.experts import FusedLayout
from testkit.models import save_tiny
from tests.support import quantized
from tests.support.quantized import (
    LAYER,
    ORIGINAL,
    WRITERS,
    WRITTEN_BY_TOOLS,
    drop_scale,
    editing,
    fixture,
    problems,
    scale_of,
)

NORM, UP, DOWN = f"{LAYER}.post_attention_layernorm.weight", f"{LAYER}.mlp.up_proj", f"{LAYER}.mlp.down_proj"
EXPERTS = f"{LAYER}.mlp.experts"
SOME = ["modelopt-nvfp4", "llm-compressor-int8-smoothquant", "autoawq-int4", "gptqmodel-int3-asymmetric"]


@pytest.mark.parametrize("checkpoint", [*WRITTEN_BY_TOOLS, *WRITERS], indirect=True)
def test_a_right_checkpoint_is_faithful_until_a_scale_is_dropped(checkpoint):
    assert problems(checkpoint) == []
    drop_scale(checkpoint, UP)
    assert problems(checkpoint)


@pytest.mark.parametrize("checkpoint", SOME, indirect=True)
def test_a_missing_scale_is_named(checkpoint):
    with editing(checkpoint) as (tensors, _):
        del tensors[name := scale_of(tensors, UP)]
    assert problems(checkpoint)[0] == f"the quantized weights lack {name}"


@pytest.mark.parametrize("checkpoint", SOME, indirect=True)
def test_a_doubled_scale_fails(checkpoint):
    with editing(checkpoint) as (tensors, _):
        scale = tensors[name := scale_of(tensors, UP)]
        tensors[name] = scale + 1 if scale.dtype == torch.uint8 else (scale.float() * 2).to(scale.dtype)
    assert problems(checkpoint)


@pytest.mark.parametrize("checkpoint", SOME, indirect=True)
def test_swapped_tensors_fail(checkpoint):
    with editing(checkpoint) as (tensors, _):
        for up in [name for name in tensors if name.startswith(UP)]:
            gate = up.replace("up_proj", "gate_proj")
            tensors[up], tensors[gate] = tensors[gate], tensors[up]
    assert "gate_proj" in problems(checkpoint)[0]


def test_another_models_weights_fail(tmp_path):
    with editing(other := shutil.copytree(ORIGINAL, tmp_path / "other")) as (tensors, _):
        tensors |= {name: each.roll(1, 0) for name, each in tensors.items() if "_proj" in name}
    assert "6 more tensors" in problems(fixture("llm-compressor-int4-awq", tmp_path / "model"), other)[0]


def test_scales_that_were_not_folded_into_the_norm_fail(tmp_path):
    with editing(folder := fixture("llm-compressor-int8-smoothquant", tmp_path / "model")) as (tensors, _):
        tensors[NORM] = torch.ones_like(tensors[NORM])
    assert "gate_proj" in problems(folder)[0]


@pytest.mark.parametrize(("channels", "factor"), [(slice(None), 1.1), (slice(3, 4), 100), (slice(3, 4), -1)])
def test_a_wrong_norm_does_not_pass_for_rescaling(channels, factor, tmp_path):
    with editing(folder := quantized.compressed(ORIGINAL, tmp_path / "model", "W4A16")) as (tensors, _):
        tensors[NORM][channels] *= factor
    assert NORM in problems(folder)[0]


def spread(count):
    return torch.arange(count).mul(1.3).sin().exp()


@pytest.mark.parametrize("left_out", [None, NORM, f"{DOWN}.weight", f"{LAYER}.self_attn.o_proj.weight"])
@pytest.mark.parametrize(("architecture", "offset"), [("qwen2", 0), ("gemma", 1)])
def test_rescaling_counts_only_if_both_sides_moved(architecture, offset, left_out, tmp_path):
    shape = {"num_hidden_layers": 1, "intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
    original = save_tiny(tmp_path / "original", architecture, **shape)
    with editing(original) as (tensors, _):
        tensors |= {name: spread(len(each)) for name, each in tensors.items() if name.endswith("bias")}
    with editing(moved := shutil.copytree(original, tmp_path / "moved")) as (tensors, _):
        before, value = dict(tensors), f"{LAYER}.self_attn.v_proj"
        tensors[NORM] = (tensors[NORM] + offset) / spread(64) - offset
        factors = {
            f"{LAYER}.mlp.gate_proj.weight": spread(64),
            f"{UP}.weight": spread(64) / spread(96)[:, None],
            f"{DOWN}.weight": spread(96),
            f"{value}.weight": 1 / spread(32)[:, None],
            f"{value}.bias": 1 / spread(32),
            f"{LAYER}.self_attn.o_proj.weight": spread(32).reshape(2, 16).repeat_interleave(2, dim=0).flatten(),
        }
        tensors |= {name: tensors[name] * factor for name, factor in factors.items() if name in tensors}
        tensors |= {left_out: before[left_out]} if left_out else {}
    assert bool(problems(quantized.compressed(moved, tmp_path / "model", "W4A16_ASYM"), original)) == bool(left_out)


def test_mxfp4_experts_are_faithful_until_a_scale_is_dropped(gpt_oss, tmp_path):
    folder = quantized.gpt_oss_mxfp4(gpt_oss, tmp_path / "model")
    assert problems(folder, gpt_oss) == []
    drop_scale(folder, f"{EXPERTS}.down_proj")
    assert f"{EXPERTS}.down_proj" in problems(folder, gpt_oss)[0]


def test_separate_experts_are_compared_with_the_pins_fused_ones(gpt_oss, tmp_path):
    with editing(separate := shutil.copytree(gpt_oss, tmp_path / "separate")) as (tensors, _):
        for suffix, kind in (("", "weight"), ("_bias", "bias")):
            gate_up, down = (tensors.pop(f"{EXPERTS}.{name}_proj{suffix}") for name in ("gate_up", "down"))
            for name, fused in {"gate": gate_up[..., 0::2], "up": gate_up[..., 1::2], "down": down}.items():
                tensors |= {f"{EXPERTS}.{n}.{name}_proj.{kind}": each.t().clone() for n, each in enumerate(fused)}
    folder = quantized.compressed(separate, tmp_path / "model", "W4A16")
    assert problems(folder, gpt_oss) == []
    drop_scale(folder, f"{EXPERTS}.1.up_proj")
    assert f"{EXPERTS}.gate_up_proj" in problems(folder, gpt_oss)[0]


def test_fused_experts_are_compared_with_the_pins_separate_ones(tmp_path):
    shape = {"num_hidden_layers": 1, "num_key_value_heads": 2, "moe_intermediate_size": 32}
    original = save_tiny(tmp_path / "original", "qwen3_moe", num_experts=3, num_experts_per_tok=2, **shape)
    with editing(fused := shutil.copytree(original, tmp_path / "fused")) as (tensors, _):
        for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
            tensors[name] = FusedLayout(inputs_first=False, interleaved=False).fuse(name, 3, tensors.pop)
    folder = quantized.transformers_fp8(fused, tmp_path / "model", (32, 32))
    assert problems(folder, original) == []
    drop_scale(folder, f"{EXPERTS}.down_proj")
    assert f"{EXPERTS}.0.down_proj.weight" in problems(folder, original)[0]


@pytest.mark.parametrize("checkpoint", ["transformers-fp8-blocks"], indirect=True)
def test_a_copy_may_leave_out_the_layer_that_only_drafts_tokens(checkpoint, tmp_path):
    with editing(original := shutil.copytree(ORIGINAL, tmp_path / "original")) as (tensors, config):
        tensors["model.layers.1.enorm.weight"] = torch.ones(64)
        config["num_nextn_predict_layers"] = 1
    assert problems(checkpoint, original) == []
    with editing(checkpoint) as (tensors, _):
        del tensors[NORM]
    assert problems(checkpoint, original) == [f"{NORM} is missing"]


@pytest.mark.parametrize("fault", [None, "a channel is not zero", "the last product is padded elsewhere"])
def test_an_mlp_may_be_padded_with_zeros(fault, tmp_path):
    """Qwen's 72B models have a channel of zeros after each of their first channels."""
    with editing(padded := shutil.copytree(ORIGINAL, tmp_path / "padded")) as (tensors, config):
        size = config["intermediate_size"]
        config["intermediate_size"] += 32
        places = torch.arange(size) + torch.arange(size).clamp(max=32)
        for name, axis in ((f"{UP}.weight", 0), (f"{LAYER}.mlp.gate_proj.weight", 0), (f"{DOWN}.weight", 1)):
            values = tensors[name].movedim(axis, 0)
            own = torch.arange(size) if axis and fault == "the last product is padded elsewhere" else places
            tensors[name] = values.new_zeros(size + 32, values.shape[1]).index_copy(0, own, values).movedim(0, axis)
        tensors[f"{UP}.weight"][1] = 0.1 if fault == "a channel is not zero" else 0
    assert bool(problems(quantized.compressed(padded, tmp_path / "model", "W4A16"))) == bool(fault)
