"""The three wire formats against local stand-ins. test_llama_server.py runs the real thing."""

import itertools
import threading
import time
from email.utils import formatdate

import pytest
from msgspec.structs import replace

from parity.engines.servers import http
from parity.engines.servers.llama_cpp import align
from parity.errors import EngineFailure
from parity.store.host.process import free_port
from parity.store.ledger import receipts
from parity.store.workspace.root import Workspace
from tests.support.engines import identity, problems, run
from tests.support.fake_server import DECODE_ROUTES, NAME, serving
from tests.support.team import ROW

KEY = "sk-0123456789abcdef"
every_kind = pytest.mark.parametrize("kind", DECODE_ROUTES)


@pytest.fixture
def kind():
    return "vllm"


@pytest.fixture
def server(kind, project, tiny_model, monkeypatch):
    monkeypatch.setattr(http, "RETRY_PAUSES", (0, 0, 0))
    with serving(kind, tiny_model) as server:
        project.set_target(ROW, "mine", engine=kind, url=server.url)
        yield server


def setting(*path):
    """A hook that sets one value deep in a reply."""

    def hook(body, reply):
        *steps, last, value = path
        for step in steps:
            reply = reply[step]
        reply[last] = value

    return hook


@every_kind
def test_a_right_server_passes_and_its_identity_is_recorded(project, server, kind):
    result = run(project, expect=0)
    runtime = identity(project, result)["runtime"]
    assert (runtime["server"], runtime["version"], result["weights"]) == (kind, "1.2.3", "unverified")
    assert result["prompts"][0]["drift"] < 0.0003
    assert identity(project, run(project, expect=0))["runtime"] == runtime
    assert "IDs only" in run(project, expect=0, logprobs=False)["labels"]


@every_kind
def test_a_wrong_server_fails_and_every_position_is_judged(project, server):
    server.model.fault = "head-mapping"
    result = run(project, expect=1)
    assert "divergence" in problems(result) and [each["judged"] for each in result["prompts"]] == [8, 8, 8]


@every_kind
@pytest.mark.parametrize("status", [400, 500])
def test_an_error_reply_shows_its_message_and_is_not_retried(project, server, status):
    server.hooks[server.route] = lambda *_: server.error(status, "the context is too small")
    said = run(project, expect=3)["reason"] if status == 400 else problems(run(project, expect=1))["server-error"]
    assert f"HTTP {status}: the context is too small" in said
    assert len(server.bodies()) == 3


@pytest.mark.parametrize(
    ("kind", "hook", "code"),
    [
        ("vllm", setting("choices", 0, "token_ids", None), "malformed"),
        ("vllm", setting("choices", []), "malformed"),
        ("vllm", setting("choices", 0, "prompt_token_ids", [1]), "prompt-tokens"),
        ("vllm", setting("choices", 0, "logprobs", None), "no-logprobs"),
        ("vllm", setting("choices", 0, "logprobs", "top_logprobs", 1, {" Paris": -1.0}), "malformed"),
        ("vllm", setting("choices", 0, "logprobs", "top_logprobs", 1, {"token_id:4": -9999.0}), "non-finite"),
        ("sglang", setting("output_ids", None), "malformed"),
        ("sglang", setting("output_ids", 7, 257), "bad-id"),
        ("sglang", setting("meta_info", "prompt_tokens", 1), "prompt-tokens"),
        ("sglang", setting("meta_info", "finish_reason", {"type": "abort", "message": "NaN"}), "server-error"),
        ("sglang", setting("meta_info", "output_top_logprobs", 1, 0, 0, None), "non-finite"),
        ("sglang", lambda *_: (503, {"message": "Request running timeout reached."}), "server-error"),
        ("llama-cpp", setting("tokens_evaluated", 1), "prompt-tokens"),
        ("llama-cpp", setting("completion_probabilities", 1, "id", 999), "malformed"),
        ("llama-cpp", setting("completion_probabilities", 1, "top_logprobs", 0, "logprob", None), "non-finite"),
        ("llama-cpp", lambda *_: (200, b"<html>"), "malformed"),
        ("llama-cpp", lambda *_: (200, b" " * (10 << 20)), "flood"),
        ("llama-cpp", lambda *_: lambda handler: None, "crash"),
    ],
)
def test_a_bad_reply_fails_and_is_not_retried(project, server, hook, code):
    server.hooks[server.route] = hook
    assert code in problems(run(project, expect=1, batch_size=1))
    assert len(server.bodies()) == 3


def test_a_reply_that_trickles_for_ever_times_out(project, server):
    def trickle(handler):
        handler.send_response(200)
        handler.end_headers()
        while handler.wfile.write(b" "):
            time.sleep(0.05)

    server.hooks[server.route] = lambda *_: trickle
    assert list(problems(run(project, expect=1, timeout=1))) == ["timeout"]


@pytest.mark.parametrize("status", [429, 503])
def test_a_request_that_was_turned_away_is_sent_again(project, server, status):
    tries = itertools.count()
    server.hooks[server.route] = lambda *_: server.error(status, "busy") if next(tries) < 2 else None
    run(project, expect=0)
    assert len(server.bodies()) == 5


def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks(project, server):
    times = []

    def limit(body, reply):
        times.append(time.monotonic())
        return (429, {"error": "the limit will reset soon"}, {"Retry-After": "0.1"}) if 1 < len(times) < 8 else None

    server.hooks[server.route] = limit
    run(project, expect=0, batch_size=1)
    assert len(times) == 9 and times[7] - times[1] >= 0.6


@pytest.mark.parametrize(
    ("status", "wait", "answered"), [(429, "", 0), (429, "3600", 1), (503, formatdate(2**32, usegmt=True), 3)]
)
def test_a_rate_limit_that_never_relents_is_no_failure(project, server, monkeypatch, status, wait, answered):
    monkeypatch.setattr(http, "PATIENCE", 0.2)
    tries = itertools.count()
    server.hooks[server.route] = lambda *_: None if next(tries) < answered else (status, {}, {"Retry-After": wait})
    project.set_target(ROW, "mine", batch_size=1)
    assert "--concurrency" in project.parity("run", ROW, "--target", "mine", "--repeat", 2, expect=3).text
    assert not project.findings(ROW)


def test_a_rate_limit_does_not_hide_a_wrong_answer(project, server):
    server.model.fault, tries = "head-mapping", itertools.count()
    server.hooks[server.route] = lambda *_: None if next(tries) < 2 else (429, {}, {"Retry-After": "3600"})
    assert "divergence" in problems(run(project, expect=1, batch_size=1))


def test_a_server_that_stays_busy_is_not_run_unless_it_had_begun(project, server):
    server.hooks[server.route] = lambda *_: server.error(503, "loading")
    assert "loading" in run(project, expect=3)["reason"]
    tries = itertools.count()
    server.hooks[server.route] = lambda *_: server.error(503, "busy") if next(tries) else None
    assert "server-error" in problems(run(project, expect=1, batch_size=1))


@every_kind
def test_an_unreachable_server_is_not_run_and_opens_no_finding(project, server):
    project.set_target(ROW, "mine", url=f"http://127.0.0.1:{free_port()}")
    assert "cannot reach the server" in project.parity("run", ROW, "--target", "mine", expect=3).err
    assert not project.findings(ROW)


def test_a_server_of_another_kind_is_not_run(project, server):
    assert "Is it a sglang server?" in run(project, expect=3, engine="sglang")["reason"]


def test_requests_are_concurrent_up_to_the_batch_size(project, server):
    arrivals, pair, waiting = itertools.count(), threading.Barrier(2), []

    def meet(body, reply):
        if next(arrivals) < 2:
            pair.wait(20)
            time.sleep(0.1)
            waiting.append(len(server.bodies()))

    server.hooks[server.route] = meet
    run(project, expect=0, batch_size=2)
    assert waiting == [2, 2]


@pytest.mark.parametrize(("kind", "field"), [("vllm", "cache_salt"), ("sglang", "extra_key"), ("llama-cpp", None)])
def test_only_the_shared_prefix_prompts_may_use_the_prefix_cache(with_cases, roomy_model, kind, field):
    with serving(kind, roomy_model) as server:
        run(with_cases, "--case", "isolation", "--repeat", 2, expect=0, engine=kind, url=server.url)
    if field:
        salts = [body[field] for body in server.bodies()]
        assert [salts.count(salt) for salt in salts] == ([1] * 6 + [3] * 3) * 2
    else:
        assert [body["cache_prompt"] for body in server.bodies()] == ([False] * 6 + [True] * 3) * 2


@every_kind
def test_the_servers_tokenizer_is_held_to_the_goldens_prompt_ids(project, server):
    server.hooks["/tokenize"] = lambda body, reply: reply["tokens"].insert(0, 256)
    result = run(project, expect=1)
    assert (
        list(problems(result)) == ["prompt-tokens"] and 'adds "<end>" at the start' in problems(result)["prompt-tokens"]
    )
    server.hooks["/tokenize"] = lambda *_: (404, {})
    run(project, expect=0)
    server.hooks["/tokenize"] = lambda *_: server.error(500, "no tokenizer")
    assert "tokenize = false" in problems(run(project, expect=1))["server-error"]
    run(project, expect=0, tokenize=False)


@every_kind
def test_the_api_key_is_sent_and_never_stored(project, server, monkeypatch):
    server.key = KEY
    assert "api_key_env" in run(project, expect=3)["reason"]
    assert "set the environment variable MY_KEY" in run(project, expect=3, api_key_env="MY_KEY")["reason"]
    monkeypatch.setenv("MY_KEY", "mistaken")
    assert "Bearer [API key]" in run(project, expect=3)["reason"]
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    run(project, expect=0)
    for echo in (server.error(500, f"{'x' * 289} {KEY}"), (200, f"{'x' * 109} {KEY}".encode())):
        server.hooks[server.route] = lambda *_, echo=echo: echo
        assert KEY[:8] not in project.parity("run", ROW, "--target", "mine", expect=1).text
    assert not any(KEY[:8].encode() in data for data in project.files(".parity", "findings").values())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"url": ""}, "needs a `url`"),
        ({"url": "127.0.0.1:8080"}, "must look like"),
        ({"url": "http://127.0.0.1:99999"}, "must look like"),
        ({"url": f"http://me:{KEY}@127.0.0.1:8080"}, "no password"),
        ({"api_key_env": KEY}, "never the key itself"),
        ({"env": {"A": "1"}}, "`env` is for a server that parity starts"),
    ],
)
def test_a_bad_target_is_refused_without_echoing_a_secret(project, server, fields, words):
    reason = run(project, expect=2, **fields)["reason"]
    assert words in reason and KEY not in reason


def test_a_url_may_end_in_v1_and_a_local_one_skips_the_proxy(project, server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    run(project, expect=0, url=f"{server.url}/v1/")


@every_kind
def test_a_server_without_the_named_model_fails(project, server):
    run(project, expect=0, model=NAME)
    result = run(project, expect=1, model="another")
    assert result["weights"] == "wrong" and f"holds {NAME}" in problems(result)["wrong-weights"]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_server_that_names_another_repository_fails(project, server, tiny_model):
    project.replace(f"models/{ROW}.toml", f'path = "{tiny_model}"', 'repo = "owner/Small"')
    for server.source in ("owner/small", "/cache/models--owner--Small/snapshots/0a1b"):
        assert run(project, expect=0)["weights"] == "unverified"
    for server.source in ("owner/Large", "/cache/models--owner--Large/snapshots/0a1b"):
        assert "holds owner/Large" in problems(run(project, expect=1))["wrong-weights"]
    run(project, expect=0, model="owner/Large")


def test_a_running_servers_folder_can_fail_but_not_verify(project, server, tiny_model):
    server.source = str(tiny_model)
    assert run(project, expect=0)["weights"] == "unverified"
    server.source = str(project.write("other/model.safetensors", "other weights").parent)
    assert run(project, expect=1)["weights"] == "wrong"


def test_one_of_several_models_must_be_named(project, server):
    server.hooks["/v1/models"] = lambda body, reply: reply["data"].insert(0, {"id": "adapter", "root": "/lora"})
    assert "Name one" in run(project, expect=2)["reason"]
    run(project, expect=0, model=NAME)


@pytest.mark.parametrize("kind", ["llama-cpp"])
def test_a_model_with_another_vocabulary_fails(project, server):
    server.hooks["/v1/models"] = setting("data", 0, "meta", "n_vocab", 32000)
    assert "32000 tokens" in problems(run(project, expect=1))["wrong-weights"]


@pytest.mark.parametrize("kind", ["sglang"])
def test_an_older_sglang_is_identified_and_its_device_checked(project, server):
    for route in ("/server_info", "/model_info"):
        server.hooks[route] = lambda *_: (404, {})
        server.hooks[route.replace("/", "/get_")] = lambda *_, route=route: (200, server.answer(route, None))
    assert identity(project, run(project, expect=0))["runtime"]["model"] == server.source
    assert "wrong-device" in problems(run(project, expect=1, backend="rocm"))


@pytest.mark.parametrize("kind", ["llama-cpp"])
def test_a_token_without_probabilities_does_not_shift_the_others(project, server):
    server.hooks[server.route] = lambda body, reply: reply["completion_probabilities"].__delitem__(2)
    assert run(project, expect=0)["prompts"][0]["drift"] < 0.0003


def test_probabilities_that_fit_two_positions_are_left_out():
    assert align([7, 8, 9], [7, 9]) == [0, 2]
    assert align([5, 8, 8, 9], [8, 9]) == [None, 3]
    assert align([8, 5, 8, 9], [5, 8]) == [1, 2]
    with pytest.raises(EngineFailure):
        align([7, 8], [8, 7])


@pytest.mark.parametrize("kind", ["llama-cpp"])
@pytest.mark.parametrize(("listed", "status"), [(2, 0), (1, 1)])
def test_most_tokens_may_lack_probabilities_only_as_far_as_utf8_explains(project, server, listed, status):
    server.hooks[server.route] = lambda body, reply: reply["completion_probabilities"].__delitem__(slice(listed, None))
    assert list(problems(run(project, expect=status))) == ["no-logprobs"] * status


@pytest.mark.parametrize("kind", ["llama-cpp"])
def test_a_drafting_server_is_judged_by_its_ids_and_its_pass_says_so(project, server, tmp_path):
    def draft(body, reply):
        reply["timings"] = {"draft_n": drafted}
        for step in reply["completion_probabilities"][listed:]:
            step["top_logprobs"] = []

    server.hooks[server.route], drafted, listed = draft, 7, 1
    result = run(project, expect=0)
    assert identity(project, result)["runtime"]["speculative"] is True
    assert "speculative decoding" in str(result["labels"]) and "at only 3 of 24 positions" in str(result["labels"])
    elsewhere = replace(receipts.find(Workspace(project.root), result["receipt"]).receipt, seconds=0)
    (tmp_path / "drafted.json").write_bytes(receipts.to_stored(elsewhere).data)
    project.parity("ingest", tmp_path / "drafted.json", expect=0)
    for drafted, listed in ((0, 1), (7, 0)):  # noqa: B007 (the hook reads them)
        assert list(problems(run(project, expect=1))) == ["no-logprobs"]
    server.model.fault, listed = "head-mapping", 1
    assert "divergence" in problems(run(project, expect=1))
