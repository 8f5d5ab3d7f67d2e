from testkit.models import save_tiny


def test_a_failure_is_new_then_known_or_changed(team):
    team.dump(wrong_at=2)
    first, again = team.run(expect=1), team.run(expect=1)
    team.dump(wrong_at=2, by=2)
    other = team.run(expect=1)
    assert [each["failure"] for each in (first, again, other)] == ["new", "known", "changed"]
    assert first["finding"] == again["finding"] != other["finding"]
    assert sorted(team.findings("tiny")) == sorted([first["finding"], other["finding"]])


def test_a_green_run_leaves_the_row_failing(team):
    finding = team.fail()
    team.dump()
    result = team.run(expect=1)
    assert (result["verdict"], result["row_status"], result["finding"]) == ("pass", "failing", finding)


def test_allow_known_lets_only_an_unchanged_failure_through(team):
    team.dump(wrong_at=2)
    team.run("--allow-known", "--no-record", expect=1)
    team.fail(wrong_at=2)
    out = team.parity("run", "--all", "--target", "dump", "--allow-known", expect=0).out
    assert out.startswith("FAIL") and "known failure" in out and team.status("tiny") == "failing"
    (ids := team.oracle_ids("tiny"))[1][0] ^= 1
    team.dump(wrong_at=2, ids=ids)
    team.run("--allow-known", expect=1)


def test_only_an_uncommitted_finding_can_be_discarded(team):
    finding = team.fail()
    team.git("add", "-A")
    team.parity("discard", finding, expect=0)
    assert team.findings("tiny") == [] and "findings/" not in team.git("status", "--porcelain")
    assert team.fail() == finding
    team.commit()
    assert "is committed" in team.parity("discard", finding, expect=2).err
    team.git("rm", "-rq", f"findings/{finding}")
    assert team.findings("tiny") == [finding]


def test_a_reproduction_is_recorded_with_who_ran_it(team):
    team.git("config", "user.email", "third@example.org")
    finding = team.fail(wrong_at=2)
    outcomes = []
    for position in (2, 3, None):
        team.dump(position)
        outcomes.append(team.parity("reproduce", finding, "--json", expect=1).json["outcome"])
    assert outcomes == ["same", "different", "passed"]
    assert "run again by third@example.org" in team.parity("review", team.diagnose(finding, "product")).out


def test_evidence_must_come_from_the_same_target_pin_and_artifacts(team, tmp_path):
    other_target = team.run(expect=0)["receipt"]
    failed = team.run("--weights", save_tiny(tmp_path / "other", seed=1), target="cpu", expect=1)
    finding, good = failed["finding"], team.run(target="cpu", expect=1)["receipt"]

    assert "another target" in team.diagnose(finding, "product", "--evidence", good, other_target, expect=2)
    assert "other artifacts" in team.diagnose(finding, "product", "--evidence", failed["receipt"], expect=2)
    team.diagnose(finding, "artifact", "--evidence", failed["receipt"], good, "--context", other_target)
    team.parity("pin", "tiny", "--model", tmp_path / "other", expect=0)
    assert "old pin" in team.diagnose(finding, "artifact", "--evidence", good, expect=2)


def test_a_product_fault_closes_only_if_the_product_changed(team, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    with monkeypatch.context() as patch:
        patch.setattr(LlamaMLP, "forward", lambda self, x: x)
        finding = team.run(target="cpu", expect=1)["finding"]
    team.approve(team.diagnose(finding, "product"))
    team.commit()
    assert "those that failed" in team.parity("run", "tiny", "--target", "cpu", expect=1).out
    team.write("engine.c", "mended")
    assert team.run(target="cpu", expect=0)["closed"] == [finding]


def test_a_new_build_that_still_fails_needs_a_new_diagnosis(team):
    finding = team.reviewed("product")
    team.write("engine.c", "an attempt")
    team.run(expect=1)
    team.dump()
    team.run(expect=1)
    team.approve(team.diagnose(finding, "product"))
    team.run(expect=0)


def test_a_pass_from_before_the_approval_closes_nothing(team, tmp_path):
    finding = team.fail()
    team.dump()
    team.run("--export", tmp_path / "out", expect=1)
    team.approve(team.diagnose(finding, "product"))
    assert "came before the approval" in team.parity("ingest", tmp_path / "out", expect=1).out


def test_a_run_against_an_unapproved_edit_closes_nothing(team):
    finding = team.reviewed("contract", wrong_at=3)
    team.set_target("tiny", "dump", gate="calibrated", limits={"drift": 0.45})
    assert team.run(expect=1)["verdict"] == "pass"
    revision = team.revise("--finding", finding)
    team.run(expect=1)
    shown = team.parity("review", revision, expect=0).out
    assert "CHANGE OF CONTRACT" in shown and "limits.drift: (not set) -> 0.45" in shown
    team.approve(revision)
    assert team.run(expect=0)["closed"] == [finding]


def test_a_failure_that_comes_back_opens_a_new_finding(team):
    finding = team.reviewed("product")
    team.dump()
    team.run(expect=0)
    assert team.fail() != finding and team.status("tiny") == "failing"


def test_a_retired_finding_is_no_pass_and_returns_with_its_target(team):
    finding = team.fail()
    team.land()
    team.remove_target("tiny", "dump")
    team.approve(team.revise("--finding", finding))
    assert team.status("tiny") == "not-run" and "closed as retired" in team.parity("status", "tiny").out
    team.land()
    team.set_target("tiny", "dump", engine="file", path="out/ids.json")
    assert team.findings("tiny") == [finding]


def test_a_new_pin_supersedes_a_finding_without_a_pass(team, tmp_path):
    finding = team.fail()
    team.land()
    team.parity("pin", "tiny", "--model", save_tiny(tmp_path / "next", seed=1), expect=0)
    team.approve(team.propose("--finding", finding))
    assert team.findings("tiny") == [] and team.status("tiny") != "passing"
    assert team.guard() == []


def test_self_review_must_be_approved_and_is_always_said(team):
    team.write("specs/policy.toml", "self_review = true\n")
    revision = team.revise()
    team.approve(revision, by="owner", expect=2)
    team.approve(revision)
    team.land()
    team.approve(team.diagnose(team.fail(), "product"), by="owner")
    team.dump()
    assert "self-reviewed" in team.parity("run", "tiny", "--target", "dump", expect=0).out
    assert "self-reviewed" in team.parity("status").out
    assert team.guard() == []
