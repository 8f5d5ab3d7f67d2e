"""The stages of `parity check`, against a server with one planted fault."""

import pytest

from testkit.chat_server import FAULTS, serving
from testkit.models import SMOLLM2
from tests.support.chat import causes_of

QUICK = ("--prompt-count", 4, "--tokens", 8)
ALL_PASS = {"model": "pass", "chat": "pass", "sampling": "pass", "load": "pass", "images": "not-applicable"}
WITH_A_SCRIPT = {"start-token-added", "role-in-capitals", "stream-drops-spaces", "stop-string-kept", "default-penalty"}
WITH_A_SCRIPT |= {"middle-of-prompt-dropped", "top-p-ignored", "one-seed", "temperature-twice"}


def test_a_correct_server_passes_every_stage_within_the_limit_on_requests(chat_user):
    with serving(chat_user.model) as server:
        result = chat_user.on(server, "check", *QUICK, "--concurrency", 5, "--json", expect=0).result
    details = result["stage_details"]
    assert result["stages"] == ALL_PASS and server.most_in_flight <= 5 + details["load"]["cancelled"]
    assert 800 < details["chat"]["longest_prompt"] < 1024 and details["load"]["in_flight"] == 5
    assert all(details[name]["would_catch"] for name in ("chat", "sampling", "load"))


@pytest.mark.parametrize(
    ("stage", "fault"), [(stage, fault) for stage in ("chat", "sampling") for fault in FAULTS[stage]]
)
def test_a_fault_fails_its_stage_and_is_named(chat_user, stage, fault):
    script = ("--reproducer", "show.py") if fault in WITH_A_SCRIPT else ()
    with serving(chat_user.model, fault) as server:
        result = chat_user.on(server, "check", "--stages", stage, "--json", *script, expect=1).result
        assert (result["stages"], causes_of(result)) == ({stage: "fail"}, [FAULTS[stage][fault]])
        if script:
            assert chat_user.script_status("show.py") == 1
            server.fault = None
            assert chat_user.script_status("show.py") == 0


def test_a_failure_ends_the_check_and_is_told_as_text(chat_user):
    with serving(chat_user.model, "start-token-added") as server:
        lines = chat_user.on(server, "check", *QUICK, expect=1).out.splitlines()
    assert lines[0].endswith("in the stage chat, a start token is added")
    assert {"  model     pass", "  load      not-run: the stage chat has failed"} <= {*lines}
    assert any('The server adds "<end>" at the start' in line for line in lines)


@pytest.mark.parametrize("limits", [{"text_only": True}, {"chat_only": True}, {"text_only": True, "chat_only": True}])
def test_a_server_without_tokens_gets_a_verdict(chat_user, limits):
    with serving(chat_user.model, **limits) as server:
        result = chat_user.on(server, "check", "--stages", "model,chat", "--json", expect=0).result
        assert result["stages"] == {"model": "pass", "chat": "pass"}
        server.model.model.rotary_emb.inv_freq[1:] *= 1.5
        result = chat_user.on(server, "check", "--stages", "model,chat", "--json", expect=1).result
    assert result["stages"] == {"model": "fail", "chat": "not-run"}


def test_a_wrong_template_is_not_blamed_on_the_model_of_a_server_with_only_chat(chat_user):
    with serving(chat_user.model, "start-token-added", chat_only=True) as server:
        result = chat_user.on(server, "check", "--stages", "model,chat", "--json", expect=1).result
    assert (result["stages"], causes_of(result)) == ({"model": "not-run", "chat": "fail"}, ["chat-template"])


def test_a_failure_of_the_model_has_a_script_too(chat_user):
    with serving(chat_user.model) as server:
        frequencies = server.model.model.rotary_emb.inv_freq
        frequencies[1:] *= 2
        result = chat_user.on(server, "check", *QUICK, "--json", "--reproducer", "show.py", expect=1).result
        assert result["stages"]["model"] == "fail" and chat_user.script_status("show.py") == 1
        frequencies[1:] /= 2
        assert chat_user.script_status("show.py") == 0


def test_a_declared_setting_is_no_fault(chat_user):
    with serving(chat_user.model, "default-penalty") as server:
        chat_user.on(server, "check", "--stages", "chat", "--sampler", "repetition_penalty=1.3", expect=0)


def test_the_long_prompt_has_the_length_that_is_asked_for(chat_user):
    with serving(chat_user.model, "start-of-prompt-dropped") as server:
        result = chat_user.on(server, "check", "--stages", "chat", "--context", 500, "--json", expect=0).result
    assert 300 < result["longest_prompt"] <= 500


def test_a_stage_that_cannot_run_is_no_pass(chat_user, tiny_model):
    with serving(chat_user.model) as server:
        server.routes = ["/v1/completions"]
        assert "no chat route" in chat_user.on(server, "check", "--stages", "chat", expect=3).out
    with serving(tiny_model) as server:
        chat_user.model = tiny_model
        result = chat_user.on(server, "check", *QUICK, "--json", expect=0).result  # no template, and a short context
        assert result["stages"] == ALL_PASS | {"chat": "not-applicable"}
        assert "none of these stages applies" in chat_user.on(server, "check", "--stages", "chat", expect=3).out
        assert "Did you mean 'chat'?" in chat_user.on(server, "check", "--stages", "chats", expect=2).err


def test_a_script_holds_no_key_and_takes_another_address(chat_user, monkeypatch):
    monkeypatch.setenv("PARITY_API_KEY", key := "key-of-the-tests-1234")
    with serving(chat_user.model, "system-dropped") as faulty, serving(chat_user.model) as right:
        faulty.key = key
        chat_user.on(faulty, "check", "--stages", "chat", "--reproducer", "show.py", expect=1)
        assert key not in chat_user.read("show.py")
        assert [chat_user.script_status("show.py", *url) for url in ([], [right.url])] == [1, 0]
        monkeypatch.delenv("PARITY_API_KEY")
        assert chat_user.script_status("show.py") == 3


def test_a_stream_that_splits_a_trained_model_s_characters_fails(chat_user):
    chat_user.model = SMOLLM2
    with serving(SMOLLM2, "stream-splits-characters", text_only=True) as server:
        [cause] = chat_user.on(server, "check", "--stages", "chat", "--json", expect=1).result["causes"]
    assert cause["cause"] == "detokenizer" and "the bytes f0 9f" in cause["evidence"]
