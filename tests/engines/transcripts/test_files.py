"""Transcripts as people have them. The shapes follow OpenAI's API, vLLM's run-batch and lm-evaluation-harness 0.4."""

import json

import pytest

from parity.engines.transcripts import files
from parity.engines.transcripts.files import TranscriptFiles
from parity.errors import BadInput

ASKED = [{"role": "user", "content": "Où?"}]
REQUEST = {"messages": ASKED, "temperature": 0.5}
RESPONSE = {"choices": [{"index": 0, "message": {"content": "Là bas"}, "finish_reason": "stop"}]}
PAIR = {"request": REQUEST, "response": RESPONSE}
CHUNKS = [
    {"choices": [{"delta": {"role": "assistant", "content": None}}]},
    {"choices": [{"delta": {"content": "Là"}}]},
    {"choices": [{"delta": {"content": " bas"}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}},
]
EVENTS = "".join(f"data: {json.dumps(each)}\r\n\r\n" for each in CHUNKS) + ": ping\n\ndata: [DONE]\n\n"


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture
def read(tmp_path):
    def transcripts(*contents):
        paths = [tmp_path / f"{number}.jsonl" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        source = TranscriptFiles(paths)
        return list(source), source.notes

    return transcripts


def sample(context, settings, *answers, **more):
    return {"arguments": {"gen_args_0": {"arg_0": context, "arg_1": settings}}, "resps": [list(answers)], **more}


@pytest.mark.parametrize(
    "record",
    [
        PAIR,
        {"request": json.dumps(REQUEST), "response": json.dumps(RESPONSE)},
        {"request": REQUEST, "response": CHUNKS},
        {"request": REQUEST, "chunks": CHUNKS},
        {"request": REQUEST, "response": EVENTS},
        {"request": {"messages": ASKED, "extra_body": {"temperature": 0.5}}, "response": RESPONSE},
        {"messages": [*ASKED, {"role": "assistant", "content": "Là bas"}, *ASKED], "temperature": 0.5},
        {
            "messages": [*ASKED, {"role": "assistant", "content": [{"type": "text", "text": "Là bas"}]}],
            "temperature": 0.5,
        },
        sample([json.dumps(ASKED)], {"until": [], "do_sample": True, "temperature": 0.5}, "Là bas"),
    ],
)
def test_every_form_gives_the_same_transcript(read, record):
    [found], notes = read(lines(record))
    assert (found.request["messages"], found.text, found.sampler.temperature, notes) == (ASKED, "Là bas", 0.5, [])
    assert found.where.endswith("0.jsonl, line 1") and not found.left_out


@pytest.mark.parametrize(
    "content",
    [
        ("\ufeff\n" + lines(PAIR, PAIR).replace("\n", "\r\n\r\n")).encode(),
        lines(PAIR, PAIR).encode("utf-16"),
        lines(PAIR, PAIR).rstrip(),
        json.dumps([PAIR, PAIR]),
        json.dumps([PAIR, PAIR], indent=2).encode("utf-8-sig"),
        json.dumps(PAIR, indent=2) + "\n" + json.dumps(PAIR, indent=2),
    ],
)
def test_a_file_as_people_save_it(read, content):
    found, notes = read(content)
    assert [each.text for each in found] == ["Là bas"] * 2 and not notes


def test_a_stream_keeps_its_chunks_and_counts(read):
    [found], _ = read(lines({"request": REQUEST, "response": EVENTS}))
    assert (found.pieces, found.prompt_count, found.count, found.finish_reason) == (["Là", " bas"], 7, 3, "stop")


def test_choices_go_with_their_prompts_and_seeds(read):
    choices = [{"index": index, "text": text} for index, text in enumerate("abcd")]
    response = {"choices": choices, "usage": {"prompt_tokens": 9}}
    found, _ = read(lines({"request": {"prompt": ["x", [1, 2]], "n": 2, "seed": 5}, "response": response}))
    assert [(each.request["prompt"], each.seed) for each in found] == [("x", 5), ("x", 6), ([1, 2], 7), ([1, 2], 8)]
    assert {each.prompt_count for each in found} == {None}


def test_a_batch_is_paired_by_id_in_any_order(read):
    def asked(name):
        return {"custom_id": name, "url": "/v1/chat/completions", "body": REQUEST | {"seed": ord(name)}}

    def answered(name, status=200):
        return {"id": "x", "custom_id": name, "response": {"status_code": status, "body": RESPONSE}, "error": None}

    results = lines(answered("c"), answered("a"), answered("d", 400), {"custom_id": "e", "response": None, "error": {}})
    found, notes = read(results, lines(*map(asked, "abcde")))
    assert [(each.seed, each.left_out) for each in found[:2]] == [(ord("c"), None), (ord("a"), None)]
    assert [each.left_out for each in found[2:]] == ["the server answered with an error"] * 2
    assert notes == ["1 of the batch's requests have no result in these files"]
    with pytest.raises(BadInput, match=r"line 1: no request has .* input file"):
        read(results)


def test_an_evaluation_is_greedy_unless_it_says_otherwise_and_counts_once(read):
    greedy = sample("Q:", {"until": ["\n"], "do_sample": False, "temperature": 0.7}, " A", filter="strict")
    scored = sample("Q:", " A", ["-1.5", "False"], filter="strict")
    found, _ = read(lines(greedy, scored, greedy | {"filter": "flexible"}))
    assert [(each.sampler.temperature, each.stops, each.text) for each in found[:1]] == [(0, ("\n",), " A")]
    assert [each.left_out for each in found[1:]] == ["the task scores given answers, and generates none"]


def test_what_is_not_modelled_is_left_out_by_name(read):
    fields = [{"logit_bias": {"5": 9}}, {"response_format": {"type": "json_object"}}, {"tool_choice": "auto"}]
    found, _ = read(lines(*({"request": REQUEST | each, "response": RESPONSE} for each in fields)))
    assert [each.left_out for each in found] == [
        "the request sets `logit_bias`",
        "the request sets `response_format`",
        None,
    ]


def test_a_last_line_that_is_cut_off_is_reported(read):
    whole = lines(PAIR, PAIR).encode()
    found, notes = read(whole[: whole.rindex("à".encode()) + 1])
    assert len(found) == 1 and notes[0].endswith("line 2 is cut off, as in a log that is still being written")


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ('{"request": {\n', "not valid JSON"),
        ("[" * 100_000 + "\n", "not valid JSON"),
        ("17\n", "must be a JSON object"),
        (lines({"prompt": "x"}), "this is no transcript"),
        (lines({"request": {}, "response": RESPONSE}), "neither `messages` nor a `prompt`"),
        (lines({"request": REQUEST, "response": {}}), "no `choices`"),
        (lines({"request": REQUEST, "response": {"choices": [{}]}}), "has no `message`"),
        (lines({"request": REQUEST | {"temperature": "hot"}, "response": RESPONSE}), "temperature"),
        (lines({"request": REQUEST | {"top_p": 7}, "response": RESPONSE}), "top_p"),
        (lines({"request": {"messages": "hello"}, "response": RESPONSE}), "messages"),
        (lines({"messages": ASKED}), "no reply of the assistant"),
        (lines({"arguments": 5, "resps": []}), "expected"),
        (lines(PAIR).encode("latin-1"), "not valid UTF-8"),
    ],
)
def test_a_broken_record_is_named_by_its_line(read, broken, message):
    good = lines(PAIR).encode()
    with pytest.raises(BadInput, match=rf"0\.jsonl, line 2: .*{message}"):
        read(good + (broken if isinstance(broken, bytes) else broken.encode()) + good)


def test_an_array_s_items_have_lines_too(read):
    with pytest.raises(BadInput, match="line 3: this is no transcript"):
        read(f"[\n{json.dumps(PAIR)},\n{{}}]")
    with pytest.raises(BadInput, match="not valid JSON"):
        read(f"[\n{json.dumps(PAIR)},\n")


def test_an_empty_file_and_a_huge_record_are_refused(read, monkeypatch):
    with pytest.raises(BadInput, match="holds no record"):
        read("\n")
    monkeypatch.setattr(files, "MAX_RECORD_CHARACTERS", 100)
    with pytest.raises(BadInput, match="line 1: over the limit"):
        read(lines(PAIR))
