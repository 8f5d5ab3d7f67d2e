"""An engine that gives only IDs, with the reference at hand to score its text and without."""

import json
import shutil
from itertools import islice

import pytest

from parity.reference.cases.texts import varied_texts
from parity.store.ledger import receipts
from parity.store.records.codec import convert
from parity.store.records.receipt import Receipt
from testkit import planted
from testkit.models import END, save_tiny
from testkit.project import Project

PROMPTS, TOKENS = 24, 24
RUN = ("run", "tiny", "--target", "ids", "--only", "--json")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    project = Project.new(tmp_path_factory.mktemp("own-text") / "project")
    save_tiny(project.root / "weights")
    lines = [json.dumps({"text": text[-24:]}) for text in islice(varied_texts(), PROMPTS)]
    prompts = project.write("prompts.jsonl", "\n".join(lines))
    project.parity(
        "add", "tiny", "--model", project.root / "weights", "--prompts", prompts, "--tokens", TOKENS, expect=0
    )
    project.set_target("tiny", "ids", engine="file", path="ids.json", dtype="bfloat16")
    project.commit()
    return project


@pytest.fixture
def row(template, tmp_path):
    return template.copy(tmp_path / "project")


def dump(project, fault=None):
    prompts = [{"ids": each["prompt_ids"], "max_new_tokens": TOKENS} for each in project.oracle("tiny")["prompts"]]
    outputs = planted.Planted(project.root / "weights", "bfloat16", fault).generate(prompts, 1, [END])
    project.write("ids.json", json.dumps(ids := [each["ids"] for each in outputs]))
    return ids


def test_a_dump_is_judged_at_every_position_and_without_the_weights_is_inconclusive(row):
    ids = dump(row)
    result = row.parity(*RUN, expect=0).result
    assert [each["judged"] for each in result["prompts"]] == list(map(len, ids)) and ids != row.oracle_ids("tiny")
    assert "rope-theta" in {each["fault"] for each in result["would_catch"]} and "tokens" in result["sharper"]
    assert "IDs only" in result["labels"]
    assert result["sharper"] in row.parity(*RUN[:-1]).out

    shutil.rmtree(row.root / "weights")
    result = row.parity(*RUN, expect=3).result
    assert "--weights DIR" in result["inconclusive"] and set(result["cases"].values()) == {"not-run"}


def test_a_command_is_asked_once_for_each_prompt(row):
    script = f"""
import json, sys
sys.path[:0] = [{str(planted.__file__).rpartition("/")[0]!r}]
model = __import__("planted").Planted("weights", "bfloat16")
for line in sys.stdin:
    outputs = model.generate(**json.loads(line))
    print(len(outputs), file=open("asked", "a"), flush=True)
    print(json.dumps({{"outputs": [{{"ids": each["ids"]}} for each in outputs]}}), flush=True)
"""
    row.remove_target("tiny", "ids")
    command = [planted.command("")[0], "-c", script]
    row.set_target("tiny", "ids", engine="command", command=command, dtype="bfloat16", logprobs=False)
    result = row.parity(*RUN, expect=0).result
    assert any(each["divergences"] for each in result["prompts"])
    assert sum(map(int, row.read("asked").split())) == PROMPTS


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("theta:1.5", "rope-theta"),
        ("epsilon:3e-3", "norm-epsilon"),
        ("repetition:1.1", "sampler"),
        ("head:1:0", "unknown"),
    ],
)
def test_a_fault_fails_and_the_receipt_alone_names_it(row, fault, cause):
    dump(row, fault)
    assert {"choices", "fingerprint"} & {each["code"] for each in row.parity(*RUN, expect=1).result["problems"]}
    shutil.rmtree(row.root / "weights")
    assert row.parity("explain", "tiny", "--target", "ids", "--json").json["causes"][0]["cause"] == cause


def test_ingest_judges_the_stored_scores_with_no_model(row, template, tmp_path):
    other = template.copy(tmp_path / "other")
    shutil.rmtree(other.root / "weights")
    dump(row)
    honest = row.receipt(row.parity(*RUN, expect=0).result["receipt"])
    dump(row, "theta:1.5")
    faulty = row.receipt(row.parity(*RUN, expect=1).result["receipt"])

    def ingest(fields):
        stored = receipts.to_stored(convert({k: v for k, v in fields.items() if k != "id"}, Receipt, "a receipt"))
        return other.parity("ingest", other.write(f"../{stored.id}.json", stored.data))

    assert ingest(honest).status != 2
    for forged in ({"scores": faulty["scores"], "outputs": faulty["outputs"]}, {"scores": None}):
        assert "claims a pass that it does not show" in ingest(honest | forged).err


def test_an_error_in_scoring_is_no_pass_and_hides_no_failure(row, monkeypatch):
    def fail(*arguments):
        raise MemoryError("no room")

    monkeypatch.setattr("parity.reference.scoring.score", fail)
    row.write("ids.json", json.dumps(row.oracle_ids("tiny")))
    assert "could not score the engine's text (MemoryError: no room)" in row.parity(*RUN, expect=3).result["reason"]
    row.set_target("tiny", "ids", score=False)
    row.parity(*RUN, expect=0)

    row.set_target("tiny", "ids", score=True)
    dump(row, "head:1:0")
    assert "could not score" in row.parity(*RUN, expect=1).err


def test_varied_prompts_never_repeat():
    assert len(set(islice(varied_texts(), 3000))) == 3000
