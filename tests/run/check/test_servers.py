"""`parity check` of servers: what it detects, the mistakes that it names, and a real llama-server."""

import json
import os
import time
from pathlib import Path

import pytest
import tomlkit
from huggingface_hub import hf_hub_download

from parity.store.host.process import free_port
from testkit import llama, ollama
from testkit.models import PYTHIA, SMOLLM2, save_tiny
from testkit.project import CHECKOUT
from tests.support.fake_server import serving

KEY = "a-key-that-only-the-test-knows"


def with_context(server, tokens):
    server.hooks["/props"] = lambda body, reply: reply.update(default_generation_settings={"n_ctx": tokens})


@pytest.fixture
def server(tiny_model):
    with serving("llama-cpp", tiny_model) as server:
        yield server


@pytest.mark.parametrize("kind", ["llama-cpp", "vllm", "sglang"])
def test_the_kind_of_server_is_detected(user, kind):
    with serving(kind, user.model) as server:
        result = user.result("--url", server.url, "--dtype", "float32", expect=0)
    assert (result["engine"], result["verdict"]) == (kind, "pass") and server.bodies()


def test_a_server_that_hides_its_dtype_needs_the_flag(user, server):
    assert "Pass --dtype" in user.refusal("--url", server.url, expect=2)


def test_concurrency_bounds_the_requests_in_flight(user, server):
    in_flight, seen = [], []

    def count(body, reply):
        in_flight.append(body)
        time.sleep(0.1)
        seen.append(len(in_flight))
        in_flight.pop()

    server.hooks["/completion"] = server.hooks["/tokenize"] = count
    user.check("--url", server.url, "--dtype", "float32", "--concurrency", 1, expect=0)
    assert seen == [1] * 8
    assert "needs --url" in user.refusal(*user.command(), "--concurrency", 1, expect=2)


def test_a_wrong_url_is_named_before_the_model_is_looked_for(user):
    user.model, url = "no/such model", f"http://127.0.0.1:{free_port()}"
    assert url in user.refusal("--url", url, expect=3)
    assert "--url must look like" in user.refusal("--url", "not-a-url", expect=2)


def test_a_missing_key_is_named_and_a_given_one_is_never_shown(user, server, monkeypatch):
    server.key = KEY
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert "--api-key-env" in user.refusal("--url", server.url, expect=3)
    monkeypatch.setenv("PARITY_API_KEY", KEY)
    done = user.check("--url", server.url, "--dtype", "float32", "--save", "mine", "--html", "page.html", expect=0)
    assert 'api_key_env = "PARITY_API_KEY"' in user.read("models/mine.toml")
    assert KEY not in done.text and not any(KEY.encode() in data for data in user.files(".").values())


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_small_context_is_named_before_anything_is_decoded(user, server, is_cached):
    options = ("--url", server.url, "--dtype", "float32", "--tokens", 17)
    if is_cached:
        user.check(*options, expect=0)
    server.seen.clear()
    with_context(server, 40)
    done = user.check(*options, expect=3)
    assert "holds 40 tokens, and the longest prompt has 24 with 17 more" in done.err and "--ctx-size" in done.err
    assert "capturing" not in done.err and not server.bodies()


@pytest.mark.parametrize(
    ("shape", "words"),
    [({"n_vocab": 300}, "vocabulary of 300"), ({"n_vocab": 250}, "vocabulary of 250"), ({"n_embd": 96}, "size of 96")],
)
def test_another_model_is_named_before_anything_is_decoded(user, server, shape, words):
    server.hooks["/v1/models"] = lambda body, reply: reply["data"][0]["meta"].update(shape)
    message = user.refusal("--url", server.url, "--dtype", "float32", expect=3)
    assert "holds another model" in message and words in message and not server.bodies()


def test_a_vocabulary_without_its_padding_is_the_same_model(user, server):
    server.hooks["/v1/models"] = lambda body, reply: reply["data"][0]["meta"].update(n_vocab=256)
    user.check("--url", server.url, "--dtype", "float32", expect=0)


@pytest.mark.parametrize("kind", ["llama-cpp", "vllm", "sglang"])
def test_a_mistyped_served_model_is_named_before_anything_is_computed(user, kind):
    with serving(kind, user.model) as server:
        options = ("--url", server.url, "--dtype", "float32", "--served-model")
        assert "no model 'serverd'. It holds served" in user.refusal(*options, "serverd", expect=3)
        assert not server.bodies()
        user.check(*options, "served", expect=0)


def test_sizes_that_are_strings_are_read_as_numbers(user, server):
    options = ("--url", server.url, "--dtype", "float32")
    server.hooks["/v1/models"] = lambda body, reply: reply["data"][0]["meta"].update(n_vocab="257")
    with_context(server, "128")
    user.check(*options, expect=0)
    with_context(server, "30")
    assert "holds 30 tokens" in user.refusal(*options, expect=3)
    with_context(server, "large")
    assert "its context as no whole number" in user.refusal(*options, expect=3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_token_that_is_listed_ten_times_is_one_candidate(user, server, dtype):
    def repeat(body, reply):
        for step in reply["completion_probabilities"]:
            step["top_logprobs"] = step["top_logprobs"][:1] * 10

    server.hooks["/completion"] = repeat
    labels = user.result("--url", server.url, "--dtype", dtype, expect=0)["labels"]
    assert "only 1 of 10 log-probabilities a position" in labels


def test_a_server_that_loaded_another_repository_is_named(user):
    with serving("vllm", user.model) as server:
        server.source, user.model = "someone/another-model", PYTHIA
        message = user.refusal("--url", server.url, "--dtype", "float32", expect=3)
    assert "holds another model: someone/another-model" in message and not server.bodies()


def test_other_weights_of_the_same_shape_fail(user, tmp_path):
    with serving("llama-cpp", save_tiny(tmp_path / "other", seed=1)) as server:
        assert user.result("--url", server.url, "--dtype", "float32", expect=1)["quality"]["top1"] < 0.2


def test_a_saved_target_leaves_out_the_cases_that_its_server_cannot_hold(user, server):
    with_context(server, 76)
    arguments = ("check", "--model", user.model, "--url", server.url, "--dtype", "float32", "--tokens", 4)
    assert "too small for isolation" in user.parity(*arguments, "--save", "mine", expect=0).err
    assert tomlkit.parse(user.read("models/mine.toml"))["targets"]["llama-cpp"]["cases"] == ["short", "kv-boundary"]
    user.parity("run", "mine", "--target", "llama-cpp", expect=0)


def test_two_servers_are_compared_with_each_other_and_not_with_the_model(user, server):
    with serving("vllm", user.model, "head-mapping") as wrong, serving("sglang", user.model, "head-mapping") as alike:
        result = user.result("--url", wrong.url, "--reference-url", alike.url, "--dtype", "float32", expect=0)
        assert (
            "trusted target at --reference-url (sglang, float32)" in " ".join(result["labels"])
            and result["would_catch"]
        )
        user.check("--url", wrong.url, "--reference-url", server.url, "--dtype", "float32", expect=1)
        user.check("--url", server.url, "--reference-url", wrong.url, "--dtype", "float16", expect=1)


def test_rounding_between_two_engines_passes(user, server):
    result = user.result(*user.command(dtype="bfloat16"), "--reference-url", server.url, expect=0)
    assert result["gate"] == "calibrated" and result["quality"]["kl"] > 0


def test_the_reference_server_may_be_finer_than_the_engine_but_not_coarser(user):
    with serving("sglang", user.model) as finer, serving("sglang", user.model) as coarser:
        finer.hooks["/server_info"] = lambda body, reply: reply.update(dtype="float32")
        coarser.hooks["/server_info"] = lambda body, reply: reply.update(dtype="bfloat16")
        assert user.result("--url", coarser.url, "--reference-url", finer.url, expect=0)["dtype"] == "bfloat16"
        assert "Swap the two" in user.refusal("--url", finer.url, "--reference-url", coarser.url, expect=2)


def test_a_reference_server_that_shows_nothing_gives_no_verdict(user, server):
    options = ("--reference-url", server.url, "--dtype", "float32")
    assert "the same server" in user.refusal("--url", f"{server.url}/", *options, expect=2)
    assert "the same server" in user.refusal("--url", server.url.replace("127.0.0.1", "localhost"), *options, expect=2)
    server.hooks["/completion"] = lambda body, reply: reply.update(completion_probabilities=[])
    assert "log-probabilities for only 0 of" in user.refusal(*user.command()[:2], *options, expect=3)
    server.hooks["/completion"] = lambda body, reply: server.error(500, "out of memory")
    assert "cannot be used" in user.refusal(*user.command()[:2], *options, expect=3)


def test_a_prompt_ends_where_the_reference_server_lists_no_candidates(user, server):
    def thin_out(body, reply):
        if position := {24: [0], 9: [5]}.get(len(body["prompt"])):
            reply["completion_probabilities"][position[0]]["top_logprobs"] = []

    server.hooks["/completion"] = thin_out
    result = user.result(*user.command(), "--reference-url", server.url, expect=0)
    assert [prompt["positions"] for prompt in result["prompts"]] == [5, 16, 16]


def test_a_gated_model_is_named_with_its_licence(user, server, monkeypatch, tmp_path):
    """The fake server stands in for the hub, which answers like this to somebody without the model's licence."""

    def refuse(handler):
        handler.send_response(401)
        handler.send_header("X-Error-Code", "GatedRepo")
        handler.send_header("Content-Length", "0")
        handler.end_headers()

    monkeypatch.setattr(server.RequestHandlerClass, "do_HEAD", refuse, raising=False)
    environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    environment |= {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": str(tmp_path / "cache")}
    child = user.spawn("check", "--model", "someone/gated", "--url", server.url, env=environment, cwd=CHECKOUT)
    message = child.communicate()[1].splitlines()[-1]
    assert child.returncode == 3 and "accept its licence" in message and "HF_TOKEN" in message


@pytest.fixture(scope="module")
def tiny_gguf(tmp_path_factory):
    """A tiny Llama, and its file in float16."""
    original = llama.save_tiny_for_gguf(tmp_path_factory.mktemp("original"))
    return original, llama.convert(original, original.parent / "tiny.gguf", dtype="float16")


def test_a_real_servers_quantized_file_is_found_and_its_golden_is_cached(user, tiny_gguf, tmp_path):
    user.model, quantized = tiny_gguf[0], llama.quantize(tiny_gguf[1], tmp_path / "q4.gguf", "Q4_K_M")
    with llama.running(quantized) as url:
        done = user.check("--url", url, "--json", expect=0)
        assert "Commit" not in done.err
        assert (result := done.result)["quality"]["method"] == "GGUF Q4_K_M" and result["quality"]["kl"] > 0
        assert "capturing" not in user.check("--url", url, expect=0).err
    with llama.running(quantized, "--rope-freq-base", "13000") as url:
        assert user.result("--url", url, "--quantized", quantized, expect=1)["causes"][0]["cause"] == "rope-theta"
    assert list(user.root.iterdir()) == []


def test_real_servers_that_round_differently_agree_and_a_wrong_theta_is_named(user, tiny_gguf):
    user.model, gguf = tiny_gguf
    with llama.running(gguf, *llama.FLOAT32_CACHE) as trusted:
        with llama.running(gguf, "-fa", "on") as url:
            assert user.result("--url", url, "--reference-url", trusted, expect=0)["quality"]["kl"] > 0
        with llama.running(gguf, "--rope-freq-base", "11500") as url:
            assert user.result("--url", url, "--reference-url", trusted, expect=1)["causes"][0]["cause"] == "rope-theta"


@pytest.mark.parametrize("engine", ["llama-cpp", "openai"])
def test_a_real_server_with_a_draft_model_passes_and_a_wrong_theta_fails(user, tiny_gguf, engine):
    user.model, gguf = tiny_gguf
    drafting = ("-md", gguf, "--spec-type", "draft-simple", "--spec-draft-p-min", "0")
    options = ("--engine", engine, "--dtype", "float16") if engine == "openai" else ()
    with llama.running(gguf, *map(str, drafting)) as url:
        result = user.result("--url", url, *options, expect=0)
    assert "speculative decoding" in str(result["labels"]) and "log-probabilities at only" in str(result["labels"])
    with llama.running(gguf, *map(str, drafting), "--rope-freq-base", "13000") as url:
        assert user.result("--url", url, *options, expect=1)["causes"][0]["cause"] == "rope-theta"


def test_a_real_servers_quantized_cache_passes_only_as_it_is_declared(user, tiny_gguf):
    user.model, gguf = tiny_gguf
    with llama.running(gguf, "-ctk", "q4_0", "-ctv", "q4_0", "-fa", "on") as url:
        assert "Did you mean 'q4_0'" in user.refusal("--url", url, "--kv-cache", "q40", expect=2)
        user.check("--url", url, expect=1)
        assert user.result("--url", url, "--kv-cache", "q4_0", expect=0)["quality"]["method"] == "q4_0 KV cache"
        assert "capturing" not in user.check("--url", url, "--kv-cache", "q4_0", expect=0).err
        user.check("--url", url, "--kv-cache", "q8_0", expect=1)


def test_a_real_openai_route_is_checked_when_asked_for(user, tiny_gguf):
    user.model, gguf = tiny_gguf
    with llama.running(gguf) as url:
        result = user.result("--url", f"{url}/v1", "--engine", "openai", "--dtype", "float16", expect=0)
    assert result["engine"] == "openai"


def test_a_real_ollama_is_detected(user, tiny_gguf, tmp_path):
    user.model, gguf = tiny_gguf
    with ollama.running(tmp_path) as url:
        ollama.create(url, "tiny", gguf)
        result = user.result("--url", url, expect=0)
    assert (result["engine"], result["dtype"]) == ("ollama", "float16")


def test_a_real_llama_server_passes_and_a_wrong_theta_is_named(user, tmp_path):
    llama.llama_server()
    for name in ("tokenizer.json", "model.safetensors", "config.json"):
        folder = Path(hf_hub_download(SMOLLM2, name)).parent
    gguf = llama.convert(folder, tmp_path / "model.gguf", dtype="float16")
    theta = json.loads((folder / "config.json").read_text())["rope_theta"]
    user.model = SMOLLM2
    with llama.running(gguf) as url:
        result = user.result("--url", url, expect=0)
    assert (result["engine"], result["dtype"]) == ("llama-cpp", "float16")
    with llama.running(gguf, "--rope-freq-base", str(1.15 * theta)) as url:
        assert user.result("--url", url, expect=1)["causes"][0]["cause"] == "rope-theta"
