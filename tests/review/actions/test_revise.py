"""Honest work in an awkward order meets no dead end, and each next step works as it is printed."""

import shlex

import pytest
from msgspec.structs import replace

from parity.store.ledger import receipts
from parity.store.workspace.root import Workspace
from testkit.models import save_tiny

LOOSE = {"gate": "calibrated", "limits": {"drift": 0.45}}


@pytest.fixture(scope="module")
def next_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("next"), seed=1)


def step(team, finding):
    [row] = team.parity("status", "tiny", "--json").json["rows"]
    return next(each["command"] for each in row["next"] if each["finding"] == finding)


def paste(team, finding):
    """Sign what `parity status` says comes next."""
    return team.signed(*shlex.split(step(team, finding))[1:])


def waiting(team):
    return team.parity("status", "--json").json["waiting"]


def fail_elsewhere(team, meanwhile):
    """A finding lands from a branch of its own, after main has taken a reviewed change that knew nothing of it."""
    team.git("checkout", "-qb", "nightly")
    finding = team.fail()
    team.commit()
    team.git("checkout", "-q", "change")
    meanwhile()
    team.land()
    team.git("merge", "-q", "--no-edit", "nightly")
    team.land()
    return finding


def test_a_second_try_after_a_rejection_starts_from_the_trunk_s_value(team):
    team.set_target("tiny", "cpu", limits={"drift": 1.0})
    team.reject(team.revise())
    team.commit()
    team.set_target("tiny", "cpu", limits={"drift": 0.5})
    revision = team.revise()
    assert "limits.drift: (not set) -> 0.5" in team.parity("review", revision).out
    team.approve(revision)
    assert team.guard() == []


def test_one_revision_covers_committed_and_uncommitted_edits(team):
    team.set_target("tiny", "cpu", batch_size=2)
    team.commit()
    team.set_target("tiny", "cuda", batch_size=2)
    team.approve(team.revise())
    assert team.guard() == []


def test_a_corrected_limit_closes_its_finding_before_it_is_committed(team):
    finding = team.reviewed("contract", wrong_at=3)
    team.land()
    team.set_target("tiny", "dump", gate="calibrated", limits={"drift": 99.0})
    team.commit()
    team.set_target("tiny", "dump", **LOOSE)
    team.approve(team.revise("--finding", finding))
    assert team.run(expect=0)["closed"] == [finding] and team.guard() == []


def test_a_value_that_the_base_changed_too_asks_for_a_merge(team):
    team.git("checkout", "-qb", "other")
    team.set_target("tiny", "cpu", batch_size=2)
    team.approve(team.revise())
    team.land("other")
    team.git("checkout", "-q", "change")
    team.set_target("tiny", "cpu", timeout=5.0)
    team.approve(team.revise())
    assert "git merge main" in team.parity("guard", "--base", "main", expect=1).out


def test_a_change_that_landed_before_a_finding_does_not_keep_it_open(team):
    def meanwhile():
        team.set_target("tiny", "dump", batch_size=2)
        team.approve(team.revise())

    finding = fail_elsewhere(team, meanwhile)
    team.approve(team.diagnose(finding, "product"))
    team.dump()
    assert team.run(expect=0)["closed"] == [finding] and team.guard() == []
    team.land()
    team.set_target("tiny", "dump", batch_size=3)
    team.approve(team.revise())
    team.land()
    assert team.findings("tiny") == []


def test_a_finding_from_an_old_pin_is_superseded_by_its_next_step(team, next_model):
    def meanwhile():
        team.parity("pin", "tiny", "--model", next_model, expect=0)
        team.approve(team.propose())

    team.approve(paste(team, fail_elsewhere(team, meanwhile)))
    assert team.findings("tiny") == [] and team.guard() == []


def test_a_target_s_second_finding_is_retired_by_its_next_step(team):
    first, second = team.fail(2), team.fail(3)
    team.land()
    team.remove_target("tiny", "dump")
    for finding in (first, second):
        team.approve(paste(team, finding))
    assert team.findings("tiny") == [] and team.guard() == []


def test_one_correction_is_the_next_step_of_both_findings(team):
    first, second = team.reviewed("contract", 2), team.reviewed("contract", 3)
    team.set_target("tiny", "dump", **LOOSE)
    revision = team.revise("--finding", first)
    assert f"also bears on the open finding {second}" in team.parity("review", revision).out
    team.approve(revision)
    assert step(team, second) == "parity run tiny --target dump"


@pytest.mark.parametrize("cause", [None, "artifact"])
def test_a_new_pin_its_oracle_and_an_anchor_travel_in_one_branch(team, next_model, cause):
    finding = team.reviewed(cause) if cause else team.fail()
    team.land()
    team.parity("pin", "tiny", "--model", next_model, expect=0)
    team.approve(team.revise("--finding", finding))
    named = ["--finding", finding] if cause else []
    team.approve(team.propose(*named))
    team.dump()
    team.approve(team.propose("--target", "dump", *named))
    team.run(expect=0)
    assert team.guard() == []


def test_a_failure_after_two_revisions_is_in_the_way_of_neither(team):
    for size in (2, 3):
        team.set_target("tiny", "dump", batch_size=size)
        team.approve(team.revise())
        team.commit()
    team.reviewed("product")
    assert team.guard() == []


def test_a_timeout_is_a_limit(team):
    finding = team.reviewed("contract")
    team.land()
    team.set_target("tiny", "dump", timeout=1200.0)
    team.approve(team.revise("--finding", finding))
    assert team.guard() == []


def test_a_mend_in_the_target_itself_is_told_to_supersede(team):
    finding = team.reviewed("product")
    team.land()
    team.set_target("tiny", "dump", path="mended.json")
    team.approve(team.revise("--finding", finding))
    assert "--supersede" in team.parity("guard", "--base", "main", expect=1).out
    assert "--supersede" in team.parity("status").out
    team.approve(team.revise("--finding", finding, "--supersede"))
    assert team.findings("tiny") == [] and team.guard() == []


def test_a_new_target_that_was_mended_in_a_later_commit_can_supersede(team):
    team.write("wrong.json", "[[1], [2], [3]]")
    team.set_target("tiny", "new", engine="file", path="wrong.json")
    team.approve(team.diagnose(finding := team.run(target="new", expect=1)["finding"], "product"))
    team.commit()
    team.set_target("tiny", "new", path="out/ids.json")
    team.commit()
    team.approve(team.revise("--finding", finding, "--supersede"))
    assert team.findings("tiny") == [] and team.guard() == []


def test_status_forgets_a_revision_that_no_longer_applies(team):
    team.set_target("tiny", "cpu", batch_size=2)
    abandoned = team.revise()
    team.git("checkout", "main", "--", "models")
    assert waiting(team) == [] and "holds none of these changes" in team.parity("review", abandoned).out

    team.dump(wrong_at=2)
    first = team.propose("--target", "dump")
    team.dump()
    second = team.propose("--target", "dump")
    assert sorted(waiting(team)) == sorted([first, second])
    team.approve(second)
    assert waiting(team) == [] and team.files("goldens/tiny/proposed") == {}


def test_an_unreadable_row_hides_no_revision(team):
    team.set_target("tiny", "cpu", batch_size=2)
    revision = team.revise()
    team.write("models/tiny.toml", "[model")
    assert waiting(team) == [revision]


def test_the_same_build_failing_on_a_second_platform_joins_and_voids_nothing(team):
    finding = team.reviewed("product")
    receipt = receipts.find(Workspace(team.root), team.run(expect=1)["receipt"]).receipt
    elsewhere = receipts.to_stored(replace(receipt, identity=replace(receipt.identity, platform="other")))
    team.parity("ingest", team.write(".parity/elsewhere.json", elsewhere.data), expect=1)
    assert f"findings/{finding}/receipts/{elsewhere.id}.json" in team.files("findings")
    assert step(team, finding) == "parity run tiny --target dump"


def test_a_new_model_is_not_measured_by_the_old_one_s_oracle(team, next_model):
    team.approve(team.propose("--target", "dump"))
    team.parity("pin", "tiny", "--model", next_model, expect=0)
    shown = team.parity("review", team.propose(), "--approve", "--key", team.keys["reviewer"], expect=0).out
    assert "away from the oracle" not in shown and "removed goldens/tiny/anchors/dump/cpu.json" in shown


def test_pin_and_the_signer_commands_print_json(team):
    assert team.parity("pin", "tiny", "--json", expect=0).json["changed"] == []
    assert team.parity("signer", "retire", "reviewer@example.org", "--json", expect=0).json["retired"]
    assert team.signed("signer", "recover", "reviewer@example.org", f"{team.keys['spare']}.pub", "--reason", "Lost")
