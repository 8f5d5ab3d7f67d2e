"""`parity soak`, and targets that have stages or a soak."""

import json
import signal
import time

import pytest

from testkit.chat_server import FAULTS, save_tiny_chat, serving
from testkit.project import Project
from tests.support.chat import causes_of


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """A soak takes thousands of steps, so its model is narrower than the one that llama.cpp must quantize."""
    return save_tiny_chat(
        tmp_path_factory.mktemp("narrow") / "chat",
        hidden_size=64,
        intermediate_size=64,
        initializer_range=0.12,
        max_position_embeddings=640,
    )


def test_a_clean_soak_states_its_bound_and_keeps_transcripts_for_an_audit(chat_user):
    with serving(chat_user.model) as server:
        result = chat_user.on(
            server, "soak", "--requests", 60, "--transcripts", "kept.jsonl", "--json", expect=0
        ).result
    assert (result["requests"], result["corrupted"], result["in_flight"]) == (60, 0, 16)
    assert 0.048 < result["rate_bound"] < 0.06 and result["cached_tokens"] and result["cancelled"]
    sent = [json.loads(line)["request"] for line in chat_user.read("kept.jsonl").splitlines()]
    for field in ("stream", "logprobs", "temperature"):
        assert {bool(each.get(field)) for each in sent} == {True, False}
    assert any(message["role"] == "assistant" for each in sent for message in each["messages"])
    audited = chat_user.parity(
        "audit", "--model", chat_user.model, "--dtype", "float32", "kept.jsonl", "--json", expect=0
    )
    assert audited.result["tokens"] == result["tokens"]


@pytest.mark.parametrize(("fault", "cause"), [*FAULTS["load"].items(), ("wrong-draft", "speculation")])
def test_a_fault_under_load_is_traced_to_its_trigger(chat_user, fault, cause):
    with serving(chat_user.model, fault, rate=0.3) as server:
        result = chat_user.on(server, "soak", "--requests", 64, "--reproducer", "show.py", "--json", expect=1).result
        assert causes_of(result) == [cause] and result["corrupted"] and result["rate_bound"] is None
        assert chat_user.script_status("show.py") == 1
        server.fault = None
        assert chat_user.script_status("show.py") == 0


def test_a_rare_fault_that_needs_no_load_is_not_blamed_on_it(chat_user):
    with serving(chat_user.model, "rare-junk", rate=0.2) as server:
        assert causes_of(chat_user.on(server, "soak", "--requests", 40, "--json", expect=1).result) == ["unfaithful"]


def test_text_of_another_request_is_pointed_out(chat_user):
    with serving(chat_user.model, "leaked-prompt", rate=0.3) as server:
        [cause] = chat_user.on(server, "soak", "--requests", 60, "--json", expect=1).result["causes"]
    assert cause["cause"] == "batching" and "It holds text of request" in cause["evidence"]


def test_a_server_that_dies_fails_with_the_requests_in_flight(chat_user):
    with serving(chat_user.model, "dies") as server:
        [cause] = chat_user.on(server, "soak", "--requests", 100, "--json", expect=1).result["causes"]
    assert "the engine is dead" in cause["summary"] and "in flight: " in cause["evidence"]


def test_an_interrupted_soak_gives_the_verdict_so_far(chat_user):
    with serving(chat_user.model) as server:
        child = chat_user.spawn("soak", "--model", chat_user.model, "--url", server.url, "--minutes", 10, "--json")
        while len(server.seen) < 70 and child.poll() is None:
            time.sleep(0.05)
        child.send_signal(signal.SIGINT)
        [result] = json.loads(child.communicate(timeout=120)[0])["results"]
    assert child.returncode == 0 and 30 < result["requests"] < 200 and "interrupted" in str(result["notes"])


@pytest.fixture
def tracked(chat_user):
    """A server, and a workspace with the row `chat` that a check of it has saved."""
    project = Project.new(chat_user.root)
    project.write("prompts.txt", "One, two,\n")
    with serving(chat_user.model, rate=0.3) as server:
        options = ("--prompts", "prompts.txt", "--tokens", 8, "--stages", "model,chat", "--save", "chat")
        chat_user.on(server, "check", *options, expect=0)
        project.commit()
        yield project, server


def test_a_stage_s_failure_is_a_finding_that_stays_open(tracked):
    project, server = tracked
    run = ("run", "chat", "--target", "openai", "--json")
    assert 'stages = ["model", "chat"]' in project.read("models/chat.toml")
    server.fault = "late-system-dropped"
    first, second = (project.parity(*run, expect=1).result for _ in range(2))
    assert (first["failure"], second["failure"], second["finding"]) == ("new", "known", first["finding"])
    assert causes_of(project.parity("explain", "chat", "--json").json) == ["chat-template"]
    server.fault = "held-text-lost"
    assert project.parity(*run, expect=1).result["failure"] == "changed"
    server.fault = None
    assert project.parity(*run).result["stages"] == {"model": "pass", "chat": "pass"}
    assert project.status("chat") == "failing"


def test_a_receipt_without_a_target_s_stages_is_refused(tracked):
    project, _ = tracked
    project.parity("run", "chat", "--target", "openai", "--export", "out", expect=0)
    [path] = project.root.glob("out/pass/*.json")
    project.parity("ingest", path, expect=0)
    receipt = json.loads(path.read_text())
    del receipt["judgement"]["stages"]["chat"]
    edited = project.write("edited.json", json.dumps(receipt))
    assert "the stage chat did not pass" in project.parity("ingest", edited, expect=2).err


def test_a_soak_s_finding_closes_only_after_enough_clean_requests(tracked, keys, monkeypatch):
    from tests.support.team import Team

    # This fault strikes only once, so a longer search for its trigger would find nothing more.
    monkeypatch.setattr("parity.run.stages.trigger._LEAST_TRIES", 24)
    project, server = tracked
    team = Team(project.root, keys)
    team.add_signer("owner")
    team.add_signer("reviewer")
    team.set_target("chat", "openai", stages=["model"], soak={"requests": 24})
    team.commit()
    run = ("run", "chat", "--target", "openai", "--json")
    server.fault, server.rate = "one-junk-reply", 0
    failed = team.parity(*run, expect=1).result
    assert (failed["requests"], failed["corrupted"]) == (24, 1)
    team.signed("diagnose", failed["finding"], "--cause", "environment", "--summary", "A bad memory module")
    team.approve(failed["finding"])
    team.commit()
    server.fault, before = None, len(server.seen)
    assert team.parity(*run, expect=0).result["closed"] == [failed["finding"]]
    assert len(server.seen) - before > 4.6 * 24
