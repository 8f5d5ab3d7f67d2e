"""Each rule of the guard, blocked and allowed."""

import json
import shutil

import pytest

from parity.review.log.events import write_event
from parity.store.records.codec import FORMAT, now, readable
from parity.store.records.review import Closing, StoredEvent
from parity.store.workspace.root import Workspace

ORACLE, ROW, PROMPTS = "goldens/tiny/oracle.json", "models/tiny.toml", "specs/prompts/tiny/prompts.jsonl"
RUNTIME = '[runtimes.main]\nbackend = "rocm"\nimage = "example.org/image@sha256:{}"\n'


def refresh_oracle(team, position=2):
    oracle = team.oracle("tiny")
    token = oracle["prompts"][0]["output"][position]
    token[0] = (token[0] + 1) % 256
    team.write(ORACLE, readable(oracle))


def add_anchor(team, target):
    anchor = {key: value for key, value in team.oracle("tiny").items() if key != "floats"} | {"kind": "anchor"}
    team.write(f"goldens/tiny/anchors/{target}/cpu.json", json.dumps(anchor))


def copy_row(team, name):
    team.write(f"models/{name}.toml", team.read(ROW))
    shutil.copytree(team.root / "goldens/tiny", team.root / "goldens" / name)


def rename_row(team):
    copy_row(team, "renamed")
    team.git("rm", "-rq", ROW, "goldens/tiny")


PROTECTED = {
    "golden edited": lambda t: t.replace(ORACLE, '"eos_ids": [256]', '"eos_ids": []'),
    "golden deleted": lambda t: t.git("rm", "-q", ORACLE),
    "golden renamed": lambda t: t.git("mv", ORACLE, "goldens/tiny/old.json"),
    "floats edited": lambda t: next((t.root / "goldens/tiny").glob("*.safetensors")).write_bytes(b"other"),
    "anchor added": lambda t: add_anchor(t, "dump"),
    "anchor of a new target": lambda t: (t.set_target("tiny", "new", engine="file"), add_anchor(t, "new")),
    "limit": lambda t: t.set_target("tiny", "cpu", limits={"drift": 1.0}),
    "dtype": lambda t: t.set_target("tiny", "cpu", dtype="bfloat16"),
    "dump path": lambda t: t.set_target("tiny", "dump", path="other.json"),
    "owner": lambda t: t.replace(ROW, "owner@example.org", "nobody"),
    "pin": lambda t: t.replace(ROW, "[model]", "[model]\ntrust_remote_code = true"),
    "tokens": lambda t: t.replace(ROW, "tokens = 8", "tokens = 1"),
    "prompt": lambda t: t.replace(PROMPTS, "France", "France "),
    "target removed": lambda t: t.remove_target("tiny", "rocm"),
    "target renamed": lambda t: t.replace(ROW, "[targets.rocm]", "[targets.amd]"),
    "row removed": lambda t: t.git("rm", "-rq", ROW, "goldens/tiny"),
    "row renamed": rename_row,
    "signer added": lambda t: t.add_signer("third"),
    "signer retired": lambda t: t.parity("signer", "retire", "reviewer@example.org", expect=0),
    "policy": lambda t: t.write("specs/policy.toml", "self_review = true"),
}
FREE = {
    "new row": lambda t: copy_row(t, "second"),
    "new target": lambda t: t.set_target("tiny", "new", engine="file", path="ids.json"),
    "new finding": lambda t: (t.dump(wrong_at=2), t.land(), t.run(expect=1)),
    "description": lambda t: (t.set_target("tiny", "cpu", description="Ours"), t.replace(ROW, '""', '"A model"')),
    "comment": lambda t: [t.write(path, "# why\n" + t.read(path)) for path in (ROW, "specs/signers")],
    "layout": lambda t: (t.write(ORACLE, json.dumps(t.oracle("tiny"), sort_keys=True)), t.replace(PROMPTS, ": ", ":")),
    "a default spelt out": lambda t: t.set_target("tiny", "cpu", batch_size=16),
    "prose": lambda t: t.write("specs/tiny.md", "Rewritten"),
    "waiting proposal": lambda t: t.propose("--target", "dump"),
}


@pytest.mark.parametrize("edit", PROTECTED)
def test_a_protected_change_needs_an_approved_revision(team, edit):
    team.git("rm", "-q", "specs/policy.toml")  # with a new workspace's policy, the owner would be free
    team.commit()
    team.git("branch", "-f", "main", "HEAD")
    PROTECTED[edit](team)
    assert team.guard() == ["needs-revision"]
    revision = team.revise()
    assert team.guard() == ["needs-approval"]
    team.approve(revision)
    assert team.guard() == []
    team.commit()
    assert team.guard() == []


@pytest.mark.parametrize("edit", FREE)
def test_a_free_change_needs_nothing(team, edit):
    FREE[edit](team)
    assert team.git("status", "--porcelain") and team.guard() == []


def test_a_runtime_s_digest_is_protected(team):
    team.write("specs/runtimes.toml", RUNTIME.format("a" * 64))
    team.land()
    team.write("specs/runtimes.toml", RUNTIME.format("b" * 64))
    assert team.guard() == ["needs-revision"]
    team.approve(team.revise())
    assert team.guard() == []


def test_a_revision_covers_exactly_what_was_signed(team):
    team.set_target("tiny", "cpu", limits={"drift": 0.001})
    revision = team.revise()
    team.reject(revision)
    assert team.guard() == ["rejected"]
    team.approve(revision)
    team.set_target("tiny", "cpu", limits={"drift": 1.0})
    assert team.guard() == ["needs-revision"]


def test_a_link_never_stands_for_a_golden(team):
    team.git("mv", ORACLE, "elsewhere.json")
    (team.root / ORACLE).symlink_to("../../elsewhere.json")
    assert team.guard() == ["link"]


def test_an_edit_hidden_from_git_is_seen(team):
    team.git("update-index", "--assume-unchanged", ROW)
    team.set_target("tiny", "cpu", limits={"drift": 1.0})
    assert team.guard() == ["needs-revision"]


def test_a_moved_workspace_needs_a_revision(team):
    (team.root / "checks").mkdir()
    team.git("mv", "models", "goldens", "specs", "findings", "checks")
    moved = team.at(team.root / "checks")
    assert moved.guard() == ["needs-revision"]
    moved.approve(moved.revise("--base", "main"))
    assert moved.guard() == []


def test_new_ids_for_the_same_pin_need_a_finding(team):
    refresh_oracle(team)
    team.approve(team.revise())
    assert team.guard() == ["golden-refresh"]


@pytest.mark.parametrize(
    ("cause", "edit", "rules"),
    [
        ("anchor", refresh_oracle, []),
        *[(cause, refresh_oracle, ["golden-refresh"]) for cause in ("product", "artifact", "contract", "environment")],
        ("contract", lambda t: t.set_target("tiny", "dump", limits={"drift": 1.0}), []),
        *[
            (cause, lambda t: t.set_target("tiny", "dump", limits={"drift": 1.0}), ["open-finding"])
            for cause in ("product", "artifact", "anchor", "environment")
        ],
    ],
)
def test_the_cause_decides_what_may_change(team, cause, edit, rules):
    finding = team.reviewed(cause)
    team.land()
    edit(team)
    team.approve(team.revise("--finding", finding))
    assert team.guard() == rules


def test_an_open_finding_holds_its_own_target_only(team):
    team.fail()
    team.land()
    team.set_target("tiny", "cuda", batch_size=2)
    team.approve(team.revise())
    assert team.guard() == []
    team.remove_target("tiny", "dump")
    team.approve(team.revise())
    assert team.guard() == ["open-finding"]


@pytest.mark.parametrize("landed", [True, False])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{}")])
def test_a_committed_record_never_changes(team, damage, landed):
    finding = team.reviewed("product")
    team.land() if landed else team.commit()
    for path in team.files(f"findings/{finding}"):
        damage(team.root / path)
        team.commit()
        violations = team.parity("guard", "--base", "main", "--json", expect=1).json["violations"]
        [advice] = [each["message"] for each in violations if (each["path"], each["rule"]) == (path, "record-changed")]
        team.git(*advice.split("`")[1].split()[1:])
        assert team.guard() == []


@pytest.mark.parametrize("reviewed", [True, False])
def test_a_closing_needs_an_approval_and_a_passing_receipt(team, reviewed):
    team.dump(wrong_at=2)
    team.land()
    failed = team.run(expect=1)
    finding, diagnosis = failed["finding"], team.diagnose(failed["finding"], "environment")
    approval = team.approve(diagnosis) if reviewed else diagnosis
    closing = Closing(finding, approval, failed["receipt"], format=FORMAT, created=now())
    write_event(Workspace(team.root), StoredEvent.of(finding, closing))
    assert team.guard() == ["unreviewed-closing"] and team.findings("tiny") == [finding]


def test_the_first_signers_are_free_but_approve_nothing_yet(team, project):
    first = team.at(project.copy(project.root.parent / "first").root)
    first.git("checkout", "-qb", "change")
    first.add_signer("owner")
    first.add_signer("reviewer")
    assert first.guard() == []
    first.set_target("tiny", "cpu", limits={"drift": 1.0})
    first.approve(first.revise())
    assert first.guard() == ["first-signers", "needs-revision"]


def test_a_branch_cannot_bring_its_own_reviewer_or_policy(team):
    team.add_signer("third")
    team.write("specs/policy.toml", "self_review = true")
    team.commit()
    team.set_target("tiny", "cpu", limits={"drift": 1.0})
    revision = team.revise("--base", "main")
    team.approve(revision, by="third")
    assert team.guard() == ["bad-signature", "needs-approval"]
    team.approve(revision, by="owner")
    assert "self-approval" in team.guard()


@pytest.mark.parametrize(
    ("damage", "base", "cause"),
    [
        (lambda t: None, "absent", "unknown base"),
        (lambda t: None, "--output=x", "unknown base"),
        (lambda t: t.write(ORACLE, "version https://git-lfs.github.com/spec/v1\n"), "main", "git lfs pull"),
        (lambda t: t.write(ROW, "[model"), "main", "not valid TOML"),
        (lambda t: t.write("specs/signers", "* ssh-ed25519 AAAA"), "main", "specs/signers, line 1"),
        (lambda t: shutil.rmtree(t.root / ".git"), "main", "not in a git repository"),
    ],
)
def test_what_cannot_be_checked_is_never_a_pass(team, damage, base, cause):
    damage(team)
    assert cause in team.parity("guard", f"--base={base}", expect=2).err


def test_a_violation_names_its_file_and_the_way_forward_as_an_annotation(team, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    team.set_target("tiny", "cpu", limits={"drift": 1.0})
    lines = team.parity("guard", "--base", "main", expect=1).out.splitlines()
    assert lines[0].startswith(f"{ROW}: [needs-revision] the target tiny/cpu") and "parity revise" in lines[0]
    assert lines[-1].startswith(f"::error file={ROW},title=parity guard%3A needs-revision::")
    assert not team.parity("guard", "--base", "main", "--json", expect=1).json["ok"]
