"""A first check: what it refuses before any long work, and what it leaves until it is needed."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest

from parity.run.check import oracle
from parity.store.host import console
from testkit.models import save_tiny
from testkit.project import CHECKOUT
from tests.support.fake_server import serving

TRANSFORMERS_ENGINE = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
for line in sys.stdin:
    request, outputs = json.loads(line), []
    for prompt in request["prompts"]:
        ids, steps, cache, fed = [], [], None, prompt["ids"]
        while len(ids) < prompt["max_new_tokens"] and not set(ids) & set(request["eos_ids"]):
            step = model(torch.tensor([fed]), past_key_values=cache)
            best = step.logits[0, -1].float().log_softmax(0).topk(10)
            cache, fed = step.past_key_values, best.indices[:1].tolist()
            ids += fed
            steps.append(list(zip(best.indices.tolist(), best.values.tolist())))
        outputs.append({"ids": ids, "logprobs": steps})
    print(json.dumps({"outputs": outputs}), flush=True)
"""


@pytest.fixture
def server(user, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serving("vllm", user.model) as server:
        yield server


def test_a_request_that_the_server_refuses_ends_the_check_before_the_capture(user, server):
    server.hooks[server.route] = lambda *_: server.error(400, "Requested logprobs of 10, max allowed: 5")
    done = user.check("--url", server.url, "--dtype", "float32", expect=3)
    assert "--max-logprobs 10" in done.err and "capturing" not in done.err and len(server.bodies()) == 1


def test_a_wrong_reply_to_that_request_is_never_forgotten(user, server):
    server.hooks[server.route] = lambda *_: server.error(500, "cold") if len(server.bodies()) == 1 else None
    assert "its first reply was wrong" in user.refusal("--url", server.url, "--dtype", "float32", expect=3)


@pytest.mark.parametrize("kept", ["params.json", "config.json"])
def test_a_folder_in_mistrals_own_format_is_named(user, server, tmp_path, kept):
    user.model = shutil.copytree(user.model, tmp_path / "mistral")
    (user.model / "model.safetensors").rename(user.model / "consolidated.safetensors")
    shutil.copy(user.model / "config.json", user.model / "params.json")
    if kept == "params.json":
        (user.model / "config.json").unlink()
    assert "Mistral's own format" in user.refusal("--url", server.url, "--dtype", "float32", expect=2)


@pytest.mark.parametrize(
    ("served", "status", "words"),
    [("config.json", 3, "refuses model.safetensors from someone/model (HTTP 403)"), ("params.json", 2, "Mistral's")],
)
def test_a_repository_without_usable_weights_is_named(user, server, monkeypatch, tmp_path, served, status, words):
    """The fake server stands in for the hub."""
    config = (user.model / "config.json").read_bytes()

    def answer(handler):
        is_served = handler.path.endswith(f"/{served}")
        handler.send_response(200 if is_served else 403 if handler.path.endswith(".safetensors") else 404)
        for name, value in {"ETag": '"1"', "X-Repo-Commit": "0" * 40, "Content-Length": len(config)}.items():
            handler.send_header(name, str(value))
        handler.end_headers()
        handler.wfile.write(config if handler.command == "GET" else b"")

    with serving("vllm", user.model) as hub:
        hub.RequestHandlerClass = type("Hub", (hub.RequestHandlerClass,), {"do_HEAD": answer, "do_GET": answer})
        environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        environment |= {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": str(tmp_path / "cache")}
        child = user.spawn("check", "--model", "someone/model", "--url", server.url, env=environment, cwd=CHECKOUT)
        message = child.communicate()[1].splitlines()[-1]
    assert child.returncode == status and words in message, message


def test_a_mixture_gets_the_noise_of_a_coarser_dtype_only_to_explain_a_failure(user, tmp_path):
    user.model = save_tiny(
        tmp_path / "model",
        "qwen3_moe",
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        num_key_value_heads=2,
    )
    (tmp_path / "engine.py").write_text(TRANSFORMERS_ENGINE)
    command = shlex.join([sys.executable, str(tmp_path / "engine.py"), str(user.model)])
    done = user.check("--command", f"{command} float16", "--dtype", "float16", expect=0)
    assert "noise in float16" in done.err and "noise in bfloat16" not in done.err
    done = user.check("--command", f"{command} bfloat16", "--dtype", "float16", expect=1)
    assert "1. precision: the engine computes in bfloat16" in done.out


def test_ids_alone_are_judged_on_every_prompt_with_the_noise_of_the_first(user, monkeypatch):
    monkeypatch.setattr(oracle, "_LEVEL_POSITIONS", 256)
    options = ["check", "--model", user.model, "--no-logprobs", "--prompt-count", 32, "--json"]
    result = user.parity(*options, *user.command(dtype="bfloat16"), expect=0).result
    assert sum(prompt["judged"] for prompt in result["prompts"]) > 800, json.dumps(result)[:2000]
    user.parity(*options, *user.command("kv-boundary", dtype="bfloat16"), expect=1)


def test_long_work_says_how_much_time_is_left():
    with console.step("capturing", 2) as step:
        assert re.fullmatch(r"capturing: 0 of 2 \(0 s\)", str(step))
        step.started -= 10
        for part in console.parts(range(2)):
            if part:
                assert str(step) == "capturing: 0 of 2 (10 s, about 30 s left)"
