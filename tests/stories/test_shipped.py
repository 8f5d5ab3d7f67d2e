"""This repository's own rows."""

import hashlib
import json
import os
import shutil

import pytest

from parity.errors import CannotRun
from parity.run.rows.add import NewRow, add_pinned
from parity.store.records.row import Seeded
from parity.store.workspace import pins
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row
from parity.store.workspace.seeded import materialize
from testkit.models import save_tiny


def test_the_readme_s_first_example_passes(shipped):
    result = shipped.parity("run", "smollm2", "--backend", "cpu", "--json", expect=0).result
    assert set(result["cases"]) == {"short", "kv-boundary", "long", "isolation"}
    assert all(prompt["judged"] == prompt["positions"] for prompt in result["prompts"])
    short = [prompt for prompt in shipped.oracle("smollm2")["prompts"] if prompt["case"] == "short"]
    assert len(short) == 16 and short[0]["text"] == "The capital of France is"
    assert any(len(prompt["output"]) < 32 for prompt in short)


@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_float32_passes_on_other_instruction_sets(shipped, capability):
    process = shipped.spawn(
        "run", "pythia", "--backend", "cpu", "--json", env={**os.environ, "ATEN_CPU_CAPABILITY": capability}
    )
    out, err = process.communicate()
    assert process.returncode == 0, out + err
    assert capability in json.loads(out)["results"][0]["platform"]


def test_every_shipped_golden_is_whole_and_current(shipped):
    checks = shipped.parity("doctor", "--json").json["checks"]
    assert [check for check in checks if check["state"] == "broken"] == []
    assert "synthetic weights" in shipped.parity("status", "qwen3-seeded").out


def test_the_reported_failure_of_qwen3_is_open_and_needs_no_weights(shipped):
    [finding] = shipped.findings("qwen3")
    result = shipped.parity("run", "qwen3", "--target", "vllm-cpp-cpu", "--allow-known", "--json", expect=0).result
    assert (result["verdict"], result["row_status"], result["finding"]) == ("fail", "failing", finding)
    first = {"first_divergence": 5, "expected": 9625, "actual": 15344, "actual_text": " Italy"}
    assert first.items() <= result["prompts"][0].items()
    assert {"reported, not reproduced here", "reported golden"} <= set(result["labels"])


@pytest.fixture
def hub(monkeypatch):
    """A stand-in that serves the files put into it, and has nothing cached."""
    files = {}

    def download(repo, name, revision):
        if (repo, name) not in files:
            raise CannotRun(f"cannot download {name} from {repo}.")
        return files[repo, name]

    monkeypatch.setattr(pins, "_download", download)
    monkeypatch.setattr(pins, "_cached", lambda *arguments: None)
    return files


def test_qwen3_without_its_weights_says_what_to_try(shipped, hub):
    done = shipped.parity("run", "qwen3", "--backend", "cpu", "--allow-known", expect=3)
    assert "--weights DIR" in done.err and "qwen3-seeded" in done.err


def test_qwen3_downloads_and_decodes_a_checkpoint_that_matches_its_pin(shipped, hub, tmp_path):
    """The real row, pinned to a small Qwen3 with the real vocabulary."""
    import torch
    from transformers import AutoModelForCausalLM

    from parity.store.records.codec import digest

    folder = save_tiny(tmp_path / "qwen3", "qwen3", vocab_size=151936, tie_word_embeddings=True)
    for name, old in read_row(Workspace(shipped.root), "qwen3").model.files.items():
        shipped.replace("models/qwen3.toml", old, hashlib.sha256((folder / name).read_bytes()).hexdigest())
        hub["Qwen/Qwen3-0.6B", name] = folder / name
    golden = shipped.oracle("qwen3") | {"pin": digest(read_row(Workspace(shipped.root), "qwen3").model.files)}
    shipped.write("goldens/qwen3/oracle.json", json.dumps(golden))
    run = ("run", "qwen3", "--backend", "cpu", "--no-record", "--json")
    assert shipped.parity(*run, expect=1).result["prompts"][0]["first_divergence"] == 0

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16")
    ids = model.generate(torch.tensor([golden["prompts"][0]["prompt_ids"]]), max_new_tokens=6, do_sample=False)
    golden["prompts"][0]["output"] = [[token, None] for token in ids[0, -6:].tolist()]
    shipped.write("goldens/qwen3/oracle.json", json.dumps(golden))
    assert shipped.parity(*run, expect=1).result["verdict"] == "pass"
    hub.clear()
    assert shipped.parity(*run, "--weights", folder, expect=1).result["verdict"] == "pass"


def test_seeded_weights_are_the_same_bytes_everywhere_and_decode(shipped, empty, tmp_path, monkeypatch):
    from parity.store.records.row import Pin

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    small = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 8}
    seeded = Seeded(0, read_row(Workspace(shipped.root), "qwen3-seeded").model.seeded.config | small)
    folder = materialize(seeded)
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    assert hashes["model.safetensors"].startswith("7fb2f8095e842f12")

    prompts = empty.write("ids.jsonl", '{"ids": [1, 2, 3]}')
    add_pinned(Workspace(empty.root), NewRow("seeded", prompts=prompts, tokens=4), Pin(hashes, seeded=seeded))
    shutil.rmtree(folder)
    assert "synthetic weights" in empty.parity("run", "seeded", "--backend", "cpu", expect=0).out
