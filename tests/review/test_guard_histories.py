"""The guard in the shapes that git histories really take."""

import pytest

ANCHOR = "goldens/tiny/anchors/dump/cpu.json"


def set_limit(team, drift, target="dump"):
    team.set_target("tiny", target, limits={"drift": drift})


def on_main(team, work):
    """Somebody else lands a change while this branch is open."""
    team.commit()
    branch = team.git("branch", "--show-current")
    team.git("checkout", "-q", "main")
    outcome = work()
    team.commit()
    team.git("checkout", "-q", branch)
    return outcome


def test_an_old_branch_is_not_blamed_for_what_landed_since(team):
    on_main(team, lambda: (set_limit(team, 1.0), team.approve(team.revise()), team.fail()))
    assert team.guard() == []


def test_an_old_branch_cannot_dodge_a_finding(team):
    set_limit(team, 1.0)
    team.approve(team.revise())
    assert team.guard() == []
    on_main(team, team.fail)
    assert team.guard() == ["open-finding"]


def test_an_old_branch_cannot_use_a_key_that_was_retired_since(team):
    set_limit(team, 1.0)
    team.approve(team.revise())
    on_main(team, lambda: (team.parity("signer", "retire", "reviewer@example.org"), team.approve(team.revise())))
    assert team.guard() == ["bad-signature", "needs-approval"]


def test_a_rebase_keeps_an_approval_beside_another_target_s_change(team):
    set_limit(team, 1.0)
    team.approve(team.revise())
    on_main(team, lambda: (set_limit(team, 2.0, "cpu"), team.approve(team.revise())))
    team.git("rebase", "-q", "main")
    assert team.guard() == []


@pytest.mark.parametrize("approved", [True, False])
def test_a_squash_merge_is_checked_against_the_commit_before_the_push(team, approved):
    finding = team.reviewed("contract", wrong_at=3)
    team.commit()
    team.set_target("tiny", "dump", gate="calibrated", limits={"drift": 0.45})
    revision = team.revise("--finding", finding)
    if approved:
        team.approve(revision)
    team.run(expect=0 if approved else 1)
    team.commit()
    team.git("checkout", "-q", "main")
    team.git("merge", "--squash", "change")
    team.commit()
    assert team.guard("HEAD^") == ([] if approved else ["needs-approval"])


def test_a_revert_keeps_the_records_and_needs_its_own_revision(team):
    set_limit(team, 1.0)
    team.approve(team.revise())
    team.land()
    team.git("revert", "--no-edit", "HEAD")
    assert team.guard() == ["needs-revision", "record-changed"]
    team.git("checkout", "main", "--", "findings")
    team.approve(team.revise("--base", "main"))
    assert team.guard() == []


def test_two_branches_with_the_same_failure_merge_into_one_finding(team):
    finding = team.fail()
    assert on_main(team, team.fail) == finding
    team.git("merge", "--no-edit", "main")
    assert team.findings("tiny") == [finding] and team.guard() == []
    team.approve(team.diagnose(finding, "product"))
    team.dump()
    team.run(expect=0)
    assert team.guard() == []


def test_an_approval_is_not_replayed_for_france_italy_france(team):
    def move_anchor(wrong_at):
        team.dump(wrong_at)
        finding = team.run(expect=1)["finding"]
        team.approve(team.diagnose(finding, "anchor"))
        team.approve(revision := team.propose("--target", "dump", "--finding", finding))
        team.run(expect=0)
        team.land()
        return revision, team.read(ANCHOR)

    team.set_target("tiny", "dump", dtype="bfloat16", limits={"drift": 0.45})
    team.approve(team.revise())
    team.approve(team.propose("--target", "dump"))
    team.land()
    france = team.read(ANCHOR)
    to_italy, italy = move_anchor(wrong_at=5)

    team.write(ANCHOR, france)
    assert team.guard() == ["needs-revision"]
    team.write(ANCHOR, italy)
    assert move_anchor(wrong_at=None)[1] == france

    assert "an approval works once" in team.approve(to_italy, expect=2)
    team.write(ANCHOR, italy)
    assert "an approval works once" in team.parity("guard", "--base", "main", expect=1).out


def test_a_rotated_key_keeps_its_history_and_signs_no_more(team):
    team.reviewed("product")
    team.dump()
    team.run(expect=0)
    team.land()
    team.parity("signer", "retire", "reviewer@example.org", expect=0)
    team.add_signer("reviewer", key="spare")
    team.approve(team.revise())
    team.land()

    assert team.status("tiny") == "passing"
    set_limit(team, 1.0)
    revision = team.revise()
    assert "is retired" in team.approve(revision, expect=2)
    team.approve(revision, by="spare")
    assert team.guard() == []


def test_a_recovery_is_blocked_and_then_shown_for_good(team):
    recover = ("signer", "recover", "reviewer@example.org", f"{team.keys['spare']}.pub", "--reason", "Lost laptop")
    team.parity(*recover, "--key", team.keys["owner"], expect=0)
    assert "recovery" in team.guard()
    team.git("branch", "-f", "main", team.commit())
    assert "key recovery" in team.parity("status").out
    set_limit(team, 1.0)
    team.approve(team.revise(), by="spare")
    assert team.guard() == []


def test_a_crlf_checkout_changes_nothing(team, tmp_path):
    finding = team.reviewed("product")
    team.commit()
    team.git("clone", "-q", "-c", "core.autocrlf=true", team.root, tmp_path / "windows")
    clone = team.at(tmp_path / "windows")
    assert all(b"\r\n" in data for data in clone.files(f"findings/{finding}").values())
    clone.dump()
    assert clone.run(expect=0)["closed"] == [finding]
    assert clone.guard("origin/main") == []
    set_limit(clone, 1.0)
    assert clone.guard("origin/main") == ["needs-revision"]


def test_a_workspace_in_a_subfolder(team, tmp_path, monkeypatch):
    top = team.at(tmp_path / "engine")
    nested = team.at(team.copy(top.root / "my checks/é").root)
    (nested.root / ".git").rename(tmp_path / "unused")
    top.git("init", "-qb", "main")
    top.commit()
    top.git("checkout", "-qb", "change")
    nested.reviewed("product")
    nested.dump()
    nested.run(expect=0)
    nested.land()
    set_limit(nested, 1.0)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    assert (
        "file=my checks/é/models/tiny.toml" in top.parity("-C", "my checks/é", "guard", "--base", "main", expect=1).out
    )


def test_a_shallow_clone_is_refused_until_it_is_deepened(team, tmp_path):
    team.git("clone", "-q", "--depth=1", team.root.as_uri(), tmp_path / "shallow")
    clone = team.at(tmp_path / "shallow")
    assert "git fetch --unshallow" in clone.parity("guard", "--base", "HEAD", expect=2).err
    clone.git("fetch", "-q", "--unshallow")
    assert clone.guard("HEAD") == []
