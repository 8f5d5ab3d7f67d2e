"""The first question: is the file a faithful copy of the pin? It needs no engine."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from parity.errors import BadInput
from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.constants import folder_differences
from parity.reference.quantization.dequantize import write_dequantized
from parity.reference.quantization.fidelity import compare_tensors
from parity.reference.quantization.registry import open_quantized
from parity.reference.quantization.rounding import cache_rounding
from testkit import llama
from testkit.tools import need_tool

UP = "model.layers.1.mlp.up_proj.weight"


def compared(path, original, tmp_path):
    (folder := tmp_path / "dequantized").mkdir()
    weights, pin = open_quantized(path), Checkpoint(original)
    fidelity = compare_tensors(weights, write_dequantized(weights, pin, folder, torch.float32), Checkpoint(folder), pin)
    return {each.code: each.message for each in weights.differences(pin) + fidelity.problems}, fidelity.losses


def edited(original, folder, tensors=None, **files):
    """A copy of a model in which functions have changed the tensors, or JSON files such as `config`."""
    shutil.copytree(original, folder)
    if tensors:
        tensors(values := load_file(folder / "model.safetensors"))
        save_file(values, folder / "model.safetensors")
    for name, edit in files.items():
        edit(value := json.loads((folder / f"{name}.json").read_bytes()))
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K", "Q5_1", "Q4_K_M", "Q4_0", "IQ4_NL", "IQ4_XS", "Q3_K_S", "Q2_K"])
def test_what_llama_quantize_writes_is_faithful(gguf_of, original, tmp_path, kind):
    problems, losses = compared(gguf_of(kind), original, tmp_path)
    assert not problems
    assert losses[0].error == max(each.error for each in losses) > 0.004


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ({"rope_theta": 13_000}, "rope-theta", "is 13000 in the quantized model, and 10000 in the pin"),
        ({"rms_norm_eps": 1e-5}, "norm-epsilon", "is 1e-05 in the quantized model, and 1e-06 in the pin"),
        ({"interleave": False}, "head-mapping", "RoPE's other layout, and 3 more"),
    ],
)
def test_a_fault_of_the_conversion_is_named(gguf_of, original, tmp_path, fault, cause, words):
    problems, _ = compared(gguf_of("Q4_0", **fault), original, tmp_path)
    assert list(problems) == [cause] and words in problems[cause]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors[UP].mul_(1.08), "is 1.08 times the pin's"),
        (lambda tensors: tensors[UP][7].zero_(), "in row 7"),
        (lambda tensors: tensors[UP].copy_(tensors[UP].roll(1, 0)), "where Q4_0 can lose"),
        (lambda tensors: tensors["model.norm.weight"][:8].add_(0.05), "model.norm.weight differs"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
    ],
)
def test_a_wrong_tensor_fails_even_where_it_is_smaller_than_the_rounding(original, tmp_path, edit, words):
    plain = llama.convert(edited(original, tmp_path / "faulty", edit), tmp_path / "plain.gguf")
    problems, _ = compared(llama.quantize(plain, tmp_path / "model.gguf", "Q4_0"), original, tmp_path)
    assert list(problems) == ["weights"] and words in problems["weights"]


def test_a_tensor_that_the_pin_lacks_is_not_ignored(gguf_of, original, tmp_path):
    pin = edited(original, tmp_path / "pin", lambda tensors: tensors.pop(UP))
    assert compared(gguf_of("Q8_0"), pin, tmp_path)[0] == {
        "weights": "blk.1.ffn_up.weight is not among the pin's tensors"
    }


@pytest.mark.parametrize(
    ("scaling", "words"),
    [
        ({"rope_type": "linear", "factor": 2.0}, "rope_scaling's"),
        (
            {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | {"original_max_position_embeddings": 64},
            "rope_freqs.weight is missing",
        ),
    ],
)
def test_dropped_rope_scaling_is_named(gguf_of, original, tmp_path, scaling, words):
    pin = edited(original, tmp_path / "pin", config=lambda config: config["rope_parameters"].update(scaling))
    assert words in compared(gguf_of("Q8_0"), pin, tmp_path)[0]["rope-scaling"]


def test_another_end_token_is_named(gguf_of, original, tmp_path):
    ends = dict.fromkeys(("config", "generation_config"), lambda each: each.update(eos_token_id=3))
    pin = edited(original, tmp_path / "pin", tokenizer_config=lambda each: each.pop("eos_token"), **ends)
    assert "the end token is 256" in compared(gguf_of("Q8_0"), pin, tmp_path)[0]["stopping"]


def test_another_tokenizer_is_named(gguf_of, original, tmp_path):
    pin = edited(original, tmp_path / "pin", tokenizer=lambda each: each["model"]["vocab"].update({"!": 1, '"': 0}))
    assert "2 of the quantized model's tokens differ" in compared(gguf_of("Q8_0"), pin, tmp_path)[0]["prompt-tokens"]


def test_a_folder_s_constants_are_compared_but_not_how_it_was_saved(original, tmp_path):
    saved = edited(original, tmp_path / "saved", config=lambda config: config.update(use_cache=False, dtype="float16"))
    assert folder_differences(Checkpoint(saved), Checkpoint(original)) == []
    wrong = edited(original, tmp_path / "wrong", config=lambda config: config["rope_parameters"].update(rope_theta=1e3))
    assert [each.code for each in folder_differences(Checkpoint(wrong), Checkpoint(original))] == ["rope-theta"]


def test_a_split_file_is_read_whole_and_only_from_its_first_part(gguf_of, original, tmp_path):
    split = [need_tool("llama-gguf-split"), "--split-max-tensors", "12", gguf_of("Q8_0"), tmp_path / "model"]
    subprocess.run(split, check=True, capture_output=True)
    assert not compared(tmp_path / "model-00001-of-00002.gguf", original, tmp_path)[0]
    with pytest.raises(BadInput, match="Name the first"):
        open_quantized(tmp_path / "model-00002-of-00002.gguf")


def test_a_file_that_is_cut_short_or_is_no_gguf_is_refused(gguf_of, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(gguf_of("Q8_0").read_bytes()[:-1000])
    with pytest.raises(BadInput, match="cut short"):
        open_quantized(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(BadInput, match="neither a GGUF file nor"):
        open_quantized(path)


@pytest.mark.parametrize("kind", ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0"])
def test_a_kv_cache_is_rounded_as_the_gguf_library_rounds(kind):
    values, own = np.random.default_rng(0).normal(size=(64, 64)).astype("f4"), gguf.GGMLQuantizationType[kind.upper()]
    expected = gguf.dequantize(gguf.quantize(values, own), own)
    found = cache_rounding(kind)(torch.from_numpy(values)).numpy()
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(values - expected)
