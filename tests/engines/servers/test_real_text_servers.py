"""A real Ollama, and llama-server's OpenAI route, on a small random model with SmolLM2's tokenizer."""

import hashlib
import json
import shutil
from contextlib import contextmanager
from functools import partial

import pytest
from huggingface_hub import hf_hub_download

from parity.engines.servers.detect import detect
from parity.errors import CannotRun
from testkit import llama, ollama
from testkit.models import SMOLLM2, save_tiny
from testkit.project import Project
from testkit.tools import need_tool
from tests.support import engines
from tests.support.engines import problems
from tests.support.team import ROW

PROMPTS = [
    {"text": "The capital of France is"},
    {"text": "def is_prime(n):\n    if n < 2:"},
    {"text": "Q: Why do leaves turn red in autumn?\nA:"},
    {"text": '{"city": "Lisbon", "population":'},
    {"text": "The first ten square numbers are 1, 4, 9,"},
    {"ids": [504, 3575, 282]},
]
both = pytest.mark.parametrize("engine", ["ollama", "openai"])
run = partial(engines.run, dtype="float16")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    need_tool("llama-server")
    folder = tmp_path_factory.mktemp("text")
    shape = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.1}
    model = save_tiny(folder / "model", end_ids=2, vocab_size=49152, bos_token_id=1, eos_token_id=2, **shape)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOLLM2, name), model / name)
    llama.convert(model, folder / "right.gguf")
    llama.convert(model, folder / "wrong.gguf", pre="default")
    return folder


@pytest.fixture(scope="module")
def template(files):
    project = Project.new(files / "project")
    prompts = project.write("prompts.jsonl", "\n".join(map(json.dumps, PROMPTS)))
    project.parity("add", ROW, "--model", files / "model", "--prompts", prompts, "--tokens", 8, expect=0)
    return project


@pytest.fixture
def project(template, tmp_path):
    return template.copy(tmp_path / "project")


@pytest.fixture(scope="module")
def ollama_url(files):
    with ollama.running(files) as url:
        for name in ("right", "wrong"):
            ollama.create(url, name, files / f"{name}.gguf")
        yield url


@pytest.fixture
def serving(engine, files, request):
    @contextmanager
    def target(name):
        if engine == "ollama":
            yield {"engine": engine, "url": request.getfixturevalue("ollama_url"), "model": name}
        else:
            with llama.running(files / f"{name}.gguf") as url:
                yield {"engine": engine, "url": url}

    return target


@both
def test_a_correct_file_passes(project, serving):
    with serving("right") as target:
        result = run(project, expect=0, **target)
    assert sum(each["judged"] for each in result["prompts"]) >= 40
    assert all(each["drift"] < 0.02 for each in result["prompts"] if each["judged"])


@both
def test_the_wrong_pre_tokenizer_fails_as_prompt_tokens(project, serving):
    with serving("wrong") as target:
        project.set_target(ROW, "mine", dtype="float16", **target)
        result = project.parity("run", ROW, "--target", "mine", "--json", expect=1).result
    assert "tokens of this prompt" in problems(result)["prompt-tokens"]
    explained = project.parity("explain", ROW, "--target", "mine", "--json").json
    assert explained["causes"][0]["cause"] == "prompt-tokens"


def test_ollama_shows_the_hash_of_its_weights(project, files, ollama_url):
    artifacts = {"right.gguf": hashlib.sha256((files / "right.gguf").read_bytes()).hexdigest()}
    target = {"engine": "ollama", "url": ollama_url, "artifacts": artifacts}
    assert run(project, expect=0, model="right", **target)["weights"] == "verified"
    assert run(project, expect=1, model="wrong")["weights"] == "wrong"


def test_each_mistake_in_setting_up_ollama_names_its_setting(project, ollama_url):
    assert "Name one in the target's `model`" in run(project, expect=3, engine="ollama", url=ollama_url)["reason"]
    assert "right:latest" in run(project, expect=3, model="absent")["reason"]
    assert 'set engine = "ollama"' in run(project, expect=3, engine="vllm", model="right")["reason"]
    assert "Use the engine `ollama`" in run(project, expect=3, engine="openai")["reason"]
    assert "num_ctx" in run(project, expect=3, engine="ollama", options={"num_ctx": 16})["reason"]


def test_each_server_is_detected(files, ollama_url):
    found = detect(ollama_url, model="right")
    assert (found.engine, found.model, found.dtype, found.hidden_size) == ("ollama", "right:latest", "float16", 128)
    with pytest.raises(CannotRun, match="--served-model"):
        detect(ollama_url)
    with llama.running(files / "right.gguf") as url:
        found = detect(f"{url}/v1")
    assert (found.engine, found.file, found.dtype) == ("llama-cpp", files / "right.gguf", "float16")
    with (
        llama.running(files / "right.gguf", "--api-key", "sk-1") as url,
        pytest.raises(CannotRun, match="needs an API"),
    ):
        detect(url)
