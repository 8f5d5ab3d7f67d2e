"""A real llama-server on SmolLM2, converted here."""

import hashlib
import json
import shutil
from functools import cache, partial

import pytest

from parity.store.workspace.pins import resolve
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row
from testkit import llama
from testkit.models import SMOLLM2
from testkit.project import Project
from tests.support import engines
from tests.support.engines import identity, problems

ROW = "smollm2"
INSIDE_A_CHARACTER = [
    7906,
    246,
    16736,
    122,
    27830,
    23274,
    115,
    40993,
    11567,
    180,
    116,
    240,
    180,
    38466,
    12831,
    18310,
    221,
    27830,
    22924,
    18645,
]
PROMPTS = [
    {"text": "The capital of France is"},
    {"text": "def is_prime(n):\n    if n < 2:"},
    {"text": "东京是日本的首都，它"},
    {"ids": INSIDE_A_CHARACTER},
    {"messages": [{"role": "user", "content": "What is 2 + 2? Answer with the number alone."}]},
]
run = partial(engines.run, row=ROW, engine="llama-cpp")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    llama.llama_server()
    project = Project.new(tmp_path_factory.mktemp("llama"))
    prompts = project.write("prompts.jsonl", "\n".join(map(json.dumps, PROMPTS)))
    with pytest.MonkeyPatch.context() as patch:
        # The exact gate has no use for the 16-bit calibration, which is most of a capture's time.
        patch.setattr("parity.reference.capture.calibrate", lambda reference, oracle, wanted: oracle)
        project.parity(
            "add", ROW, "--model", SMOLLM2, "--prompts", prompts, "--tokens", 12, "--accept-incomplete", expect=0
        )
    return project


@pytest.fixture
def project(template, tmp_path):
    return template.copy(tmp_path / "project")


@pytest.fixture(scope="module")
def gguf(template, tmp_path_factory):
    """Gives a converted file. Each is 540 MB, so none is left behind."""
    workspace, folder = Workspace(template.root), tmp_path_factory.mktemp("gguf")
    weights = resolve(workspace, read_row(workspace, ROW).model).paths["config.json"].parent
    yield cache(lambda interleave=True: llama.convert(weights, folder / f"{interleave}.gguf", interleave=interleave))
    shutil.rmtree(folder)


def test_float32_with_a_float32_cache_passes_the_exact_gate(project, gguf):
    with gguf().open("rb") as file:
        artifacts = {gguf().name: hashlib.file_digest(file, "sha256").hexdigest()}
    result = run(project, expect=0, serve=llama.serve_command(gguf(), *llama.FLOAT32_CACHE), artifacts=artifacts)
    assert (result["gate"], result["weights"]) == ("exact", "verified")
    assert all(each["judged"] == each["positions"] and each["drift"] for each in result["prompts"])
    assert result["prompts"][4]["positions"] < 12
    ran = identity(project, result)
    assert ran["runtime"]["parameters"] == 134_515_008 and "llama-server" in ran["executables"]


def test_q_and_k_left_uninterleaved_fail(project, gguf):
    wrong = gguf(interleave=False)
    result = run(project, expect=1, serve=llama.serve_command(wrong, *llama.FLOAT32_CACHE), reprompts=0)
    assert {"divergence", "drift"} <= problems(result).keys()


def test_the_default_float16_cache_is_caught_under_a_float32_claim(project, gguf, monkeypatch):
    with llama.running(gguf(), "--api-key", "sk-0123456789") as url:
        assert "HTTP 401" in run(project, expect=3, url=url)["reason"]
        monkeypatch.setenv("LLAMA_KEY", "sk-0123456789")
        result = run(project, expect=1, api_key_env="LLAMA_KEY")
    assert "drift" in problems(result) and result["weights"] == "unverified"
    assert max(each["drift"] for each in result["prompts"]) < 0.02
