"""`parity audit`, on replies that transformers' own `generate` wrote."""

import functools
import os
import random
import shutil
from pathlib import Path

import pytest
import torch

from testkit.chat_server import TEMPLATE, save_tiny_chat
from testkit.models import SMOLLM2
from testkit.quick_llama import next_logits
from testkit.sampling import Writer, conversations, write_lines
from tests.support.chat import causes_of

WARM = {"temperature": 0.8}
writer_of = functools.cache(Writer)


def chats(count, seed=0):
    system = {"role": "system", "content": "Keep to the point."}
    return [[system, {"role": "user", "content": f"Secret {seed}-{number}?"}] for number in range(count)]


@pytest.fixture
def records(chat_model):
    def written(declared=WARM, count=40, dtype="bfloat16", seed=0, **options):
        return list(writer_of(chat_model, dtype).records(chats(count, seed), declared, tokens=48, seed=seed, **options))

    return written


@pytest.fixture
def audit(chat_user):
    def audited(records, *options, expect, model=None):
        write_lines(chat_user.root / "log.jsonl", records)
        return chat_user.parity(
            "audit", "--model", model or chat_user.model, "log.jsonl", "--json", *options, expect=expect
        ).result

    return audited


@pytest.mark.parametrize(
    "declared",
    [{"temperature": 0}, WARM, WARM | {"top_k": 20, "top_p": 0.9, "min_p": 0.02}, WARM | {"repetition_penalty": 1.2}],
)
@pytest.mark.parametrize("listed", [{}, {"ids": True, "logprobs": True}])
def test_correct_replies_pass_and_say_what_that_rules_out(records, audit, declared, listed):
    result = audit(records(declared, **listed), expect=0)
    assert result["causes"] == [] and result["tokens"] > 800 and result["would_catch"]


@pytest.mark.parametrize(
    ("declared", "planted", "cause", "words"),
    [
        (WARM, {"actual": {"temperature": 0.5}}, "sampler", "the temperature is about 0.5"),
        (WARM, {"actual": {"top_k": 5}}, "sampler", "a top-k of about 5"),
        (WARM, {"actual": {"min_p": 0.1}}, "sampler", "a min-p of about 0.1"),
        (WARM | {"top_p": 0.7}, {"actual": {"top_p": 1}}, "sampler", "the top-p of 0.7 is ignored"),
        ({"temperature": 0}, {"actual": {"repetition_penalty": 1.3}}, "sampler", "repetition penalty of about 1.3"),
        ({"temperature": 0}, {"actual": {"temperature": 0.3}}, "sampler", "the temperature is about 0.3, and not 0"),
        (WARM, {"render": lambda text: text[text.index("user:") :]}, "chat-template", "system"),
        (WARM, {"render": lambda text: text[: text.index("user:")] + text}, "chat-template", "is doubled"),
    ],
)
def test_a_fault_is_named(records, audit, declared, planted, cause, words):
    [found] = audit(records(declared, **planted), expect=1)["causes"]
    assert found["cause"] == cause and words in found["summary"]


@pytest.mark.parametrize("listed", [{}, {"ids": True, "logprobs": True}])
def test_a_fault_of_the_model_is_named(chat_model, audit, listed):
    writer = Writer(chat_model, rope_parameters={"rope_type": "default", "rope_theta": 1000})
    wrong = writer.records(chats(24), {"temperature": 0}, tokens=32, **listed)
    [found] = audit(wrong, "--dtype", "float32", expect=1)["causes"]
    assert (found["cause"], found["summary"]) == ("rope-theta", "RoPE theta is about 90% too low")


def test_another_model_is_not_taken_for_a_hotter_sampler(chat_model, audit):
    writer = Writer(chat_model)
    head = writer.model.lm_head.weight.data
    head += 0.25 * head.std(dim=1, keepdim=True) * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    assert causes_of(audit(writer.records(chats(100), WARM, tokens=48, ids=True), expect=1)) == ["unfaithful"]


def test_a_mixture_may_flip_an_expert_where_the_reference_s_own_sample_flips_none(tmp_path, audit):
    model = save_tiny_chat(tmp_path / "mixture", "mixtral", num_key_value_heads=2, num_local_experts=4)
    asked = [[{"role": "user", "content": f"{random.Random(f'0 {n}').random():.9f}"}] for n in range(15, 320, 20)]
    audit(Writer(model, "bfloat16").records(asked, {"temperature": 0}, tokens=32, ids=True), expect=0, model=model)


def test_wrong_logprobs_fail_although_the_tokens_are_right(records, audit):
    replies = records({"temperature": 0}, 8, "float32", ids=True, logprobs=True)
    for entry in replies[5]["response"]["choices"][0]["logprobs"]["content"]:
        entry["top_logprobs"][0]["logprob"] += 0.2
    assert causes_of(audit(replies, "--dtype", "float32", expect=1)) == ["unfaithful"]


def test_logprobs_that_are_all_a_few_times_too_noisy_fail(records, audit):
    replies, draw = records({"temperature": 0}, 20, ids=True, logprobs=True), random.Random(0)
    audit(replies, expect=0)
    for reply in replies:
        for entry in reply["response"]["choices"][0]["logprobs"]["content"]:
            for candidate in entry["top_logprobs"]:
                candidate["logprob"] += draw.gauss(0, 0.2)
    audit(replies, expect=1)


def test_one_impossible_token_is_pointed_to(records, audit):
    replies = records({"temperature": 0}, dtype="float32", ids=True)
    long = next(each for each in replies[20:] if len(each["response"]["choices"][0]["token_ids"]) > 9)
    long["response"]["choices"][0] |= {
        "token_ids": [*long["response"]["choices"][0]["token_ids"][:7], 200],
        "finish_reason": "length",
    }
    result = audit(replies, "--dtype", "float32", expect=1)
    assert causes_of(result) == ["unfaithful"]
    assert result["impossible"] == [{"where": f"log.jsonl, line {replies.index(long) + 1}", "positions": [7]}]


def test_a_count_of_prompt_tokens_that_is_off_fails(chat_model, records, audit):
    replies, tokenizer = records(count=3, render="<end>".__add__), writer_of(chat_model, "bfloat16").tokenizer
    for each in replies:
        text = tokenizer.apply_chat_template(each["request"]["messages"], tokenize=False, add_generation_prompt=True)
        each["response"]["usage"] = {"prompt_tokens": len(tokenizer.encode(text)) + 1}
    assert 'adds "<end>" at the start' in audit(replies, expect=1)["causes"][0]["evidence"]


def test_a_template_s_date_is_that_of_the_reply(chat_model, audit, tmp_path):
    dated = shutil.copytree(chat_model, tmp_path / "dated")
    (dated / "chat_template.jinja").write_text("{{ strftime_now('%A %d %B %Y') }}\n" + TEMPLATE)
    then = {"created": 1_700_000_000}
    render = lambda text: "Tuesday 14 November 2023" + text[text.index("\n") :]  # noqa: E731
    replies = list(
        Writer(dated).records(chats(24), {"temperature": 0}, render=render, ids=True, logprobs=True, tokens=24)
    )
    audit([each | {"response": each["response"] | then} for each in replies], model=dated, expect=0)
    audit(replies, model=dated, expect=1)


def test_too_few_tokens_are_inconclusive(records, audit):
    assert "too few: a verdict takes about" in audit(records(count=2), expect=3)["inconclusive"]


def test_unknown_settings_are_fitted_and_never_pass(records, audit):
    pairs = records({"temperature": 0.5})
    talks = [{"messages": [*each["request"]["messages"], each["response"]["choices"][0]["message"]]} for each in pairs]
    assert audit(talks, expect=3)["inconclusive"].endswith("--sampler temperature=0.5.")
    audit(talks, "--sampler", "temperature=0.5", expect=0)
    audit(pairs, "--sampler", "temperature=1.4", expect=0)  # a request's own setting comes first


def test_copies_of_a_reply_are_one_sample(records, audit):
    result = audit(records(count=2) * 100, expect=3)
    assert result["tokens"] < 100 and sum(result["left_out"].values()) > 2000


def test_requests_that_share_a_seed_raise_no_false_alarm(chat_model, audit):
    """Each reply takes the same random numbers, which here are all small."""
    writer, draws = writer_of(chat_model, "float32"), [0.3 * random.Random(at).random() for at in range(6)]
    replies = []
    for chat in chats(150):
        ids, cache = writer.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"], {}
        for draw in draws:
            chances, order = (
                next_logits(writer.model, ids[-1:] if cache else ids, cache).softmax(0).sort(descending=True)
            )
            ids.append(int(order[(chances.cumsum(0) < draw).sum()]))
        response = {"choices": [{"text": "", "token_ids": ids[-6:], "finish_reason": "length"}]}
        replies.append({"request": {"messages": chat, "temperature": 1}, "response": response})
    audit(replies, expect=1)
    seeded = [each | {"request": each["request"] | {"seed": 1234}} for each in replies]
    assert any("share a seed" in reason for reason in audit(seeded, expect=3)["left_out"])


def test_a_stop_string_hides_tokens_without_a_false_alarm(records, audit):
    replies = records(count=120)
    for each in replies:
        each["request"]["stop"], [choice] = ["V"], each["response"]["choices"]
        choice["message"]["content"], is_stopped, _ = choice["message"]["content"].partition("V")
        choice["finish_reason"] = "stop" if is_stopped else choice["finish_reason"]
    assert audit(replies, expect=0)["tokens"] > 1000


def test_what_was_mostly_left_out_is_no_pass(records, audit):
    biased = [each | {"request": each["request"] | {"logit_bias": {"3": 1}}} for each in records(count=40, seed=1)]
    for each in biased:
        each["response"]["usage"] = {"completion_tokens": 48}
    result = audit(records(count=24) + biased, expect=3)
    assert (
        result["left_out"]["the request sets `logit_bias`"] == 40 * 48 and "could be judged" in result["inconclusive"]
    )


def test_no_text_is_kept_anywhere(records, audit, chat_user):
    audit(records(count=4), expect=3)
    kept = [path for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*") if path.is_file()]
    assert not any(b"Secret" in path.read_bytes() for path in kept) and [*chat_user.files(".")] == ["log.jsonl"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["missing.jsonl"], "cannot read missing.jsonl"),
        (["."], "Is a directory"),
        (["log.jsonl", "--sampler", "topk=4"], "Did you mean 'top_k'?"),
        (["log.jsonl", "--sampler", "top_p"], "needs a number"),
        (["log.jsonl", "--sampler", "temperature=nan"], "temperature"),
        (["log.jsonl", "--html", "log.jsonl"], "would overwrite"),
    ],
)
def test_bad_usage(chat_user, options, message):
    chat_user.write("log.jsonl", "{}\n")
    assert message in chat_user.parity("audit", "--model", chat_user.model, *options, expect=2).err


def test_a_trained_model_passes_from_text_that_it_spelt_otherwise(audit):
    """A reply is given two tokens where the tokenizer makes one, and goes on from there."""
    writer, opening = Writer(SMOLLM2), ["Be", "autiful"]
    replies = list(writer.records(conversations(12, 0), WARM, tokens=48))
    chat = [{"role": "user", "content": "Write one sentence that begins with Be."}]
    ids = writer.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    start = torch.tensor([ids + writer.tokenizer.convert_tokens_to_ids(opening)])
    text = writer.tokenizer.decode(
        writer.model.generate(start, max_new_tokens=8)[0, len(ids) :], skip_special_tokens=True
    )
    replies.append({"messages": [*chat, {"role": "assistant", "content": text}], **WARM})
    result = audit(replies, "--dtype", "float32", model=SMOLLM2, expect=0)
    assert result["impossible"] == [] and result["left_out"]["their text can be spelt with other tokens"]
