"""Transcripts as people have them. The shapes follow OpenAI's API, vLLM's run-batch and lm-evaluation-harness 0.4."""

import json
from pathlib import Path

import psutil
import pytest

from parity.engines.transcripts import files
from parity.engines.transcripts.files import TranscriptFiles
from parity.errors import BadInput

FIXTURES = Path(__file__).parent / "fixtures"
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
        {"request": {"messages": ASKED, "temperature": 1, "extra_body": {"temperature": 0.5}}, "response": RESPONSE},
        {"request": REQUEST, "response": RESPONSE | {"status_code": "200"}},
        {
            "request": REQUEST,
            "response": [{"choices": [each["choices"][0] | RESPONSE["choices"][0]]} for each in CHUNKS[:3]],
        },
        {"messages": [*ASKED, {"role": "assistant", "content": "Là bas"}, *ASKED], "temperature": 0.5},
        {
            "messages": [*ASKED, {"role": "assistant", "content": [{"type": "text", "text": "Là bas"}]}],
            "temperature": 0.5,
        },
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
    assert [(each.request["prompt"], each.seed) for each in found] == [("x", 5), ("x", 6), ([1, 2], 5), ([1, 2], 6)]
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


def test_a_batch_may_hold_other_routes_and_requests_that_were_refused(read):
    asked = [
        {"custom_id": "a", "url": "/v1/score", "body": {"text_1": "x", "text_2": "y"}},
        {"custom_id": "b", "url": "/v1/chat/completions", "body": REQUEST | {"temperature": -1}},
    ]
    scored = {"custom_id": "a", "response": {"status_code": 200, "body": {"data": []}}}
    refused = {"custom_id": "b", "response": {"status_code": 400, "body": None}, "error": "temperature"}
    found, _ = read(lines(*asked), lines(scored, refused))
    assert [each.left_out for each in found] == [
        "the request is for neither chat nor a completion",
        "the server answered with an error",
    ]
    with pytest.raises(BadInput, match=r"1\.jsonl, line 1 \(which answers .*0\.jsonl, line 2\): .*temperature"):
        read(lines(*asked), lines({"custom_id": "b", "response": {"status_code": 200, "body": RESPONSE}}))


def test_what_the_openai_client_wrote():
    found = list(TranscriptFiles([FIXTURES / "openai-client.jsonl"]))
    assert [(each.text, each.count, each.left_out) for each in found] == [
        ("Rain is", 2, None),
        ("Rain is", 2, None),
        ("Rain is", None, None),
    ]


def test_what_the_harness_wrote():
    repeats = list(TranscriptFiles([FIXTURES / "harness-hf.jsonl"]))
    assert len(repeats) == len({each.text for each in repeats}) == 3
    assert {(str(each.sampler), each.stops) for each in repeats} == {("temperature=0.8, top_k=20", ("\n\n", "Q:"))}
    plain, begun = TranscriptFiles([FIXTURES / "harness-chat-api.jsonl"])
    assert plain.request["messages"] == [{"role": "user", "content": "Q: Tell me about rain.\nA:"}]
    assert (plain.sampler.temperature, plain.left_out) == (0, None) and "ends with the assistant's" in begun.left_out


@pytest.fixture
def evaluated(tmp_path):
    def transcripts(record, **config):
        """Read a run's whole folder, which has its results if `config` is given."""
        (tmp_path / "samples_my_task_2026-05-04T07-26-23.026622.jsonl").write_text(lines(record))
        if config:
            results = json.dumps({"results": {}, "config": config}, indent=2)
            (tmp_path / "results_2026-05-04T07-26-23.026622.json").write_text(results)
        source = TranscriptFiles(sorted(tmp_path.iterdir()))
        return list(source), source.notes

    return transcripts


@pytest.mark.parametrize(
    ("settings", "temperatures"),
    [
        ({}, [0, 0, 0]),
        ({"do_sample": False, "temperature": 0.0}, [0, 0, 0]),
        ({"temperature": 0.7}, [0.7, 0.7, 0.7]),
        ({"do_sample": False, "temperature": 0.7}, [None, 0, 0.7]),
        ({"do_sample": True}, [None, None, 0]),
    ],
)
def test_an_evaluation_s_temperature_depends_on_its_kind_of_model(evaluated, settings, temperatures):
    runs = [{}, {"model": "vllm"}, {"model": "local-completions"}]
    assert [evaluated(sample("Q:", settings, " A"), **run)[0][0].sampler.temperature for run in runs] == temperatures


@pytest.mark.parametrize(
    ("run", "seeds", "note"),
    [
        ({"model": "hf"}, [None, None], "holds an evaluation's results"),
        ({"model": "local-chat-completions"}, [1234, 1234], "holds an evaluation's results"),
        ({}, [1234, 1234], "taken to share a seed"),
    ],
)
def test_an_evaluation_s_replies_share_a_seed_unless_its_model_was_local(evaluated, run, seeds, note):
    found, [noted] = evaluated(sample("Q:", {"temperature": 1}, " A", " B"), **run)
    assert [each.seed for each in found] == seeds and note in noted


def test_what_an_evaluation_does_not_show_is_left_out(evaluated):
    with_image = sample("<image>", {}, " A")
    with_image["arguments"]["gen_args_0"]["arg_2"] = {"visual": ["3f2a"]}
    assert "images" in evaluated(with_image)[0][0].left_out
    assert "scores given answers" in evaluated(sample("Q:", " A", ["-1.5", "False"]))[0][0].left_out
    [thought], _ = evaluated(sample("Q:", {}, " A"), model="hf", model_args={"think_end_token": "</think>"})
    assert "reasoning" in thought.left_out


def test_only_a_sample_s_copies_for_other_filters_are_dropped(read):
    first, other_task = sample("Q:", {}, " A", filter="strict"), sample("R:", {}, " B", filter="none")
    found, _ = read(lines(first, first | {"filter": "flexible"}, other_task))
    assert [each.text for each in found] == [" A", " B"]


def test_the_order_of_a_sample_s_keys_does_not_matter(read):
    [found], _ = read(lines({"resps": [[" A"]], "arguments": {"gen_args_0": {"arg_1": {}, "arg_0": "Q:"}}}))
    assert (found.request["prompt"], found.left_out) == ("Q:", None)


@pytest.mark.parametrize(
    ("fields", "reply", "is_judged"),
    [
        ({}, " bas", False),
        ({"continue_final_message": True}, " bas", True),
        ({"continue_final_message": True}, "Là bas", False),
        ({"add_generation_prompt": True}, "Ici", True),
    ],
)
def test_a_begun_reply_is_judged_only_if_it_is_clear_what_the_server_did(read, fields, reply, is_judged):
    request = {"messages": [*ASKED, {"role": "assistant", "content": "Là"}]} | fields
    [found], _ = read(lines({"request": request, "response": {"choices": [{"message": {"content": reply}}]}}))
    assert (found.left_out is None) == is_judged


def test_a_null_is_a_field_that_was_not_sent(read):
    earlier = {"role": "assistant", "content": None}
    request = {"messages": [earlier | {"tool_calls": None}, *ASKED], "add_special_tokens": None}
    [found], _ = read(lines({"request": request, "response": RESPONSE}))
    assert found.request == {"messages": [earlier, *ASKED]}


def test_half_a_character_is_lost_text(read):
    def streamed(*pieces):
        return json.dumps({"request": REQUEST, "response": [{"choices": [{"text": each}]} for each in pieces]}) + "\n"

    found, _ = read(streamed("a\ud83d") + streamed("\ud83d", "\ude42"))
    assert [each.text for each in found] == ["a\ufffd", "🙂"] and found[1].pieces == ["\ufffd"] * 2


def test_choices_without_an_index_stay_apart(read):
    found, _ = read(lines({"request": REQUEST, "response": {"choices": [{"text": "a"}, {"text": "b"}]}}))
    assert [each.text for each in found] == ["a", "b"]


def test_a_reply_with_a_part_that_is_no_text_is_left_out(read):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Là bas", "annotations": []}]
    talks = [{"messages": [*ASKED, {"role": "assistant", "content": each}]} for each in (parts, parts[1:])]
    found, _ = read(lines(*talks))
    assert [each.left_out for each in found] == ["the reply has a part that is no text", None]


def test_files_are_not_all_open_at_once(tmp_path):
    paths = [tmp_path / f"{number}.json" for number in range(50)]
    for path in paths:
        path.write_text(lines(PAIR))
    transcripts = iter(TranscriptFiles(paths))
    next(transcripts)
    assert sum(Path(each.path) in paths for each in psutil.Process().open_files()) == 1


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
        (lines({"arguments": [], "resps": []}), "must hold the replies"),
        (lines({"request": REQUEST, "response": [RESPONSE, RESPONSE]}), "several whole replies"),
        (lines({"request": REQUEST | {"add_special_tokens": "no"}, "response": RESPONSE}), "add_special_tokens"),
        (lines({"request": REQUEST, "response": {"choices": [{"logprobs": {"content": [{"id": -1}]}}]}}), ">= 0"),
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
