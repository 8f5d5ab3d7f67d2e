"""Whoever does what the guard and `status` advise arrives at a change that may merge, and a row that runs."""

import re
import shlex
import shutil

import pytest

from parity.review.policy.rules import Rule
from testkit.models import save_tiny

PROMPTS, POLICY, DUMP = "specs/prompts/tiny/prompts.jsonl", "specs/policy.toml", "out/ids.json"
LOOSE = {"engine": "file", "path": DUMP, "dtype": "bfloat16", "limits": {"drift": 0.45}}
SIGNED = ("diagnose", "revise", "propose")
MOST_STEPS = 8


class Follower:
    """Pastes commands, filling in only their placeholders. The owner signs and the reviewer approves."""

    def __init__(self, team, cause="product", reviewer="reviewer"):
        self.team, self.cause, self.reviewer = team, cause, reviewer

    def paste(self, command):
        command = command.replace("--cause product", f"--cause {self.cause}").replace("CAUSE", self.cause)
        program, *words = shlex.split(command)
        if program == "git":
            return self.team.git(*words)
        if words[0] == "review":
            return self.team.signed(*words, "--approve", by=self.reviewer)
        if set(words[:2]) & set(SIGNED):
            return self.team.signed(*words)
        done = self.team.parity(*words)
        assert done.status in (0, 1), done.text

    def violations(self):
        return self.team.parity("guard", "--base", "main", "--json").json["violations"]

    def obey_guard(self):
        """Carry out the first violation's advice until there is none. Return the rules that were met."""
        met = set()
        for _ in range(MOST_STEPS):
            if not (violations := self.violations()):
                return met
            met |= {each["rule"] for each in violations}
            self.obey(violations[0])
        raise AssertionError(f"still blocked: {violations}")

    def obey(self, violation):
        message, path = violation["message"], self.team.root / violation["path"]
        commands = re.findall(r"`((?:parity|git) [^`]+)`", message)
        if "Delete this file" in message:
            path.unlink()
            self.paste(commands[-1])
            self.team.git("add", "-A")
        elif "Put the file itself here" in message:
            content = path.read_bytes()
            path.unlink()
            path.write_bytes(content)
        elif re.search(r"Commit (that edit|that file|the whole)", message):
            self.team.git("stash", "pop", "-q")
            self.team.commit()
        elif violation["rule"] == "new-finding":
            self.paste(f"parity review {self.paste(commands[-1])}")
        elif "git merge" in message:
            self.team.commit()
            self.team.git(*shlex.split(commands[0])[1:], "-X", "ours", "--no-edit")
        elif commands and commands[0].startswith("parity status"):
            self.paste(self.next_command())
        elif commands:
            self.paste(commands[0])
        else:
            assert "Undo it" in message, message
            self.team.git("checkout", "main", "--", violation["path"])

    def next_command(self):
        status = self.team.parity("status", "--json").json
        steps = [*status["groups"], *(step for row in status["rows"] for step in row["next"])]
        return steps[0]["command"] if steps else None

    def obey_status(self, mend):
        """Paste each next command. `mend` is the work that is left to a person, done when a step first asks for it."""
        for _ in range(MOST_STEPS):
            if (command := self.next_command()) is None:
                return
            if mend and command.startswith(("parity run", "parity revise")):
                mend = mend(self.team) and None
                command = self.next_command()
            self.paste(command)
        raise AssertionError(f"still open: {command}")

    def has_arrived(self):
        self.team.commit()
        assert self.violations() == [] and self.next_command() is None
        assert self.team.parity("run", "tiny", "--target", "cpu", "--only").status == 0
        return True


def add_prompt(team):
    team.write(PROMPTS, team.read(PROMPTS) + '{"text": "One more"}\n')


def repin(team):
    team.parity("pin", "tiny", "--model", save_tiny(team.root.with_name("next"), seed=1), expect=0)


def loosen(team):
    team.set_target("tiny", "dump", gate="calibrated", limits={"drift": 0.45})


def change_in_both(team):
    team.git("checkout", "-q", "main")
    team.set_target("tiny", "dump", batch_size=2)
    team.commit()
    team.git("checkout", "-q", "change")
    team.set_target("tiny", "dump", batch_size=4)


def rejected(team):
    loosen(team)
    team.reject(team.revise())


def revised_prompts(team):
    add_prompt(team)
    warned = team.parity("revise", "--reason", "x", "--key", team.keys["owner"], "--json", expect=0)
    team.approve(warned.json["id"])
    Follower(team).paste(*re.findall(r"`(parity [^`]+)`", warned.err))
    team.approve(*team.parity("status", "--json").json["waiting"])


def link(team):
    (team.root / PROMPTS).rename(copy := team.root / "prompts.jsonl")
    (team.root / PROMPTS).symlink_to(copy)


def landed_finding(team):
    finding = team.fail(wrong_at=3)
    team.land()
    return finding


def delete_record(team):
    shutil.rmtree(team.root / "findings" / landed_finding(team))


def loosen_under_a_finding(team):
    landed_finding(team)
    loosen(team)


def fix_left_out(team):
    team.approve(team.diagnose(landed_finding(team), "product"))
    team.dump()
    team.run(expect=0)
    team.git("stash", "push", "-q", "--", DUMP)


def receipt_left_out(team):
    team.dump(wrong_at=2)
    team.land()
    team.git("stash", "push", "-qu", "--", f"findings/{team.fail()}/receipts")


def self_approval(team):
    """The policy is approved and in force in this checkout, but has not landed."""
    team.write(POLICY, "self_review = true\n")
    team.approve(team.revise())
    loosen(team)
    team.approve(team.revise(), by="owner")


def unlanded_signer(team):
    team.add_signer("third")
    team.approve(team.revise())
    loosen(team)
    team.revise(by="third")


def closing_without_receipt(team):
    team.approve(team.diagnose(finding := landed_finding(team), "product"))
    team.dump()
    (team.root / f"findings/{finding}/receipts/{team.run(expect=0)['receipt']}.json").unlink()


def refreshed_anchor(team):
    team.set_target("tiny", "loose", **LOOSE)
    team.approve(team.propose("--target", "loose"))
    team.dump(wrong_at=3)
    team.land()
    team.approve(team.propose("--target", "loose"))


GUARDED = {
    "a prompt": (add_prompt, Rule.NEEDS_REVISION),
    "a prompt that was revised alone": (revised_prompts, None),
    "a pin": (repin, Rule.NEEDS_REVISION),
    "a limit": (loosen, Rule.NEEDS_APPROVAL),
    "a removed target": (lambda team: team.remove_target("tiny", "dump"), Rule.NEEDS_REVISION),
    "a signer": (lambda team: team.add_signer("third"), Rule.NEEDS_REVISION),
    "an edit on both sides": (change_in_both, Rule.NEEDS_REVISION),
    "a rejection": (rejected, Rule.REJECTED),
    "a link": (link, Rule.LINK),
    "a change with its own failure": (lambda team: team.fail(), Rule.NEW_FINDING),
    "a deleted record": (delete_record, Rule.RECORD_CHANGED),
    "a limit under a finding": (loosen_under_a_finding, Rule.OPEN_FINDING),
    "a fix that was left out": (fix_left_out, Rule.UNCOMMITTED_FIX),
    "a receipt that was left out": (receipt_left_out, Rule.MISSING_RECORD),
    "a self-approval": (self_approval, Rule.SELF_APPROVAL),
    "a signer who has not landed": (unlanded_signer, Rule.BAD_SIGNATURE),
    "a closing without its receipt": (closing_without_receipt, Rule.UNREVIEWED_CLOSING),
    "a refreshed anchor": (refreshed_anchor, Rule.GOLDEN_REFRESH),
}


@pytest.mark.parametrize("name", GUARDED)
def test_the_guard_s_advice_arrives(team, name):
    prepare, rule = GUARDED[name]
    prepare(team)
    follower = Follower(team, "contract" if prepare is loosen_under_a_finding else "product")
    met = follower.obey_guard()
    assert rule is None or rule in met
    follower.obey_status(lambda team: team.dump())
    assert follower.has_arrived()


def test_every_rule_s_advice_is_followed():
    only_an_administrator_or_a_first_change = {Rule.RECOVERY, Rule.FIRST_SIGNERS}
    assert {rule for _, rule in GUARDED.values()} >= set(Rule) - only_an_administrator_or_a_first_change


def moved_anchor(team, names):
    team.write("out/right.json", team.read(DUMP))
    team.set_target("tiny", "dump", path="out/right.json")
    team.approve(team.revise())
    for name in names:
        team.set_target("tiny", name, **LOOSE)
        team.approve(team.propose("--target", name))
    team.dump(wrong_at=3)
    team.land()
    return [team.run(target=name, expect=1)["finding"] for name in names]


def two_targets(team):
    team.set_target("tiny", "twin", engine="file", path=DUMP)
    landed_finding(team)
    team.run(target="twin", expect=1)


def loosen_both(team):
    for name in ("dump", "twin"):
        team.set_target("tiny", name, gate="calibrated", limits={"drift": 0.45})


def diagnosed_anchors(team):
    first, second = moved_anchor(team, ["a", "b"])
    team.diagnose(first, "anchor", second)


def target_gone(team):
    landed_finding(team)
    team.remove_target("tiny", "dump")


def pin_changed(team):
    landed_finding(team)
    repin(team)
    team.approve(team.propose())


FAILING = {
    "product": (landed_finding, "product", lambda team: team.dump()),
    "environment": (landed_finding, "environment", lambda team: team.dump()),
    "artifact": (landed_finding, "artifact", lambda team: team.dump()),
    "contract": (landed_finding, "contract", loosen),
    "anchor": (lambda team: moved_anchor(team, ["a"]), "anchor", None),
    "a rejected diagnosis": (
        lambda t: t.reject(t.diagnose(landed_finding(t), "anchor")),
        "product",
        lambda t: t.dump(),
    ),
    "a target that is gone": (target_gone, "product", None),
    "a pin that has changed": (pin_changed, "product", None),
    "a group's product": (two_targets, "product", lambda team: team.dump()),
    "a group's contract": (two_targets, "contract", loosen_both),
    "a group's rounding": (lambda team: moved_anchor(team, ["a", "b"]), "anchor", None),
    "a group's diagnosed anchors": (diagnosed_anchors, "anchor", None),
}


@pytest.mark.parametrize("name", FAILING)
def test_the_advice_of_status_arrives(team, name):
    prepare, cause, mend = FAILING[name]
    for target in ("cuda", "rocm", "cpu-bf16", "cuda-bf16", "rocm-bf16"):
        team.remove_target("tiny", target)
    team.commit()
    team.git("branch", "-f", "main", "HEAD")
    prepare(team)
    follower = Follower(team, cause)
    follower.obey_status(mend)
    assert follower.has_arrived()


@pytest.mark.parametrize("way", ["self_review", "a second signer"])
def test_a_sole_signer_arrives(project, team, way):
    alone = team.at(project.root)
    alone.set_target("tiny", "dump", engine="file", path=DUMP)
    alone.git("checkout", "-q", "-b", "change")
    alone.dump(wrong_at=2)
    alone.run(expect=1)
    assert "parity signer add WHO PUBLIC_KEY_FILE" in alone.parity("status").out
    alone.add_signer("owner")
    alone.land()
    advice = alone.parity("status").out
    assert "self_review = true" in advice and "parity signer add" in advice

    if way == "self_review":
        alone.write(POLICY, alone.read(POLICY) + "self_review = true\n")
    else:
        alone.add_signer("reviewer")
    Follower(alone, reviewer="owner").obey_guard()
    alone.land()
    follower = Follower(alone, reviewer="owner" if way == "self_review" else "reviewer")
    follower.obey_status(lambda team: team.dump())
    assert follower.has_arrived()


def test_a_sole_signer_approves_nothing_else_alone(project, team):
    alone = team.at(project.root)
    alone.add_signer("owner")
    alone.commit()
    alone.write(POLICY, "self_review = true\n")
    alone.set_target("tiny", "cpu", gate="calibrated")
    assert "only one signer" in alone.approve(alone.revise(), by="owner", expect=2)


def test_a_contributor_without_a_key_is_told_whom_to_ask(team, tmp_path):
    ask = "push your branch and ask a signer to sign on it: owner@example.org, reviewer@example.org"
    loosen(team)
    assert ask in team.parity("guard", "--base", "main", expect=1).out
    assert ask in team.parity("revise", "--reason", "x", expect=2).err
    assert ask in team.revise(by="spare", expect=2)
    team.commit()

    signer = team.clone(tmp_path / "signer")
    signer.git("branch", "main", "origin/main")
    Follower(signer).obey_guard()
    assert Follower(signer).has_arrived()

    team.set_target("tiny", "twin", engine="file", path=DUMP)
    team.dump(wrong_at=2)
    team.run(target="twin", expect=1)
    assert ask in team.parity("status").out
