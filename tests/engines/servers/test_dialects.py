"""Servers that take text and list tokens in ways of their own, as stand-ins around a tiny model."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, normalizers

from parity.engines.base import Job
from parity.engines.servers.detect import detect
from parity.engines.servers.ollama import OllamaEngine
from parity.engines.servers.vocabulary import ListedToken, TextReply, Vocabulary, read_tokens
from parity.store.host.files import sha256
from parity.store.records.row import Pin
from parity.store.records.target_table import make_target
from parity.store.records.trace import Request
from parity.store.workspace.root import Workspace
from testkit.models import END, SMOLLM2, save_tiny
from testkit.project import Project
from tests.support.engines import problems, run
from tests.support.fake_server import NAME, serving
from tests.support.team import ROW

LETTERS = "abcdefghijklmnopqrstuvwxyz"
PARTS = {"<0xC3>": b"\xc3", "<0xA9>": b"\xa9"}
PAIRS = [first + second for first in LETTERS for second in LETTERS]
SPELLINGS = ["▁", *LETTERS, *(f"▁{each}" for each in LETTERS), "é", *PARTS, *PAIRS][:END]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A row whose tokenizer is SentencePiece's kind: a letter has a token with a leading space, and one without."""
    folder = tmp_path_factory.mktemp("dialects")
    model = save_tiny(folder / "model")
    merges = [("▁", each) for each in LETTERS] + [tuple(each) for each in PAIRS if each in SPELLINGS]
    tokenizer = Tokenizer(models.BPE({each: at for at, each in enumerate(SPELLINGS)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(model / "tokenizer.json"))
    project = Project.new(folder / "project")
    prompts = project.write("prompts.txt", "the capital is\none two\nwater boils at\nonce upon\nto be or\nzero")
    project.parity("add", ROW, "--model", model, "--prompts", prompts, "--tokens", 8, expect=0)
    return project, model


@pytest.fixture
def project(template, tmp_path):
    return template[0].copy(tmp_path / "project")


@pytest.fixture
def server(template, project):
    with serving("vllm", template[1]) as server:
        server.answer = lambda route, body: None
        project.set_target(ROW, "mine", engine="openai", url=server.url)
        yield server


def answering(server, replies):
    """Serve these routes, each with a fixed reply or with a function of the request."""
    for route, reply in replies.items():
        server.hooks[route] = lambda body, _, reply=reply: reply(body) if callable(reply) else (200, reply)


def generate(server, prompt, tokens, top_k):
    return server._generate(server.tokenizer.encode(prompt).ids, tokens, top_k)


def bytes_of(token):
    return b"" if token == END else PARTS.get(SPELLINGS[token], SPELLINGS[token].replace("▁", " ").encode())


def passes_only_when_right(project, server, **target):
    result = run(project, expect=0, **target)
    server.model.fault = "head-mapping"
    assert "divergence" in problems(run(project, expect=1))
    return result


def test_a_host_with_a_bare_list_another_base_url_and_five_candidates(project, server):
    def complete(body):
        if body["logprobs"] > most:
            return 400, {"error": {"message": f"logprobs must be at most {most}"}}
        ids, steps = generate(server, body["prompt"], body["max_tokens"], body["logprobs"])
        top = [[{"id": token, "logprob": value} for token, value in step] for step in steps]
        content = [{**each[0], "top_logprobs": each} for each in top]
        return 200, {"choices": [{"text": server.tokenizer.decode(ids), "logprobs": {"content": content}}]}

    answering(server, {"/v1/openai/models": [{"id": NAME}], "/v1/openai/completions": complete})
    url, most = f"{server.url}/v1/openai", 2
    assert "`top_logprobs`" in run(project, expect=3, url=url)["reason"]
    most = 5
    assert detect(url).engine == "openai"
    assert "only 5 of 10 log-probabilities a position" in passes_only_when_right(project, server)["labels"]


def test_mlx_lm_is_asked_for_its_own_model_and_its_text_shows_the_choice(project, server):
    def complete(body):
        assert body["logprobs"] is True and body["model"] == "default_model"
        ids, steps = generate(server, body["prompt"], body["max_tokens"], body["top_logprobs"])
        top = [[{"id": token, "logprob": value} for token, value in sorted(step)] for step in steps]
        content = [{**each[0], "top_logprobs": each} for each in top]
        text = server.tokenizer.decode(ids[::direction])
        return 200, {"choices": [{"text": text, "logprobs": {"content": content}, "finish_reason": "length"}]}

    listing = {"object": "list", "data": [{"id": "someone/cached", "created": 1}]}
    answering(server, {"/v1/models": listing, "/v1/models/no/such": listing, "/v1/completions": complete})
    direction = -1
    run(project, expect=3)
    direction = 1
    passes_only_when_right(project, server)


def test_a_dropped_leading_space_never_gives_another_token(project, server):
    def complete(body):
        ids, steps = generate(server, body["prompt"], body["max_tokens"], body["logprobs"])
        logprobs = {
            "tokens": [server.tokenizer.decode([token]) for token in ids],
            "token_logprobs": [step[0][1] for step in steps],
            "top_logprobs": [{server.tokenizer.decode([token]): value for token, value in step} for step in steps],
        }
        shown = {"text": server.tokenizer.decode(ids)} if body.get("detokenize", True) else {"token_ids": ids}
        return 200, {"choices": [{"text": "", "logprobs": logprobs, "finish_reason": "length", **shown}]}

    answering(server, {"/v1/models": {"data": [{"id": NAME, "owned_by": "tensorrt_llm"}]}, "/v1/completions": complete})
    assert {each["judged"] for each in passes_only_when_right(project, server)["prompts"]} == {8}
    reply = TextReply("a b", [ListedToken(b"a"), ListedToken(b"b")], None, 2, "length")
    assert read_tokens(reply, Vocabulary(server.folder / "tokenizer.json")) == ([], False)


def as_ollama(server, version, generation):
    tags = {"models": [{"name": NAME}]}
    replies = {"/api/version": {"version": version}, "/api/tags": tags, "/api/show": {}, "/api/ps": {}}
    answering(server, replies | {"/api/generate": lambda body: (200, generation(body) if "prompt" in body else {})})


def test_a_current_ollama_passes(project, server):
    def listed(token, value):
        return {"token": bytes_of(token).removesuffix(b"\xc3").decode(errors="replace"), "logprob": value}

    def generation(body):
        _, steps = generate(server, body["prompt"], body["options"]["num_predict"], body["top_logprobs"])
        tokens = [listed(*step[0]) | {"top_logprobs": [listed(*each) for each in step]} for step in steps]
        return {"response": "".join(each["token"] for each in tokens), "logprobs": tokens, "done_reason": "length"}

    as_ollama(server, "0.33.0", generation)
    passes_only_when_right(project, server, engine="ollama")


@pytest.mark.parametrize(("version", "candidates", "known"), [("0.24.0", 3, 2), ("0.30.0", 1, 1), ("0.0.0", 1, 1)])
def test_a_current_ollamas_cut_candidates_and_joined_tokens_are_unknown(project, server, version, candidates, known):
    """SmolLM2 has tokens of a space and a part of a character, which are listed as a space."""

    def listed(*texts):
        top = [{"token": text, "logprob": -1.0 - place} for place, text in enumerate(texts)]
        return top[0] | {"top_logprobs": top}

    tokens = [listed("a", " ", "b"), listed("\ufffd") | {"token": "é"}]
    as_ollama(server, version, lambda body: {"response": "aé", "logprobs": tokens, "done_reason": "length"})
    tokenizer = Path(hf_hub_download(SMOLLM2, "tokenizer.json"))
    pin = Pin({"tokenizer.json": sha256(tokenizer.read_bytes())}, path=str(tokenizer.parent))
    target = make_target("ollama", "cpu", "float16", url=server.url)
    with OllamaEngine(Job(Workspace(project.root), pin, target)) as engine:
        [output] = engine.decode([Request([504], 2)])
    assert ((output.top_ids[0] >= 0).sum(), len(output.ids)) == (candidates, known)
