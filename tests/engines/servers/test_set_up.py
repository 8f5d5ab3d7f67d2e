"""Set-up mistakes, further end tokens and unknown positions, against stand-ins."""

import itertools
import shutil
import sys

import pytest

from parity.engines.servers.vocabulary import Vocabulary
from testkit.project import CHECKOUT
from tests.support.engines import identity, problems, run, scripted
from tests.support.fake_server import NAME, serving
from tests.support.team import ROW


@pytest.fixture
def kind():
    return "vllm"


@pytest.fixture
def server(kind, project, tiny_model):
    with serving(kind, tiny_model) as server:
        project.set_target(ROW, "mine", engine=kind, url=server.url)
        yield server


@pytest.mark.parametrize(
    ("message", "setting"),
    [
        ("This model's maximum context length is 8 tokens", "--max-model-len"),
        ("Requested sample logprobs of 10, which is greater than max allowed: 5", "--max-logprobs 10"),
        ("model name is missing from the request", "`model`"),
    ],
)
def test_a_refused_request_names_the_setting_and_opens_no_finding(project, server, message, setting):
    server.hooks[server.route] = lambda *_: server.error(400, message)
    assert setting in project.parity("run", ROW, "--target", "mine", expect=3).text
    assert not project.findings(ROW)


@pytest.mark.parametrize(("fault", "status"), [(None, 3), ("head-mapping", 1)])
def test_a_late_refusal_neither_passes_nor_hides_a_wrong_answer(project, server, fault, status):
    server.model.fault, tries = fault, itertools.count()
    server.hooks[server.route] = lambda *_: server.error(400, "too long") if next(tries) == 2 else None
    run(project, expect=status, batch_size=1)


@pytest.mark.parametrize("kind", ["sglang"])
def test_sglang_needs_two_more_tokens_and_records_its_real_dtype(project, server):
    needed = max(len(each["prompt_ids"]) + each["tokens"] for each in project.oracle(ROW)["prompts"]) + 2
    server.hooks["/server_info"] = lambda body, reply: reply.update(context_length=needed - 1)
    assert f"--context-length {needed}" in run(project, expect=3)["reason"] and not server.bodies()
    server.hooks["/server_info"] = lambda body, reply: reply.update(context_length=needed, dtype="auto")
    assert identity(project, run(project, expect=0))["runtime"]["dtype"] == "float16"


@pytest.mark.parametrize("kind", ["sglang"])
def test_a_context_that_is_too_small_names_the_cases_that_fit(project, server):
    project.write("specs/prompts/tiny/longer.jsonl", '{"text": "One, two, three, four, five, six, seven, eight, nine"}')
    longer = '[cases.longer]\nprompts = "specs/prompts/tiny/longer.jsonl"\ntokens = 8\n\n[cases.prompts]'
    project.replace(f"models/{ROW}.toml", "[cases.prompts]", longer)
    shutil.rmtree(project.root / "goldens" / ROW)
    project.parity("golden", "capture", ROW, expect=0)
    server.hooks["/server_info"] = lambda body, reply: reply.update(context_length=40)
    assert '`cases = ["prompts"]`' in run(project, expect=3)["reason"]
    run(project, expect=0, cases=["prompts"])


def test_a_server_that_stops_on_a_further_token_is_prompted_again(project, server):
    extra = project.oracle_ids(ROW)[0][2]
    server.eos_ids = [*server.eos_ids, extra]
    result = run(project, expect=0, reprompts=0)
    assert [each["judged"] for each in result["prompts"]] == [8, 8, 8]
    assert any(f"also stops on token {extra}" in label for label in result["labels"])


def test_a_server_that_stops_on_any_token_fails(project, server):
    server.eos_ids = range(257)
    assert "short-output" in problems(run(project, expect=1))


def as_text(project, server, shown, finish_reason="length"):
    """Answer in OpenAI's format with the golden's tokens, showing only the first few of each prompt's."""
    vocabulary = Vocabulary(server.folder / "tokenizer.json")
    golden = {each["text"]: [token for token, _ in each["output"]] for each in project.oracle(ROW)["prompts"]}

    def answer(route, body):
        if route == "/v1/models":
            return {"data": [{"id": NAME}]}
        ids = golden.get(body["prompt"], [])[:shown]
        content = [{"id": token, "bytes": list(vocabulary.bytes_of(token))} for token in ids]
        return {"choices": [{"text": "", "logprobs": {"content": content}, "finish_reason": finish_reason}]}

    server.answer = answer
    return {"engine": "openai", "logprobs": False}


def test_unknown_positions_are_counted_and_too_many_are_no_pass(project, server):
    result = run(project, expect=0, **as_text(project, server, 7))
    assert [each["judged"] for each in result["prompts"]] == [7, 7, 7]
    assert any("not judged" in label for label in result["labels"])
    result = run(project, expect=3, **as_text(project, server, 5))
    assert "9 of the 24 positions" in project.receipt(result["receipt"])["judgement"]["inconclusive"]
    run(project, expect=3, **as_text(project, server, 0))


def test_a_hidden_end_token_where_the_model_has_none_fails(project, server):
    assert "short-output" in problems(run(project, expect=1, **as_text(project, server, 7, "stop")))


def test_vllm_is_verified_only_by_the_files_that_it_loads(project, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "mistral")
    shutil.copyfile(folder / "model.safetensors", folder / "consolidated.safetensors")
    with (folder / "consolidated.safetensors").open("ab") as file:
        file.write(b"other weights")
    serve = [sys.executable, "-m", "tests.support.fake_server", "vllm", str(folder), "{port}"]
    result = run(project, expect=0, engine="vllm", serve=serve, env={"PYTHONPATH": str(CHECKOUT)})
    assert result["weights"] == "unverified" and "consolidated.safetensors" in identity(project, result)["artifacts"]


def test_one_misread_prompt_among_clean_ones_is_explained_as_prompt_tokens(with_cases):
    short = [each for each in with_cases.oracle(ROW)["prompts"] if each["case"] == "short"]
    misread = max(short[1:], key=lambda each: len(each["output"]))["prompt_ids"]
    act = f"""
for prompt, output in zip(request['prompts'], outputs):
    if prompt['ids'] == {misread}:
        for step in output['logprobs']:
            step[0][1] += 0.5
"""
    with_cases.set_target(ROW, "mine", cases=["short"], **scripted(with_cases, act))
    with_cases.parity("run", ROW, "--target", "mine", expect=1)
    explained = with_cases.parity("explain", ROW, "--target", "mine", "--json").json
    assert explained["causes"][0]["cause"] == "prompt-tokens"
