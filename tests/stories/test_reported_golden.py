"""The row qwen3, whose golden is six published IDs, pinned to a small Qwen3 checkpoint."""

import hashlib
import json
import shutil

import pytest
from msgspec.structs import replace

from parity.errors import CannotRun
from parity.store.ledger import receipts
from parity.store.records.codec import digest
from parity.store.workspace import pins
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row
from testkit import planted
from testkit.models import END, VOCABULARY, save_tiny
from tests.support.team import Team

PROMPT = [84, 104, 101, 32, 99]
BUILT_IN = {"short", "kv-boundary", "isolation"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its folder, and the float32 log-probabilities of its first six steps, best first, from another implementation."""
    folder = save_tiny(tmp_path_factory.mktemp("qwen3"), "qwen3")
    [output] = planted.Planted(folder).generate([{"ids": PROMPT, "max_new_tokens": 6}], 50, [END])
    return folder, output["logprobs"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def row(shipped, model, cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    folder, steps = model
    for name, old in read_row(Workspace(shipped.root), "qwen3").model.files.items():
        shipped.replace("models/qwen3.toml", old, hashlib.sha256((folder / name).read_bytes()).hexdigest())
    golden = shipped.oracle("qwen3") | {"vocab_size": VOCABULARY, "eos_ids": [END], "texts": {}}
    golden["pin"] = digest(read_row(Workspace(shipped.root), "qwen3").model.files)
    golden["prompts"][0] |= {"prompt_ids": PROMPT, "tokenized": False, "output": [[s[0][0], None] for s in steps]}
    shipped.write("goldens/qwen3/oracle.json", json.dumps(golden))
    shutil.rmtree(shipped.root / "findings")
    report(shipped, steps, 5, 1)
    return shipped


def report(project, steps, position, rank):
    """Have the reported dump choose another token at one position, and return its margin."""
    ids = [step[rank if at == position else 0][0] for at, step in enumerate(steps)]
    project.write("specs/dumps/qwen3-vllm-cpp-cpu.json", json.dumps([ids]))
    return steps[position][0][1] - steps[position][rank][1]


def test_the_run_adds_the_built_in_cases_and_the_margin_and_commits_nothing(row, model):
    (folder, steps), before = model, row.files("goldens", "models", "specs")
    run = ("run", "qwen3", "--backend", "cpu", "--weights", folder)
    result = row.parity(*run, "--json", expect=0).result
    assert result["cases"] == dict.fromkeys({"published", *BUILT_IN}, "pass")
    assert "not committed" in str(result["labels"]) and result["uncommitted"]["gate"] == "calibrated"
    [margin] = result["margins"]
    assert (margin["target"], margin["position"], margin["actual"]) == ("vllm-cpp-cpu", 5, steps[5][1][0])
    assert margin["margin"] == pytest.approx(steps[5][0][1] - steps[5][1][1], abs=1e-4)

    again = row.parity(*run, expect=0)
    assert "capturing" not in again.err and "float32 margin of" in again.out and "kv-boundary pass" in again.out
    assert row.files("goldens", "models", "specs") == before


def test_a_fault_that_the_published_ids_miss_fails_and_is_named(row, model):
    row.set_target("qwen3", "own", engine="command", command=planted.command(model[0], "float32", "kv-boundary"))
    target = ("qwen3", "--target", "own", "--weights", model[0], "--json")
    result = row.parity("run", *target, expect=1).result
    assert (result["cases"]["published"], result["cases"]["kv-boundary"]) == ("pass", "fail") and result["finding"]
    assert row.parity("explain", *target).json["causes"][0]["cause"] == "kv-boundary"


def test_naming_every_case_leaves_out_the_built_in_ones_so_it_neither_passes_nor_closes(row, model, keys):
    team = Team(row.root, keys)
    team.git("init", "-q", "-b", "main")
    team.add_signer("owner")
    team.add_signer("reviewer")
    team.set_target("qwen3", "own", engine="command", command=planted.command(model[0], "float32", "kv-boundary"))
    team.commit()
    run = ("run", "qwen3", "--target", "own", "--weights", model[0], "--json")
    team.parity(*run, "--case", "published", expect=0)
    assert team.status("qwen3", "own") == "not-run"
    team.approve(team.diagnose(team.parity(*run, expect=1).result["finding"], "environment"))
    named = team.parity(*run, "--case", "published", expect=1).result
    assert (named["verdict"], named["partial"], named["closed"]) == ("pass", True, [])
    assert team.status("qwen3", "own") == "failing"


def offline(*arguments):
    raise CannotRun("the hub does not answer.")


def test_without_the_weights_only_a_target_that_names_its_cases_can_pass(row, model, monkeypatch):
    monkeypatch.setattr(pins, "_download", offline)
    row.set_target("qwen3", "own", engine="command", command=planted.command(model[0]))
    assert 'set `cases = ["published"]`' in row.parity("run", "qwen3", "--target", "own", expect=3).err
    row.set_target("qwen3", "own", cases=["published"])
    assert set(row.parity("run", "qwen3", "--target", "own", "--json", expect=0).result["cases"]) == {"published"}


def test_ingest_judges_the_built_in_cases_again(row, model, tmp_path, monkeypatch):
    run = ("run", "qwen3", "--backend", "cpu", "--weights", model[0], "--json")
    passed = receipts.find(Workspace(row.root), row.parity(*run, expect=0).result["receipt"]).receipt
    first, *others = passed.uncommitted.outputs
    outputs = [replace(first, ids=[first.ids[0] ^ 1, *first.ids[1:]]), *others]
    edited = replace(passed, uncommitted=replace(passed.uncommitted, outputs=outputs))
    for name, receipt in (("right", replace(passed, seconds=0)), ("wrong", edited)):
        (tmp_path / f"{name}.json").write_bytes(receipts.to_stored(receipt).data)
    assert "in its built-in cases, judged again" in row.parity("ingest", tmp_path / "wrong.json", expect=2).err
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "another cache"))
        patch.setattr(pins, "_download", offline)
        assert (
            "cannot be judged again here"
            in row.parity("ingest", tmp_path / "right.json", "--allow-known", expect=3).err
        )
    row.parity("ingest", tmp_path / "right.json", "--allow-known", expect=0)


def test_explain_says_whether_the_reported_failure_is_rounding(row, model):
    folder, steps = model
    closest = min(range(6), key=lambda at: steps[at][0][1] - steps[at][1][1])
    for position, rank, cause in ((closest, 1, "rounding"), (5, 40, "unknown")):
        margin = report(row, steps, position, rank)
        row.parity("run", "qwen3", "--target", "vllm-cpp-cpu", expect=1)
        found = row.parity("explain", "qwen3", "--target", "vllm-cpp-cpu", "--weights", folder, "--json").json
        first = found["causes"][0]
        assert first["cause"] == cause and f"{margin:.3g} nats above" in first["evidence"]
    assert "not rounding" in first["summary"]
