"""`parity add --tiny`."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from parity.store.workspace.seeded import IntegerTensor, RandomTensor, Recipe, weights_file
from testkit.project import Project

MIXTURE = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "num_hidden_layers": 12,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "vocab_size": 151936,
    "eos_token_id": 151645,
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def hashes(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).iterdir()}


def test_a_clone_makes_the_same_model_and_passes_and_another_seed_fails(empty, tmp_path):
    config = tmp_path / "big.json"
    config.write_text(json.dumps(MIXTURE), encoding="utf-8-sig")
    quick = ("--prompts", empty.write("ids.jsonl", '{"ids": [5, 6, 7]}'), "--tokens", 8)
    added = empty.parity("add", "big", "--tiny", "--seed", 7, "--model", config, *quick, "--json", expect=0)
    assert "4 of the 12 layers" in added.err and hashes(added.json["folder"]) == added.json["pin"]["files"]
    empty.commit()
    assert "model.safetensors" not in empty.git("ls-files")

    shutil.rmtree(tmp_path / "cache")
    empty.git("clone", "-q", "-c", "core.autocrlf=true", ".", str(tmp_path / "clone"))
    clone = Project(tmp_path / "clone")
    assert hashes(clone.parity("weights", "big", expect=0).out.strip()) == added.json["pin"]["files"]
    assert "synthetic weights" in clone.parity("run", "big", "--target", "cpu", expect=0).out

    clone.replace("models/big.toml", "seed = 7", "seed = 8")
    assert "wrong weights" in clone.parity("run", "big", "--target", "cpu", "--no-record", expect=1).text
    assert "wrong weights" in clone.parity("weights", "big", expect=2).err
    assert clone.parity("pin", "big", "--json", expect=0).json["changed"] == ["model.safetensors"]
    (clone.root / "specs/tiny/big/recipe.json").unlink()
    assert "lacks recipe.json" in clone.parity("weights", "big", expect=3).err


def test_a_folder_without_weights_gives_its_tokenizer_and_keeps_its_vocabulary(empty, tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source / "config.json").read_text()) | {"vocab_size": 1000, "num_hidden_layers": 40}
    (source / "config.json").write_text(json.dumps(config))
    (source / "hf_quant_config.json").write_text("{}")
    quick = ("--case", "short", "--no-oracle")
    folder = Path(empty.parity("add", "small", "--tiny", "--model", source, *quick, "--json", expect=0).json["folder"])
    assert (folder / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert json.loads((folder / "config.json").read_text())["vocab_size"] == 1000
    assert not (folder / "hf_quant_config.json").exists()
    assert "The capital of France is" in empty.read("specs/prompts/small/short.jsonl")


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "next-year"}, ["--tiny"], "has no architecture 'next-year'"),
        ({"model_type": "t5"}, ["--tiny"], "not a causal language model"),
        ({"dim": 4096}, ["--tiny"], "has no model_type"),
        ([], ["--tiny"], "not a JSON object"),
        ({"model_type": "llama", "hidden_size": "wide"}, ["--tiny"], "hidden_size"),
        ({"model_type": "gpt2", "n_positions": 2**20}, ["--tiny"], "the most are in transformer.wpe.weight"),
        (MIXTURE, ["--seed", 1], "--seed goes with --tiny"),
        (MIXTURE, ["--tiny", "--trust-remote-code"], "cannot take --trust-remote-code"),
    ],
)
def test_what_cannot_be_shrunk_is_refused_and_nothing_is_written(empty, tmp_path, config, flags, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert message in empty.parity("add", "row", "--model", tmp_path / "config.json", *flags, expect=2).err
    assert not list(empty.root.glob("*/row*")) and not (empty.root / "specs/tiny").exists()


def test_the_files_of_another_tiny_model_are_not_overwritten(empty, tiny_model):
    empty.write("specs/tiny/row/config.json", "{}")
    assert "another tiny model" in empty.parity("add", "row", "--tiny", "--model", tiny_model, expect=2).err
    assert empty.read("specs/tiny/row/config.json") == "{}"


@pytest.mark.parametrize(
    ("dtype", "start"), [("F32", "5de9375d421e"), ("F16", "8ded3a2a18ed"), ("BF16", "5ebdf366fb7a")]
)
def test_a_recipe_gives_the_same_bytes_in_every_release(dtype, start):
    tensors = {
        "a": RandomTensor((33, 5), 0.25),
        "b": RandomTensor((7,), 0.1, 1.0, 2.0),
        "c": IntegerTensor((5,), [3, 1]),
    }
    assert hashlib.sha256(b"".join(weights_file(Recipe(dtype, tensors), 3))).hexdigest().startswith(start)


@pytest.mark.parametrize("row", ["deepseek-v3-tiny", "qwen3-next-tiny"])
def test_the_shipped_tiny_models_are_made_again_and_give_their_goldens(shipped, row):
    result = shipped.parity("run", row, "--target", "cpu", "--case", "short", "--json", expect=0).result
    assert result["verdict"] == "pass" and "synthetic weights" in result["labels"]
