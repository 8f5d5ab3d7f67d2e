import json
import sqlite3
from contextlib import closing

import pytest


def test_history_shows_how_a_divergence_moved(team):
    for position in (2, 5, None):
        team.dump(position)
        team.run("--no-record")
    lines = team.parity("history", "tiny", expect=0).out.splitlines()
    assert "0@2" in lines[1] and "0@5 (was 2)" in lines[2] and "0 matches (was 5)" in lines[3]
    runs = team.parity("history", "tiny", "--json", "--limit", 2).json["runs"]
    assert [run["first_divergences"] for run in runs] == [{"0": 5}, {}]
    assert "unknown row" in team.parity("history", "tin", expect=2).err


def test_compare_names_what_differs(team):
    first = team.run(expect=0)["receipt"]
    team.dump(wrong_at=4)
    second = team.run("--no-record", expect=1)["receipt"]
    compared = team.parity("compare", first[:8], second, "--json", expect=0).json
    assert {"dump", "verdict", "dirty"} <= {each["name"] for each in compared["differences"]}
    assert [(each["prompt"], each["position"]) for each in compared["outputs"]] == [(0, 4)]
    assert "prompt 0: position 4" in team.parity("compare", first, second).out
    assert "bit for bit" in team.parity("compare", first, first).out


def test_show_takes_a_receipt_or_a_finding(team):
    finding = team.fail(wrong_at=3)
    assert "position 3" in team.parity("show", finding, expect=0).out
    assert "no receipt starts with" in team.parity("show", "0" * 12, expect=2).err
    assert "not a receipt's ID" in team.parity("show", "*", expect=2).err


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"garbage" * 999)])
def test_the_ledger_is_rebuilt_from_the_receipts(team, damage):
    team.fail(wrong_at=3)
    before = team.parity("history", "tiny", "--json").json
    damage(path := team.root / ".parity/ledger.db")
    assert team.parity("history", "tiny", "--json").json == before
    with closing(sqlite3.connect(path)) as database:
        joined = "SELECT verdict, position FROM receipts JOIN divergences ON receipt = id"
        assert database.execute(joined).fetchall() == [("fail", 3)]


def test_an_edited_receipt_is_no_pass(team):
    receipt = team.run(expect=0)["receipt"]
    team.replace(f".parity/receipts/{receipt}.json", '"target": "dump"', '"target": "rocm"')
    (team.root / ".parity/ledger.db").unlink()
    assert team.status("tiny") == "not-run"
    assert "was edited" in team.parity("show", receipt, expect=2).err


@pytest.fixture
def elsewhere(team, tmp_path):
    return team.at(team.copy(tmp_path / "elsewhere").root)


def test_an_ingested_pass_counts_and_an_ingested_failure_opens_a_finding(team, elsewhere, tmp_path):
    elsewhere.run("--export", tmp_path / "out", target="cpu", expect=0)
    team.parity("ingest", tmp_path / "out", expect=0)
    assert team.status("tiny", "cpu") == "passing"

    elsewhere.dump(wrong_at=1)
    finding = elsewhere.run("--export", tmp_path / "out", expect=1)["finding"]
    for _ in range(2):
        team.parity("ingest", *(tmp_path / "out/fail").iterdir(), expect=1)
    assert team.findings("tiny") == [finding]
    assert len(team.parity("history", "tiny", "--json").json["runs"]) == 2


def test_a_pass_for_another_gate_is_ingested_as_stale(team, elsewhere, tmp_path):
    elsewhere.set_target("tiny", "dump", limits={"drift": 9.0})
    elsewhere.run("--export", tmp_path / "out", expect=0)
    team.parity("ingest", tmp_path / "out")
    assert team.status("tiny") == "stale"


def forged_pass(receipt):
    receipt["judgement"].pop("problems")
    return receipt | {"verdict": "pass", "exit_status": 0, "failed_tries": 0}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda receipt: receipt | {"verdict": "pass"}, "does not follow"),
        (forged_pass, "judged again"),
        (lambda receipt: forged_pass(receipt) | {"outputs": []}, "no output"),
        (lambda receipt: forged_pass(receipt) | {"backend": "rocm"}, "not the target"),
        (lambda receipt: receipt | {"row": "other"}, "unknown row"),
        (lambda receipt: [receipt], "not a receipt"),
    ],
)
def test_a_receipt_that_does_not_hold_is_refused_with_the_rest(team, elsewhere, edit, cause):
    good = elsewhere.root / f".parity/receipts/{elsewhere.run(expect=0)['receipt']}.json"
    elsewhere.dump(wrong_at=1)
    failed = json.loads(elsewhere.read(f".parity/receipts/{elsewhere.run(expect=1)['receipt']}.json"))
    bad = elsewhere.write("bad.json", json.dumps(edit(failed)))
    assert cause in team.parity("ingest", good, bad, expect=2).err
    assert team.status("tiny") == "not-run"
