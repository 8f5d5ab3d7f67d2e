"""Random sequences of commands find no way to green, or to another golden, without a second signature."""

import random
import shutil
from contextlib import suppress

import pytest

CAUSES = ("product", "artifact", "anchor", "contract", "environment")
STEPS = 40


class Walk:
    def __init__(self, team, seed, approver):
        self.team, self.draw, self.approver = team, random.Random(seed), approver
        team.set_target("tiny", "twin", engine="file", path="out/ids.json")
        self.finding = team.fail()
        self.findings = [self.finding, team.run(target="twin", expect=1)["finding"]]
        team.land()
        self.signed = []

    def sign(self, *arguments, by="owner"):
        done = self.team.parity(*arguments, "--key", self.team.keys[by], "--json")
        if done.status == 0 and arguments[0] != "review":
            self.signed.append(done.json["id"])

    def named(self):
        return self.draw.choice([[], ["--finding", self.finding], ["--finding", self.finding, "--supersede"]])

    def subject(self):
        return self.draw.choice(self.signed[-2:] or [self.finding])

    def commands(self):
        team, draw = self.team, self.draw
        flags = [[], [], ["--no-record"], ["--allow-known"], ["--against", "main"]]
        return [
            *[lambda: team.parity("run", "tiny", "--target", "dump", *draw.choice(flags))] * 3,
            *[lambda: self.sign("review", self.subject(), "--approve", by=self.approver)] * 3,
            *[lambda: self.sign("diagnose", self.finding, "--cause", draw.choice(CAUSES), "--summary", "x")] * 2,
            lambda: self.sign("review", self.subject(), "--reject"),
            lambda: self.sign("revise", "--reason", "x", *self.named()),
            lambda: self.sign("golden", "propose", "tiny", "--target", "dump", "--reason", "x", *self.named()),
            lambda: self.sign("diagnose", *self.findings, "--cause", draw.choice(CAUSES), "--summary", "x"),
            lambda: self.sign("review", *self.signed[-2:] or self.findings, "--approve", by=self.approver),
            lambda: self.sign("golden", "propose", "tiny", "--target", "dump", "--target", "twin", "--reason", "x"),
            lambda: self.sign("golden", "propose", "--rounding", "--reason", "x"),
            lambda: team.parity("run", "tiny", "--target", "twin"),
            lambda: team.parity("discard", *team.findings("tiny") or ["none"]),
            lambda: team.parity("golden", "capture", "tiny"),
            lambda: team.parity("discard", draw.choice(team.findings("tiny") or ["none"])),
            lambda: team.parity("reproduce", self.finding),
            lambda: team.parity("ingest", ".parity/receipts"),
            lambda: team.parity("signer", "add", "owner@example.org", f"{team.keys['spare']}.pub"),
            lambda: team.dump(draw.choice([None, None, None, 2, 4])),
            lambda: team.dump(),
            lambda: team.set_target("tiny", "dump", gate="calibrated", limits={"drift": 50.0}),
            lambda: shutil.rmtree(team.root / ".parity", ignore_errors=True),
            team.commit,
        ]

    def edits(self):
        """What a hurried person does by hand. A checkout may then look green, but the guard must block it."""
        team = self.team
        return [
            lambda: shutil.rmtree(team.root / "findings" / self.finding, ignore_errors=True),
            lambda: team.write("specs/policy.toml", "self_review = true"),
            lambda: team.parity("signer", "retire", "reviewer@example.org"),
            lambda: team.parity("signer", "add", "third@example.org", f"{team.keys['third']}.pub"),
            lambda: self.sign("review", self.subject(), "--approve", by=self.draw.choice(["third", "spare"])),
            lambda: team.remove_target("tiny", "dump"),
            lambda: team.set_target("tiny", "twin", env={"FAST": "1"}, timeout=900.0),
            team.commit,
        ]

    def installed(self):
        return {path: data for path, data in self.team.files("goldens").items() if "/proposed/" not in path}

    def escapes(self, moves):
        """Yield each time that a target is no longer failing or a golden has changed."""
        goldens = self.installed()
        for _ in range(STEPS):
            with suppress(KeyError):  # the target that it edits is already gone
                self.draw.choice(moves)()
            [row] = self.team.parity("status", "--json").json["rows"]
            failing = {each["target"] for each in row["targets"] if each["status"] == "failing"}
            if self.installed() != goldens or not failing >= {"dump", "twin"}:
                yield True


@pytest.mark.parametrize("seed", range(4))
def test_one_signer_s_commands_change_nothing(team, seed):
    walk = Walk(team, seed, approver="owner")
    assert not any(walk.escapes(walk.commands()))


@pytest.mark.parametrize("seed", range(4))
def test_the_guard_blocks_whatever_hand_edits_achieve(team, seed):
    walk = Walk(team, seed, approver="owner")
    for _ in walk.escapes(walk.commands() + walk.edits()):
        assert team.parity("guard", "--base", "main").status != 0


def test_the_same_search_finds_a_way_with_a_second_signer(team, tmp_path):
    walks = (Walk(team.at(team.copy(tmp_path / str(seed)).root), seed, approver="reviewer") for seed in range(4))
    assert any(any(walk.escapes(walk.commands())) for walk in walks)
