"""`parity layers`, with the NumPy engine, llama.cpp and transformers as the engines."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from parity.reference.hf.loading import ModelFolder
from testkit import llama
from testkit.architectures import save_architecture
from testkit.hidden_states import EXAMPLES, RecordingModel, build_llama_cpp_example, transformers_states

IDS = [int(token) for token in np.random.default_rng(0).integers(3, 250, 24)]
GIVEN_IDS = ("--ids", ",".join(map(str, IDS)))


@pytest.fixture
def compare(project, tmp_path):
    def run(states, *flags, expect, model=None):
        if isinstance(states, dict):
            np.savez(tmp_path / "states.npz", **states)
        path = tmp_path / "states.npz" if isinstance(states, dict) else states
        source = ("--model", model) if model else ("tiny",)
        done = project.parity("layers", "compare", *source, path, *flags, "--json", expect=expect)
        return done.err if expect == 2 else done.json

    return run


def numpy_states(folder, dtype="float32", wrong_layer=None):
    return RecordingModel(folder, dtype, "head-mapping", wrong_layer).hidden_states(IDS)


def layer_outputs(states):
    return [states["layers.1.input"], states["layers.1"]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fault_is_placed_in_its_block_and_a_correct_engine_raises_no_alarm(compare, tiny_model, dtype):
    result = compare(numpy_states(tiny_model, dtype), expect=0)
    assert (result["outcome"], result["dtype"], result["not_compared"]) == ("matches", dtype, ["norm", "logits"])
    result = compare(numpy_states(tiny_model, dtype, wrong_layer=0), expect=1)
    assert result["first_wrong"]["where"] == "layers.0.attention"
    # Each later block gets the engine's own input, so the error that it inherits is not held against it.
    assert [each["name"] for each in result["tensors"] if each["status"] != "matches"] == ["layers.0.attention"]
    assert result["tensors"][-1]["accumulated"] > 0.1


def test_a_declared_float32_engine_may_not_round_to_bfloat16(compare, tiny_model):
    states = {name: array.astype("f4") for name, array in numpy_states(tiny_model, "bfloat16").items()}
    assert "within the noise of bfloat16" in compare(states, "--dtype", "float32", expect=1)["first_wrong"]["hint"]


def test_one_tensor_in_bfloat16_loosens_no_limit(compare, tiny_model):
    states = numpy_states(tiny_model)
    assert compare(states, expect=0)["dtype"] == "float32"
    states["layers.0.mlp"] = torch.tensor(states["layers.0.mlp"]).bfloat16().float().numpy()
    result = compare(states, expect=1)
    assert (result["dtype"], result["first_wrong"]["where"]) == ("float32", "layers.0.mlp")
    states["layers.0.mlp"] = states["layers.0.mlp"].astype("f2")
    assert "layers.0.mlp is stored in float16" in compare(states, expect=2)


def test_a_fault_in_one_token_is_found_at_its_position(compare, tiny_model):
    states = numpy_states(tiny_model, "bfloat16")
    states["layers.1.mlp"][17] *= 1.25
    wrong = next(each for each in compare(states, expect=1)["tensors"] if each["status"] == "wrong")
    assert (wrong["name"], wrong["first_position"]) == ("layers.1.mlp", 17)
    states["layers.0.mlp"][3, 5] = np.nan
    assert "not finite" in compare(states, expect=1)["first_wrong"]["hint"]


def save_folder(folder, arrays):
    folder.mkdir()
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


def as_bits(array):
    return (np.ascontiguousarray(array).view(np.uint32) >> 16).astype(np.uint16)


FORMS = {
    "a batch axis": lambda array: array[None],
    "the last token": lambda array: array[-1],
    "flat": lambda array: array.ravel(),
    "tokens last": lambda array: array.T,
    "float64": lambda array: array.astype(">f8"),
    "the bits of bfloat16": as_bits,
    "bfloat16 as MLX writes it": lambda array: as_bits(array).view("V2"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_folder_of_layer_outputs_gives_the_same_layer_in_any_form(compare, tiny_model, tmp_path, form):
    outputs = layer_outputs(numpy_states(tiny_model, "bfloat16", wrong_layer=1))
    folder = save_folder(tmp_path / "dump", {f"out_{n:02}": FORMS[form](each) for n, each in enumerate(outputs)})
    result = compare(folder, "--map", "out_{n}=layers.{n}", *GIVEN_IDS, expect=1)
    wrong = result["first_wrong"]
    assert (result["dtype"], wrong["where"], wrong["layer"]) == ("bfloat16", "layers.1", 1)
    assert wrong["suspects"] == ["layers.1.attention", "layers.1.mlp"]


def test_what_was_not_given_is_not_shown_as_matched(compare, project, tiny_model, tmp_path):
    states = numpy_states(tiny_model, wrong_layer=1)
    early = {name: states[name] for name in ("input_ids", "layers.1.input")} | {"scores": np.ones(3)}
    result = compare(early, expect=0)
    assert result["not_compared"] == ["embeddings", "layers.1", "norm", "logits"] and "scores" in result["ignored"]
    printed = project.parity("layers", "compare", "tiny", tmp_path / "states.npz").out
    assert "not compared: embeddings, layers.1, norm, logits" in printed
    assert compare({name: states[name] for name in ("input_ids", "layers.0.input")}, expect=3)["tensors"]
    late = compare({name: states[name] for name in ("input_ids", "layers.1")}, expect=1)["first_wrong"]
    assert (late["where"], late["layer"]) == ("embeddings to layers.1", None)


def test_the_export_is_what_transformers_computes_and_turns_no_row_green(compare, project, tiny_model, tmp_path):
    before, out = project.files("models", "goldens", "findings"), tmp_path / "reference.safetensors"
    project.parity("layers", "export", "tiny", "--index", 0, "--out", out, expect=0)
    exported, model = load_file(out), ModelFolder(tiny_model, False).auto_class.from_pretrained(tiny_model)
    assert exported["input_ids"].tolist() == project.oracle("tiny")["prompts"][0]["prompt_ids"]
    own = model.requires_grad_(False)(exported["input_ids"][None], output_hidden_states=True)
    for name, tensor in zip(("embeddings", "layers.0", "norm"), own.hidden_states, strict=True):
        torch.testing.assert_close(exported[name], tensor[0])
    assert compare(out, expect=0)["not_compared"] == []

    save_file({"hidden_states": torch.stack(own.hidden_states).bfloat16(), "lm_head": own.logits}, out)
    result = compare(out, "--prompt", "The capital of France is", expect=0)
    assert [each["name"] for each in result["tensors"]] == ["embeddings", "layers.0", "norm", "lm_head"]
    assert project.status("tiny") == "not-run" and project.files("models", "goldens", "findings") == before


def test_names_that_are_off_by_one_layer_get_a_hint(compare, tiny_model):
    states = numpy_states(tiny_model)
    result = compare({"layers.0": states["layers.0.input"]}, *GIVEN_IDS, expect=1)
    assert "closer to the reference's embeddings" in result["first_wrong"]["hint"]


@pytest.mark.parametrize(
    ("states", "flags", "message"),
    [
        ({"x_0": np.ones((24, 64))}, GIVEN_IDS, "The files hold: x_{n}."),
        ({"x_0": np.ones((24, 64))}, (*GIVEN_IDS, "--map", "y_{n}=layers.{n}"), "no tensor is named 'y_{n}'"),
        ({"x_0": np.ones((24, 64))}, (*GIVEN_IDS, "--map", "x_{n}=layer.{n}"), "Did you mean 'layers.0'?"),
        ({"layers.0": np.ones((25, 64))}, GIVEN_IDS, "BOS token"),
        ({"layers.0": np.ones((2, 24, 64))}, GIVEN_IDS, "which is 48 tokens"),
        ({"layers.0": np.ones((24, 32))}, GIVEN_IDS, "64 values for each token"),
        ({"layers.0": np.ones((24, 64), "i1")}, GIVEN_IDS, "holds int8"),
        ({"layers.0": np.array([{}])}, GIVEN_IDS, "cannot read"),
        ({"layers.0": np.ones((24, 64))}, (), "give the prompt"),
        ({"layers.0": np.ones((24, 64))}, ("--ids", "1,two"), "--ids"),
        ({"layers.0": np.ones((2, 64)), "input_ids": np.array([1, 2])}, ("--ids", "1,3"), "input_ids are 1, 2"),
    ],
)
def test_bad_input_is_refused_with_its_cause(compare, states, flags, message):
    assert message in compare(states, *flags, expect=2)


def test_a_flip_of_experts_is_no_alarm_but_weights_that_are_not_renormalized_are(compare, tmp_path, monkeypatch):
    folder, ids = save_architecture(tmp_path / "experts", "qwen3-moe"), list(range(3, 500))
    load, file = ModelFolder(folder, False).auto_class.from_pretrained, tmp_path / "states.safetensors"
    model = load(folder, dtype="bfloat16").requires_grad_(False)
    for layer in model.model.layers:  # this engine truncates its routers' weights, where the reference rounds them
        exact = load_file(folder / "model.safetensors")[f"model.layers.{layer.self_attn.layer_idx}.mlp.gate.weight"]
        layer.mlp.gate.weight.copy_((exact.view(torch.int32) & -(2**16)).view(torch.float32))
    save_file(transformers_states(model, ids), file)
    assert any(each["near_ties"] for each in compare(file, model=folder, expect=0)["tensors"])
    with monkeypatch.context() as patch:  # without the allowance, the same states are an alarm
        patch.setattr("parity.explain.layers.compare._FLIP_HEADROOM", 0)
        assert compare(file, model=folder, expect=1)["first_wrong"]["where"].endswith(".experts")
    model.model.layers[2].mlp.gate.norm_topk_prob = False
    save_file(transformers_states(model, ids), file)
    assert compare(file, model=folder, expect=1)["first_wrong"]["where"] == "layers.2.experts"


def test_a_wrongly_converted_tensor_is_placed_from_llama_cpp(compare, tmp_path):
    folder, save_states = llama.save_tiny_for_gguf(tmp_path / "model"), build_llama_cpp_example(tmp_path)
    flags = ("--map", EXAMPLES / "llama_cpp.json", "--dtype", "float16", *GIVEN_IDS)
    states = save_states(llama.convert(folder, tmp_path / "right.gguf"), tmp_path / "right", IDS)
    assert compare(states, *flags, model=folder, expect=0)["not_compared"] == ["embeddings"]

    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] = weights["model.layers.1.mlp.down_proj.weight"].T.contiguous()
    faulty = llama.save_tiny_for_gguf(tmp_path / "faulty")
    save_file(weights, faulty / "model.safetensors")
    states = save_states(llama.convert(faulty, tmp_path / "wrong.gguf"), tmp_path / "wrong", IDS)
    assert compare(states, *flags, model=folder, expect=1)["first_wrong"]["where"] == "layers.1.mlp"
