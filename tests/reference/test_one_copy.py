"""The reference on one narrow copy of the weights, against transformers' own model in each dtype."""

import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from parity.reference import widening
from parity.reference.hf.placement import working_memory
from parity.reference.model import Reference
from parity.reference.replay import ForcedSequence, Replay
from parity.store.workspace.pins import make_pin
from parity.store.workspace.root import Workspace
from testkit.models import VOCABULARY, save_tiny

SMALL = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "qwen3_moe": SMALL | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma3_text": SMALL | {"hidden_size": 48},  # it scales by the root of 48, which bfloat16 would round
}


def edit_weights(folder, change):
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    safetensors.torch.save_file(change({name: each.clone() for name, each in tensors.items()}), path, {"format": "pt"})
    return folder


def save_narrow(folder, architecture, wide="no tensor", **config):
    folder = save_tiny(folder, architecture, **CONFIGS[architecture] | config)
    return edit_weights(folder, lambda own: {name: own[name] if wide in name else own[name].bfloat16() for name in own})


def logprobs(model):
    return Replay(model, np.tile(np.arange(10), (8, 1)), [ForcedSequence(list(range(40, 52)), range(8))]).logprobs()


def add(project, folder, *flags, name="row", expect=0):
    prompts = project.write("prompts.jsonl", '{"ids": [5, 6, 7, 8, 9]}\n{"ids": [20, 30, 40, 50, 60, 70, 80]}\n')
    return project.parity("add", name, "--model", folder, "--prompts", prompts, "--tokens", 6, *flags, expect=expect)


@pytest.mark.parametrize("architecture", CONFIGS)
def test_one_copy_computes_what_a_model_loaded_in_each_dtype_does(empty, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(widening, "_CPU_PART", 5000)
    folder, workspace = save_narrow(tmp_path / "model", architecture, wide="mlp.gate.weight"), Workspace(empty.root)
    with Reference(workspace, make_pin(workspace, str(folder), None, False)) as reference:
        for name, weight in reference.model.named_parameters():
            is_narrow = weight.ndim > 1 and "mlp.gate.weight" not in name
            assert getattr(weight, "stored", weight).dtype == (torch.bfloat16 if is_narrow else torch.float32)
        for dtype, attention in [("bfloat16", "eager"), ("float16", None), ("float32", None)]:
            plain = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, attn_implementation=attention
            )
            with reference.computing_in(dtype, attention) as model:
                assert model.config._attn_implementation == plain.config._attn_implementation
                allowed = 2e-5 if dtype == "float32" else 8 * torch.finfo(plain.dtype).eps
                np.testing.assert_allclose(logprobs(model), logprobs(plain), atol=allowed)


@pytest.mark.parametrize("rows", [1, 16, 37])
def test_large_products_are_right_in_either_layout_of_the_weight(monkeypatch, rows):
    monkeypatch.setattr(widening, "_CPU_PART", 2**17)
    torch.manual_seed(0)
    stored, states = torch.randn(3, 512, 512).bfloat16(), torch.randn(512, rows).T
    ends = torch.tensor([rows // 2, rows // 2, rows], dtype=torch.int32)
    for weights in (stored, stored.transpose(1, 2)):
        wide, plain = widening.WidenedTensor(weights, torch.float32, torch.device("cpu")), weights.float()
        torch.testing.assert_close(states @ wide[0], states @ plain[0], atol=1e-3, rtol=0)
        expected = torch.cat([states[: rows // 2] @ plain[0], states[rows // 2 :] @ plain[2]])
        torch.testing.assert_close(torch._grouped_mm(states, wide, ends), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_capture_of_long_prompts_never_widens_the_whole_head(empty, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(widening, "_CPU_PART", 5000)
    convert, shapes = widening.WidenedTensor.converted, set()

    def converted(weight, *part):
        result = convert(weight, *part)
        if result.dtype != weight.stored.dtype:
            shapes.add(result.shape)
        return result

    monkeypatch.setattr(widening.WidenedTensor, "converted", converted)
    folder = save_narrow(tmp_path / "model", architecture, max_position_embeddings=1024)
    text = [at * 7 % 250 for at in range(560)]
    prompts = empty.write("prompts.jsonl", f'{{"ids": {text[:530]}}}\n{{"ids": {text}}}\n')
    empty.parity("add", "row", "--model", folder, "--prompts", prompts, "--tokens", 4, expect=0)
    assert shapes and not any(VOCABULARY in shape for shape in shapes)


def test_a_backward_pass_keeps_no_widened_weight_and_none_can_be_changed():
    stored, states, saved = torch.randn(8, 4).bfloat16(), torch.randn(3, 4, requires_grad=True), []
    weight = widening.WidenedTensor(stored, torch.float32, stored.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        torch.nn.functional.linear(states, weight).sum().backward()
    assert [type(each) for each in saved] == [widening.WidenedTensor]
    torch.testing.assert_close(states.grad[0], stored.float().sum(0))
    with pytest.raises(RuntimeError, match="in place"):
        weight.mul_(2)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_weights_on_disk_give_the_same_golden_and_the_receipt_says_so(empty, tmp_path, monkeypatch, architecture):
    folder = save_narrow(tmp_path / "model", architecture, num_hidden_layers=5)
    add(empty, folder, name="whole")
    needed = working_memory(transformers.AutoConfig.from_pretrained(folder), 4, on_gpu=False)
    monkeypatch.setenv("PARITY_HOST_MEMORY", f"{(needed + 380_000) / 0.9 / 1000:.0f}KB")
    assert "on disk" in add(empty, folder, name="spread").err
    assert empty.oracle("spread")["floats"] == empty.oracle("whole")["floats"]
    result = empty.parity("run", "whole", "--target", "cpu", "--json", expect=0).result
    device = empty.receipt(result["receipt"])["identity"]["device"]
    assert (device["computed_on"], device["weights_on"]) == (["cpu"], ["cpu", "disk"])


def test_what_cannot_fit_is_said_before_loading(empty, tiny_model, monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    monkeypatch.setenv("PARITY_HOST_MEMORY", "1MB")
    assert "to compute in, and cpu has 0.9 MB free" in add(empty, tiny_model, expect=3).err
    monkeypatch.setenv("PARITY_HOST_MEMORY", "plenty")
    assert "must be a size such as 8GB" in add(empty, tiny_model, expect=2).err


def test_a_tensor_that_would_be_ignored_is_refused_by_name(empty, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight_scale"
    folder = edit_weights(save_tiny(tmp_path / "model"), lambda own: own | {name: torch.ones(1)})
    assert f"would ignore the tensors {name}" in add(empty, folder, expect=2).err
    add(empty, folder, "--accept-incomplete")
    labels = empty.parity("run", "row", "--target", "cpu", "--json", expect=0).result["labels"]
    assert f"the oracle lacks the effect of the tensors {name}" in labels


def test_tekken_json_is_pinned_and_never_passed_over_as_a_tokenizer(empty, tmp_path):
    folder = save_tiny(tmp_path / "model", "mistral", **SMALL)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / "tekken.json").write_text("{}")
    assert "tekken.json" in make_pin(Workspace(empty.root), str(folder), None, False).files
    assert "cannot load the tokenizer" in add(empty, folder, expect=2).err


def test_the_text_path_of_a_multimodal_checkpoint_gets_a_whole_golden(empty, tmp_path):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = shape | SMALL | {"model_type": "mistral", "vocab_size": 257, "initializer_range": 0.2}
    vision = shape | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14}
    torch.manual_seed(0)
    model = transformers.Mistral3ForConditionalGeneration(
        transformers.Mistral3Config(text_config=text, vision_config=vision)
    )
    model.bfloat16().save_pretrained(folder := tmp_path / "model")
    extra = ["preprocessor_config.json", "chat_template.json", "additional_chat_templates/tools.jinja"]
    for name in extra:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    assert set(extra) <= add(empty, folder, "--json").json["pin"]["files"].keys()
    assert empty.oracle("row")["noise"].keys() == {"float32", "bfloat16", "float16"}
    empty.parity("run", "row", "--target", "cpu", expect=0)


MANY_SHAPES = """
import mmap, pathlib, torch
from parity.reference.widening import WidenedTensor
from parity.store.host.process import run

def megabytes_after(widths):
    for width in widths:
        for dtype, inputs in ((torch.float32, 512), (torch.bfloat16, 64)):
            weight = WidenedTensor(torch.ones(width, inputs, dtype=torch.bfloat16), dtype, torch.device("cpu"))
            torch.nn.functional.linear(torch.ones(48, inputs, dtype=dtype), weight)
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6

before = megabytes_after(range(128, 192))
print(megabytes_after(range(192, 500)) - before, b"_CAPACITY" in run(["env"]).stdout)
"""


def test_memory_does_not_grow_with_the_number_of_shapes_and_no_server_is_given_that_limit():
    grown, is_inherited = subprocess.check_output(
        [sys.executable, "-c", MANY_SHAPES], env=os.environ, text=True
    ).split()
    assert float(grown) < 40
    assert is_inherited == "False"
