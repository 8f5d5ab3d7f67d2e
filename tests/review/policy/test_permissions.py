"""What each diagnosed cause lets a revision change, and what a reviewer must be told."""

import json

import pytest

from parity.review.log.events import write_event
from parity.store.records.codec import FORMAT, now
from parity.store.records.review import Closing, StoredEvent
from parity.store.workspace.root import Workspace
from tests.support.kernels import add_tasks

LOOSE = {"gate": "calibrated", "limits": {"drift": 0.45}}
ORACLE, ANCHOR = "goldens/tiny/oracle.json", "goldens/tiny/anchors/dump/cpu.json"
CANDIDATE = "specs/kernels/hgemm/candidate.py"


def inflate_noise(team):
    team.write(ORACLE, json.dumps(team.oracle("tiny") | {"noise": {"float32": 9.0, "bfloat16": 9.0}}))


WEAKER = {
    "the oracle's noise": inflate_noise,
    "the anchor removed": lambda t: t.git("rm", "-q", ANCHOR),
    "the failing prompt": lambda t: t.replace("specs/prompts/tiny/prompts.jsonl", "France", "Spain"),
    "the cases": lambda t: t.set_target("tiny", "dump", cases=["prompts"]),
    "another platform's anchor": lambda t: t.set_target("tiny", "dump", platform="other"),
}


@pytest.fixture(scope="module")
def anchored_template(team_template, tmp_path_factory):
    team = team_template.at(team_template.copy(tmp_path_factory.mktemp("anchored") / "team").root)
    team.approve(team.propose("--target", "dump"))
    team.write(ANCHOR.replace("cpu", "other"), team.read(ANCHOR))
    team.approve(team.revise())
    team.land()
    return team


@pytest.fixture
def anchored(anchored_template, tmp_path):
    """`team`, where the target has anchors for the platforms `cpu` and `other`."""
    return anchored_template.at(anchored_template.copy(tmp_path / "team").root)


@pytest.mark.parametrize("edit", WEAKER)
def test_superseding_a_product_fault_weakens_no_gate(anchored, edit):
    finding = anchored.reviewed("product")
    anchored.land()
    WEAKER[edit](anchored)
    anchored.approve(anchored.revise("--finding", finding, "--supersede"))
    assert anchored.guard() == ["open-finding"] and anchored.findings("tiny") == [finding]


def test_a_second_revision_cannot_loosen_what_a_product_fault_was_superseded_under(team):
    finding = team.reviewed("product")
    team.land()
    team.set_target("tiny", "dump", batch_size=2)
    team.approve(team.revise("--finding", finding, "--supersede"))
    team.commit()
    team.set_target("tiny", "dump", **LOOSE)
    team.approve(team.revise())
    assert team.guard() == ["open-finding"]


def test_the_cause_anchor_frees_only_the_anchor_that_failed(anchored):
    finding = anchored.reviewed("anchor")
    anchored.land()
    other = json.loads(anchored.read(ANCHOR))
    other["prompts"][1]["output"][0][0] ^= 1
    anchored.write(ANCHOR.replace("cpu", "other"), json.dumps(other))
    anchored.approve(anchored.revise("--finding", finding))
    assert anchored.guard() == ["golden-refresh"]


def fail_a_kernel(team, monkeypatch):
    add_tasks(team, monkeypatch, "hgemm")
    team.write(CANDIDATE, "def run(out, a, b):\n    raise RuntimeError\n")
    return team.parity("run", "hgemm", "--backend", "cpu", "--json", expect=1).result["finding"]


def test_a_run_with_no_verdict_is_not_recorded_as_a_pass(team, monkeypatch):
    finding = fail_a_kernel(team, monkeypatch)
    before = team.files("findings")
    team.write(CANDIDATE, "def run(out, a, b):\n    raise NotImplementedError\n")
    team.git("commit", "-q", "--amend", "--no-edit", CANDIDATE)  # a stub fails if git has held a real candidate
    assert "gave no verdict" in team.parity("reproduce", finding, expect=3).err
    assert team.files("findings") == before


def test_the_cause_contract_does_not_free_a_kernel_s_reference(team, monkeypatch):
    finding = fail_a_kernel(team, monkeypatch)
    team.approve(team.diagnose(finding, "contract"))
    team.land()
    team.write(path := "specs/kernels/hgemm/reference.py", team.read(path) + "\nCHANGED = True\n")
    team.approve(team.revise("--finding", finding))
    assert team.guard() == ["open-finding"]


def test_only_a_row_s_first_oracle_is_free(team):
    oracle = team.oracle("tiny")
    team.git("rm", "-q", ORACLE)
    team.approve(team.revise())
    team.land()
    oracle["prompts"][0]["output"][2][0] ^= 1
    team.write(ORACLE, json.dumps(oracle))
    assert team.guard() == ["needs-revision"]
    team.approve(team.revise())
    assert team.guard() == []


def test_a_closing_that_was_overtaken_may_land_and_excuses_nothing(team):
    finding = team.reviewed("product")
    team.land()
    team.git("checkout", "-qb", "nightly")
    team.write("engine.c", "still wrong")
    team.run(expect=1)
    team.land("nightly")
    team.git("checkout", "-q", "change")
    team.dump()
    team.run(expect=0)
    team.commit()
    team.git("merge", "-q", "--no-edit", "main")
    assert team.findings("tiny") == [finding]
    team.land()

    team.set_target("tiny", "dump", **LOOSE)
    team.approve(team.revise())
    assert team.guard() == ["open-finding"]


def test_an_approval_that_landed_without_its_edit_closes_nothing(team):
    finding = team.reviewed("product", wrong_at=3)
    team.set_target("tiny", "dump", **LOOSE)
    team.approve(team.revise())
    team.git("checkout", "main", "--", "models")
    team.land()
    team.set_target("tiny", "dump", **LOOSE)
    team.write("engine.c", "no mend")
    team.commit()
    passed = team.run(expect=1)
    team.git("checkout", "main", "--", "models")

    receipt = team.receipt(passed["receipt"])
    stored = f"receipts/{receipt['id']}.json"
    team.write(f"findings/{finding}/{stored}", team.read(f".parity/{stored}"))
    closing = Closing(finding, receipt["approvals"][0], receipt["id"], format=FORMAT, created=now())
    write_event(Workspace(team.root), StoredEvent.of(finding, closing))
    assert team.guard() == ["unreviewed-closing"]


def test_a_reviewer_sees_the_target_that_takes_a_retired_one_s_place(team):
    finding = team.fail()
    team.land()
    team.replace("models/tiny.toml", "[targets.dump]", "[targets.renamed]")
    team.set_target("tiny", "renamed", **LOOSE)
    shown = team.parity("review", team.revise("--finding", finding)).out
    assert "tiny/renamed was added" in shown and "limits.drift: (not set) -> 0.45" in shown


def test_a_reviewer_is_warned_of_an_anchor_that_fails_the_oracle_s_gate(team):
    ids = team.oracle_ids("tiny")
    ids[0][2] = (ids[0][2] + 1) % 256  # a token that the oracle does not list
    team.dump(ids=ids)
    shown = team.parity("review", team.propose("--target", "dump")).out
    assert "warning: these IDs fail the oracle's gate" in shown
    assert "nats or more; away from the oracle" in shown
