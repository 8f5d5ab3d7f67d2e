"""The stages against a real llama-server, with a tiny model."""

from types import SimpleNamespace

import pytest

from testkit import llama
from testkit.chat_server import TEMPLATE
from tests.support.chat import causes_of

NO_SYSTEM = TEMPLATE.replace("in messages", "in messages if message.role != 'system'")


@pytest.fixture(scope="module")
def gguf(chat_model, tmp_path_factory):
    return llama.convert(chat_model, tmp_path_factory.mktemp("gguf") / "chat.gguf")


def checked(user, gguf, flags, *options, expect):
    with llama.running(gguf, *llama.FLOAT32_CACHE, "-c", "16384", *flags) as url:
        return user.on(SimpleNamespace(url=url), "check", "--json", *options, expect=expect).result


def test_its_defaults_pass_and_are_listed(chat_user, gguf):
    result = checked(chat_user, gguf, ["--seed", "7"], "--prompt-count", 4, expect=0)
    assert {*result["stages"].values()} == {"pass", "not-applicable"}
    assert "top_k=40, top_p=0.95, min_p=0.05" in str(result["stage_details"]["sampling"]["notes"])


@pytest.mark.parametrize(
    ("flags", "cause", "words"),
    [
        (["--chat-template", "chatml"], "chat-template", "<|im_start|>"),
        (["--chat-template", NO_SYSTEM], "chat-template", "You are Pip"),
        (["--repeat-penalty", "1.3"], "sampler", "repetition penalty of about 1.3"),
        (["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"], "chat-template", 'adds "<end>" at the start'),
    ],
)
def test_a_wrong_setting_is_named(chat_user, gguf, flags, cause, words):
    result = checked(chat_user, gguf, flags, "--stages", "chat", expect=1)
    assert causes_of(result) == [cause] and words in result["causes"][0]["evidence"]
