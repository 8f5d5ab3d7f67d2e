"""What a reproducer expects of a correct server."""

import shutil

import pytest
from transformers import AutoTokenizer

from parity.engines.transcripts.client import ChatCall
from parity.explain.replies.reproducer import greedy_step
from parity.explain.replies.script import fault_in
from testkit.sampling import Writer, scorer_of

ASKED = {"messages": [{"role": "user", "content": "1 + 1?"}], "max_tokens": 16}


@pytest.fixture
def text(chat_model):
    [record] = Writer(chat_model).records([ASKED["messages"]], {"temperature": 0}, tokens=16)
    return record["response"]["choices"][0]["message"]["content"]


def test_a_server_may_show_hide_or_end_on_a_special_token_within_a_reply(chat_model, text, tmp_path):
    marker = next(each for each in text[4:] if each not in text[:4] + "1 +?:usernait")
    tokenizer = AutoTokenizer.from_pretrained(model := shutil.copytree(chat_model, tmp_path / "marked"))
    tokenizer.add_tokens([marker], special_tokens=True)
    tokenizer.save_pretrained(model)
    with scorer_of(model, "float32") as new_scorer:
        _, expected = greedy_step(new_scorer(), ChatCall(ASKED))
    for right in (text, text.replace(marker, ""), text.partition(marker)[0]):
        assert not fault_in({"text": right, "logprobs": []}, expected)
    assert fault_in({"text": f"wrong {text}", "logprobs": []}, expected)
