"""Today's architectures, as llama.cpp's converter and Ollama's write them."""

import shutil
from functools import cache

import gguf
import numpy as np
import pytest
import torch

from benchmarks.gguf_architectures import checked, file_of
from parity.errors import BadInput
from parity.reference.dequantized.model import refuse_unreadable
from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.registry import open_quantized
from parity.store.workspace.pins import make_pin
from parity.store.workspace.root import Workspace
from testkit import llama, ollama
from testkit.published import MODELS, save_published
from tests.support.quantized import ORIGINAL, editing, fixture, gpt_oss_mxfp4, problems


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: save_published(tmp_path_factory.mktemp(name) / "model", name))


def rewritten(source, path, edit=lambda tensors: None, architecture=None, **constants):
    """A copy of a GGUF file of floats, in which a function has changed the tensors."""
    reader = gguf.GGUFReader(source)
    own = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, architecture or own)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            value = constants.get(key.removeprefix(f"{own}."), field.contents())
            writer.add_key_value(key.replace(f"{own}.", f"{writer.arch}."), value, field.types[0])
    tensors = {each.name: np.array(each.data) for each in reader.tensors}
    edit(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", MODELS)
def test_the_converter_s_file_is_faithful(model_of, name):
    model = model_of(name)
    file = file_of(model, "F16")
    assert open_quantized(file).unknown_layout(Checkpoint(model)) is None
    assert problems(file, model) == []


@pytest.mark.parametrize("name", ["granite-moe", "gemma4"])
def test_a_real_server_passes_and_a_wrong_theta_fails(model_of, name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, options = model_of(name), ("--prompt-count", 4, "--tokens", 16)
    file = file_of(model, "Q4_K_M")
    assert checked(model, file, *options)["verdict"] == "pass"
    assert checked(model, file, *options, has_fault=True)["verdict"] == "fail"


@pytest.mark.parametrize(
    ("name", "own", "pinned"),
    [
        ("granite-moe", "blk.0.ffn_up_exps.weight", "layers.0.block_sparse_moe.input_linear.weight"),
        ("qwen3-next", "blk.0.attn_gate.weight", "layers.0.linear_attn.in_proj_qkvz.weight"),
        ("qwen3.5", "blk.0.ssm_a", "layers.0.linear_attn.A_log"),
        ("gpt-oss", "blk.0.ffn_up_exps.bias", "layers.0.mlp.experts.gate_up_proj_bias"),
        ("deepseek-v3", "blk.0.attn_v_b.weight", "layers.0.self_attn.kv_b_proj.weight"),
    ],
)
def test_a_part_of_a_tensor_that_is_wrong_short_or_missing_is_named(model_of, name, own, pinned, tmp_path):
    for edit in (
        lambda tensors: tensors.update({own: np.roll(tensors[own], 1, axis=0)}),
        lambda tensors: tensors.update({own: tensors[own][1:]}),
        lambda tensors: tensors.pop(own),
    ):
        [message] = problems(rewritten(file_of(model_of(name), "F16"), tmp_path / "model.gguf", edit), model_of(name))
        assert pinned in message


@pytest.mark.parametrize(
    ("name", "constants", "words"),
    [
        ("lfm2", {"attention.head_count_kv": [0, 2, 0, 4]}, "num_key_value_heads is [2, 4]"),
        ("gemma4-moe", {"attention.head_count_kv": [2, 2, 2, 2]}, "and [2, 1, 2, 1] in the pin"),
        ("deepseek-v3", {"expert_group_count": 4}, "n_group is 4"),
    ],
)
def test_a_wrong_constant_is_named(model_of, name, constants, words, tmp_path):
    file = rewritten(file_of(model_of(name), "F16"), tmp_path / "model.gguf", **constants)
    assert words in problems(file, model_of(name))[0]


def test_gemma_4_may_not_rotate_the_part_of_a_head_that_the_pin_leaves_alone(model_of, tmp_path):
    model = model_of("gemma4")
    file = rewritten(file_of(model, "F16"), tmp_path / "model.gguf", lambda each: each["rope_freqs.weight"].fill(1))
    assert problems(file, model) == ["rope_freqs.weight does not follow from the pin's RoPE scaling"]


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5-moe"])
def test_the_converter_may_fuse_the_experts_first_products(model_of, name, tmp_path):
    assert problems(llama.convert(model_of(name), tmp_path / "model.gguf", fuse_experts=True), model_of(name)) == []


@pytest.mark.parametrize(("order", "is_right"), [("qkv", True), ("qvk", False), ("qkvv", False)])
def test_a_newer_converter_may_fuse_q_k_and_v(model_of, order, is_right, tmp_path):
    def fuse(tensors):
        parts = {each: tensors.pop(f"blk.1.attn_{each}.weight") for each in "qkv"}
        tensors["blk.1.attn_qkv.weight"] = np.concatenate([parts[each] for each in order])

    file = rewritten(file_of(model_of("llama3"), "F16"), tmp_path / "model.gguf", fuse)
    assert (problems(file, model_of("llama3")) == []) == is_right


def test_a_newer_converter_fuses_the_inputs_of_qwen_3_5_s_linear_attention(model_of, tmp_path):
    def fuse(tensors):
        for whole, parts in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            tensors[f"blk.0.{whole}.weight"] = np.concatenate([tensors.pop(f"blk.0.{each}.weight") for each in parts])

    model = model_of("qwen3.5")
    assert problems(rewritten(file_of(model, "F16"), tmp_path / "model.gguf", fuse), model) == []


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4.5"])
def test_a_layer_that_only_drafts_tokens_may_be_kept_or_left_out(model_of, name, tmp_path):
    """The converter leaves out DeepSeek's, and keeps GLM's."""
    with editing(model := shutil.copytree(model_of(name), tmp_path / "model")) as (tensors, config):
        tensors |= {key.replace(".3.", ".4.", 1): each.clone() for key, each in tensors.items() if "layers.3." in key}
        tensors["model.layers.4.enorm.weight"] = torch.ones(256)
        config["num_nextn_predict_layers"] = 1
    assert problems(file_of(model, "F16"), model) == []


def test_gpt_oss_keeps_its_mxfp4_experts(model_of, tmp_path):
    packed = gpt_oss_mxfp4(model_of("gpt-oss"), tmp_path / "model")
    file = file_of(packed, "F16")
    open_quantized(file).check_headers(Checkpoint(packed))
    assert problems(file, model_of("gpt-oss")) == []


@pytest.mark.parametrize(("rows", "is_right"), [(512, True), (500, False)])
def test_gemma_3_may_lose_only_the_rows_after_its_last_token(tmp_path, rows, is_right):
    def cut(tensors):
        tensors["token_embd.weight"] = tensors["token_embd.weight"][:rows]

    model = save_published(tmp_path / "model", "gemma3", vocab_size=576)
    assert (problems(rewritten(file_of(model, "F16"), tmp_path / "cut.gguf", cut), model) == []) == is_right


def test_ollama_s_gemma_3_is_read_as_ollama_reads_it(tmp_path):
    """Its converter takes 34 layers for the 4B model, whose heads, theta, scaling and epsilon it leaves out."""
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
    rope |= {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    shape = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "query_pre_attn_scalar": 16}
    shape |= {"num_hidden_layers": 34, "layer_types": None, "num_attention_heads": 8, "num_key_value_heads": 4}
    model = save_published(tmp_path / "model", "gemma3", rope_parameters=rope, **shape)
    with editing(model) as (tensors, _):
        for name in [name for name in tensors if name.startswith("vision_tower.")]:
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)
    with ollama.running(tmp_path) as url:
        file = ollama.create(url, "gemma3", model)
    assert problems(file, model) == []
    with editing(model) as (_, config):
        config["text_config"]["rms_norm_eps"] = 1e-5
    assert problems(file, model) == ["rms_norm_eps is 1e-06 in the quantized model, and 1e-05 in the pin"]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_ollama_s_other_files_are_faithful_with_their_vision_tensors(model_of, name, tmp_path):
    with ollama.running(tmp_path) as url:
        assert problems(ollama.create(url, name, model_of(name)), model_of(name)) == []


def spare(name):
    return lambda tensors: tensors.update({name: np.ones(1, "f4")})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architecture": "gptoss"}, "pip install -U gguf"),
        ({"architecture": "bloom"}, "how llama.cpp's converter rearranges the architecture 'bloom'"),
        ({"architecture": "xverse"}, "k_proj.weight differs"),
        ({"edit": spare("blk.0.attn_q.scale")}, "what the tensor blk.0.attn_q.scale is for"),
        ({"edit": spare("v.patch_embd.weight"), "rope.freq_base": 1e4}, "how Ollama's converter rearranges"),
        ({"edit": lambda tensors: tensors.update(counts=np.ones(1, "i4"))}, "tensor type I32"),
    ],
)
def test_a_check_refuses_what_it_cannot_map_before_it_captures_anything(model_of, changes, words, empty, tmp_path):
    model = model_of("llama3")
    file = rewritten(file_of(model, "F16"), tmp_path / "model.gguf", **changes)
    done = empty.parity("check", "--model", model, "--command", "true", "--quantized", file, expect=2)
    assert words in done.err and "capturing" not in done.err


def test_a_check_refuses_a_folder_that_it_cannot_read_before_it_captures_anything(empty, tmp_path):
    with editing(folder := fixture("autoawq-int4", tmp_path / "awq")) as (tensors, _):
        tensors["model.norm.weight"] = torch.ones(64, dtype=torch.int8)
    done = empty.parity("check", "--model", ORIGINAL, "--command", "true", "--quantized", folder, expect=2)
    assert "AWQ does not explain" in done.err and "capturing" not in done.err


def test_readable_files_are_looked_at_again_only_once_they_change(empty, tmp_path, monkeypatch):
    folder, workspace = fixture("autoawq-int4", tmp_path / "awq"), Workspace(empty.root)
    pin = make_pin(workspace, str(ORIGINAL), None, False)
    refuse_unreadable(workspace, pin, str(folder))
    with monkeypatch.context() as patch:
        patch.setattr("parity.reference.quantization.registry.open_quantized", None)
        refuse_unreadable(workspace, pin, str(folder))
    with editing(folder) as (tensors, _):
        tensors["model.norm.weight"] = torch.ones(64, dtype=torch.int8)
    with pytest.raises(BadInput, match="AWQ does not explain"):
        refuse_unreadable(workspace, pin, str(folder))


def test_a_header_that_is_cut_short_is_refused(model_of, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(file_of(model_of("llama3"), "F16").read_bytes()[:2000])
    with pytest.raises(BadInput, match="ends within its header"):
        open_quantized(path)
