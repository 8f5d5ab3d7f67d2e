"""The in-process engine, held to transformers' own generate()."""

import json

import pytest

from testkit.architectures import save_architecture
from testkit.models import ARCHITECTURES, END, save_tiny
from tests.support.gpu import pretend_gpu

PROMPTS = ["The capital of France is", "a", "One, two, three, four, five, six", "東京", " x "]
TOKENS = 12


def generated(folder, prompts):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    batches = [torch.tensor([ids]) for ids in prompts]
    return [
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()
        for ids in batches
    ]


def add(project, folder, row="model", *flags, expect=0):
    prompts = project.write("prompts.txt", "\n".join(PROMPTS))
    return project.parity(
        "add", row, "--model", folder, "--prompts", prompts, "--tokens", TOKENS, *flags, expect=expect
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_oracle_is_what_generate_gives_even_where_prompts_end_early(empty, tmp_path, architecture):
    from transformers import AutoTokenizer

    folder = save_tiny(tmp_path / "model", architecture)
    prompts = AutoTokenizer.from_pretrained(folder)(PROMPTS)["input_ids"]
    free = generated(folder, prompts)
    save_tiny(folder, architecture, end_ids=[END, free[0][4], free[2][0]])
    expected = generated(folder, prompts)
    assert len({len(ids) for ids in expected}) > 1

    add(empty, folder)

    assert empty.oracle_ids("model") == expected
    result = empty.parity("run", "model", "--backend", "cpu", "--json", expect=0).result
    assert [prompt["judged"] for prompt in result["prompts"]] == [len(ids) for ids in expected]


def test_a_model_with_no_attention_decodes_a_padded_batch(empty, tmp_path):
    prompts = empty.write("prompts.jsonl", '{"ids": [5, 6, 7]}\n{"ids": [20, 30, 40, 50, 60]}\n')
    folder = save_architecture(tmp_path / "model", "mamba2", num_hidden_layers=2)
    empty.parity("add", "row", "--model", folder, "--prompts", prompts, "--tokens", 4, expect=0)
    assert empty.oracle("row")["noise"]["float32"] < 1e-4


def test_sampling_settings_are_ignored(empty, tmp_path):
    add(empty, save_tiny(tmp_path / "plain"), "plain")
    folder = save_tiny(tmp_path / "sampled")
    settings = {"eos_token_id": END, "do_sample": True, "temperature": 2.0, "repetition_penalty": 3.0}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    add(empty, folder, "sampled")
    assert empty.oracle_ids("sampled") == empty.oracle_ids("plain")


def test_every_shard_is_pinned_and_checked(empty, tmp_path):
    folder = save_tiny(tmp_path / "sharded", shard_size="100KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    add(empty, folder)
    assert len(shards) > 1 and all(shard.name in empty.read("models/model.toml") for shard in shards)
    shards[-1].write_bytes(shards[-1].read_bytes()[:-1] + b"\x01")
    assert f"wrong weights: {shards[-1].name}" in empty.parity("run", "model", "--backend", "cpu", expect=1).out


def test_a_file_beside_the_pinned_ones_is_not_loaded(empty, tmp_path):
    add(empty, folder := save_tiny(tmp_path / "model"))
    (folder / "adapter_config.json").write_text("not JSON")
    empty.parity("run", "model", "--backend", "cpu", expect=0)


def test_pickles_are_refused(empty, tmp_path):
    folder = save_tiny(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "no pickles" in add(empty, folder, expect=2).err


def test_remote_code_runs_only_if_the_row_asks_for_it(empty, tmp_path):
    folder = save_tiny(tmp_path / "model")
    (folder / "own.py").write_text(
        "import transformers\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))

    assert "--trust-remote-code" in add(empty, folder, expect=2).err
    assert not (tmp_path / "ran").exists()
    add(empty, folder, "model", "--trust-remote-code")
    assert (tmp_path / "ran").exists() and "own.py" in empty.read("models/model.toml")


def test_missing_tensors_are_not_made_up(empty, tmp_path):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(path := save_tiny(tmp_path / "model") / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, path, metadata={"format": "pt"})
    assert "model.layers.1.mlp.up_proj.weight" in add(empty, path.parent, expect=2).err


def test_the_decode_path_runs_a_token_at_a_time(project, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x) * (-1 if x.shape[1] == 1 else 1))
    result = project.parity("run", "tiny", "--backend", "cpu", "--json", expect=1).result
    assert all(prompt["first_divergence"] > 0 and prompt["judged"] == 8 for prompt in result["prompts"])
    assert any(len(prompt["divergences"]) > 1 for prompt in result["prompts"])


def test_a_model_that_raises_fails_the_run(project, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: 1 / 0)
    assert "ZeroDivisionError" in project.parity("run", "tiny", "--backend", "cpu", expect=1).out


@pytest.mark.parametrize("settings", [{"batch_size": 1}, {"attention": "eager"}])
def test_float32_does_not_depend_on_batching_or_attention(project, settings):
    project.set_target("tiny", "cpu", **settings)
    receipt = project.parity("run", "tiny", "--backend", "cpu", "--json", expect=0).result["receipt"]
    assert settings.items() <= project.receipt(receipt)["identity"]["runtime"].items()


def test_a_large_suite_is_split_to_bound_its_memory():
    from parity.reference.hf.decoding import BATCH_TOKENS, split
    from parity.store.records.trace import Request

    requests = [Request([1] * length, 24) for length in (1000, 10, 10, 10, 10, 5000)]
    assert [len(batch) for batch in split(requests, None)] == [BATCH_TOKENS // 1024, 1, 1]


@pytest.mark.parametrize(
    ("backend", "build", "platform"), [("rocm", {"hip": "7.0"}, "gfx950"), ("cuda", {"cuda": "12.8"}, "sm_90")]
)
def test_a_gpu_is_known_by_its_build_and_architecture(monkeypatch, backend, build, platform):
    from parity.engines.devices import find_device

    pretend_gpu(monkeypatch, **build)
    device = find_device(backend)
    assert (device.platform, device.details["type"]) == (platform, backend)


@pytest.mark.parametrize(
    ("backend", "machine", "cause"),
    [
        ("cuda", {"hip": "7.0"}, "is a rocm build"),
        ("rocm", {"cuda": "12.8"}, "is a cuda build"),
        ("rocm", {"hip": "7.0", "available": False}, "sees no GPU"),
        ("cuda", {"available": False}, "is a cpu build"),
    ],
)
def test_no_other_device_stands_in(project, monkeypatch, backend, machine, cause):
    pretend_gpu(monkeypatch, **machine)
    done = project.parity("run", "tiny", "--backend", backend, "--json", expect=3)
    assert cause in done.err
    assert (done.result["verdict"], done.result["finding"], done.result["receipt"]) == ("not-run", None, None)
    assert project.status("tiny") == "not-run"


@pytest.mark.parametrize(
    ("config", "obstacle"),
    [({}, None), ({"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}, "full attention")],
)
def test_a_graph_is_used_only_where_steps_are_alike(tmp_path, config, obstacle):
    from transformers import AutoModelForCausalLM

    from parity.reference.hf.decoding import why_no_graph

    found = why_no_graph(AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, "qwen3", **config)))
    assert obstacle in found if obstacle else found is None


def test_ranking_several_steps_at_once_survives_a_reused_buffer():
    """As on a GPU, where a graph writes every step's logits to the same memory."""
    import torch

    from parity.reference.hf.decoding import _Candidates

    steps, buffer = torch.randn(19, 2, 50), torch.empty(2, 50)
    candidates = _Candidates(top_k=3, steps_held=8)
    for logits in steps:
        candidates.add(buffer.copy_(logits))
    ids, logprobs = candidates.arrays()
    expected = steps.transpose(0, 1).log_softmax(-1).topk(3)
    assert ids.tolist() == expected.indices.tolist() and logprobs == pytest.approx(expected.values.numpy())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_uneven_batch_is_prefilled_without_most_of_its_padding(tmp_path, architecture):
    from transformers import AutoModelForCausalLM

    from parity.reference.hf.decoding import ChunkedStepper, Stepper, decode_batch
    from parity.store.records.trace import Request

    model, shapes = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, architecture)), []
    model.get_input_embeddings().register_forward_hook(lambda module, ids, output: shapes.append(tuple(ids[0].shape)))
    requests = [Request(list(range(length, 2 * length)), 3) for length in (5, 100, 10, 1, 70)]

    chunked, plain = (decode_batch(model, requests, [], 5, kind) for kind in (ChunkedStepper, Stepper))

    assert shapes[:3] == [(2, 90), (5, 10), (5, 1)]
    for ours, theirs in zip(chunked, plain, strict=True):
        assert ours.ids == theirs.ids and ours.top_logprobs == pytest.approx(theirs.top_logprobs, abs=1e-4)
