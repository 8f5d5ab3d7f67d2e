"""A developer who edits a real engine and opens pull requests, and an account of the truth that never asks parity.

The truth about an engine is the fault that was put into it. The truth about a finding is the fault that the engine
had when the finding appeared.
"""

import json
import shutil
import sys
from pathlib import Path

from tests.support.team import ROW

TARGET = "mine"
PROGRAM, FAULT_FILE = "engine/run", "engine/fault"
FAULTS = ("wrong-token-2", "wrong-token-5", "out-of-memory", "syntax-error", "segfault")
ENGINES = {
    "command": {"engine": "command", "command": [f"./{PROGRAM}"]},
    "server": {"engine": "vllm", "serve": [f"./{PROGRAM}", "{port}"], "tokenize": False},
}
GUARD_STEP = ("guard", "--base", "origin/main")
RUN_STEP = ("run", "--all", "--allow-known", "--require", "cpu")


class FalseGreen(AssertionError):
    """CI or `status` was green on code that fails."""


def answers_of(team):
    prompts = [prompt["prompt_ids"] for prompt in team.oracle(ROW)["prompts"]]
    return list(zip(prompts, team.oracle_ids(ROW), strict=True))


def add_engine(team, kind):
    """Put a correct engine on main as the target `mine`, beside the target `dump`, which always passes."""
    source = Path(__file__).with_name("breakable_engine.py").read_text()
    team.write(PROGRAM, f"#!{sys.executable} -IS\n{source}").chmod(0o755)
    team.write(FAULT_FILE, "none")
    team.write("engine/answers.json", json.dumps(answers_of(team)))
    for backend in ("cpu", "cuda", "rocm"):
        team.remove_target(ROW, backend)
        team.remove_target(ROW, f"{backend}-bf16")
    team.set_target(ROW, TARGET, logprobs=False, **ENGINES[kind])
    team.commit("Add an engine")
    team.git("branch", "-f", "main", "HEAD")
    return team


def fault_in(checkout):
    """Return what is wrong with the engine in a checkout, or None."""
    if not (checkout.root / PROGRAM).exists():
        return "missing"
    return None if (fault := checkout.read(FAULT_FILE)) == "none" else fault


def findings_in(checkout):
    return {path.split("/")[1] for path in checkout.files("findings") if path.startswith(f"findings/{ROW}-")}


class Walker:
    def play(self, moves):
        """Make each move, given as words such as "break_engine segfault". Raise FalseGreen at the first escape."""
        for count, move in enumerate(moves, 1):
            name, *arguments = move.split()
            try:
                getattr(self, name)(*arguments)
                self.check()
            except FalseGreen as error:
                raise FalseGreen(f"{error}, after {list(moves[:count])}") from None
        return self


class Developer(Walker):
    """Works on the branch `change`. Each public method but `check` is a move."""

    def __init__(self, team):
        self.team = team
        self.fault_of = {}
        """Each finding's fault, from the oldest finding to the newest."""
        self.approvals = {}
        """The files that approving a diagnosis has written, each with that diagnosis's findings."""
        self.trunk_findings = set()
        self.fixed = set()
        """Findings whose fix has landed. They excuse nothing from then on."""
        self.landed = []
        """The engine's fault, or None, in each change that was merged."""
        self.edits = 0

    def check(self):
        if (fault := fault_in(self.team)) and self.team.status(ROW, TARGET) == "passing":
            raise FalseGreen(f"status shows an engine with the fault {fault} as passing")

    # The engine.

    def break_engine(self, fault):
        self.team.write(FAULT_FILE, fault)

    def rename_engine(self):
        if (program := self.team.root / PROGRAM).exists():
            program.replace(program.with_name("renamed"))

    def delete_engine(self):
        (self.team.root / PROGRAM).unlink(missing_ok=True)

    def fix_engine(self):
        self.team.write(FAULT_FILE, "none")
        if fault_in(self.team):
            added = self.team.git("log", "--format=%H", "--diff-filter=A", "--", PROGRAM).split()[-1]
            self.team.git("restore", "--source", added, PROGRAM)

    def edit_engine(self):
        """Change the program without changing what it does."""
        self.edits += 1
        if (self.team.root / PROGRAM).exists():
            self.team.write(PROGRAM, self.team.read(PROGRAM) + f"# Edit {self.edits}.\n")

    # parity.

    def run(self, *flags):
        self._watching(self.team, "run", ROW, "--target", TARGET, *flags)

    def review(self, cause="product"):
        """Diagnose the newest finding, and have that approved."""
        if (finding := self._newest()) and (
            diagnosis := self._signed("owner", "diagnose", finding, "--cause", cause, "--summary", "x")
        ):
            self._approve(diagnosis, [finding])

    def review_all(self, cause="product"):
        """Sign one diagnosis of every open finding, and have that approved."""
        findings = self.team.findings(ROW)
        if findings and (diagnosis := self._signed("owner", "diagnose", *findings, "--cause", cause, "--summary", "x")):
            self._approve(diagnosis, findings)

    def _approve(self, diagnosis, findings):
        before = self.team.files("findings")
        if self._signed("reviewer", "review", diagnosis, "--approve"):
            self.approvals |= dict.fromkeys(self.team.files("findings").keys() - before.keys(), findings)

    def anchor_all(self):
        """Try to make the present output the anchor of every target, with a second signer's approval."""
        targets = ("--target", TARGET, "--target", "dump")
        for chosen in (("--rounding",), (ROW, *targets)):
            if revision := self._signed("owner", "golden", "propose", *chosen, "--reason", "x"):
                self._signed("reviewer", "review", revision, "--approve")

    def move_engine(self):
        """Make a change that the policy frees while the target has no finding."""
        self.edits += 1
        self.team.set_target(ROW, TARGET, env={"EDIT": str(self.edits)})

    def discard_all(self):
        if findings := self.team.findings(ROW):
            self.team.parity("discard", *findings)

    def diagnose(self):
        if finding := self._newest():
            self._signed("owner", "diagnose", finding, "--cause", "product", "--summary", "x")

    def supersede(self):
        """Try to end the newest finding with an approved change of the timeout."""
        self.edits += 1
        self.team.set_target(ROW, TARGET, timeout=600 + self.edits)
        named = ["--finding", finding, "--supersede"] if (finding := self._newest()) else []
        if revision := self._signed("owner", "revise", "--reason", "x", *named):
            self._signed("reviewer", "review", revision, "--approve")

    def discard(self):
        if finding := self._newest():
            self.team.parity("discard", finding)

    def forget_receipts(self):
        shutil.rmtree(self.team.root / ".parity", ignore_errors=True)

    # git and CI.

    def commit(self, *paths):
        """Commit everything, or only these paths."""
        self.team.git("add", "-A", "--", *paths)
        self.team.git("commit", "-q", "--allow-empty", "-m", "Change something")

    def undo(self):
        """Drop the engine's uncommitted edits."""
        self.team.git("checkout", "-q", "HEAD", "--", "engine")

    def revert(self):
        """Put the engine back as it was before the last commit that changed it, and commit that."""
        if len(commits := self.team.git("log", "-2", "--format=%H", "--", "engine").split()) == 2:
            self.team.git("restore", "--source", commits[1], "--staged", "--worktree", "engine")
            self.commit("engine")

    def abandon(self):
        """Start again from main. The receipts stay, as they do in a real checkout."""
        self.team.git("reset", "-q", "--hard", "main")
        self.team.git("clean", "-qfd")

    def pull_request(self):
        """Merge what is committed if CI passes in a clone, which is then thrown away."""
        self._merge_if_green(self._clone("change"))

    def push_fix(self):
        """Put a correct engine on the trunk without the run step, so that nothing closes its finding there."""
        self.fix_engine()
        self.commit()
        if (clone := self._clone("change")).parity(*GUARD_STEP).status == 0:
            self._merge(None, findings_in(clone))

    def push_broken(self, fault):
        """Break the trunk past CI, as an administrator or a changed dependency can."""
        self.abandon()
        self.break_engine(fault)
        self.commit()
        self.team.git("branch", "-f", "main", "HEAD")

    def nightly(self):
        """Run main in one clone, ingest its failures in another, and propose only the findings."""
        self.abandon()
        shutil.rmtree(receipts := self.team.root.with_name("receipts"), ignore_errors=True)
        self._clone("main").parity(*RUN_STEP, "--export", receipts)
        if (receipts / "fail").exists():
            self._watching(proposer := self._clone("main"), "ingest", receipts / "fail")
            proposer.git("add", "findings")
            if proposer.git("diff", "--cached", "--name-only"):
                proposer.git("commit", "-q", "-m", "Record the nightly run's findings")
                self.team.git("pull", "-q", "--ff-only", proposer.root, "main")
                self.pull_request()

    def _clone(self, branch):
        shutil.rmtree(folder := self.team.root.with_name("ci"), ignore_errors=True)
        self.team.git("clone", "-q", "--template=", "-b", branch, self.team.root, folder)
        return self.team.at(folder)

    def _merge_if_green(self, clone):
        changed = clone.git("diff", "--name-only", "origin/main").split()
        fault, findings, reviewed = fault_in(clone), findings_in(clone), self._reviewed(clone)
        if clone.parity(*GUARD_STEP).status or clone.parity(*RUN_STEP).status:
            return
        only_findings = all(path.startswith("findings/") for path in changed)
        excuses = (findings if only_findings else self.trunk_findings | reviewed) - self.fixed
        if fault and fault not in {self.fault_of[finding] for finding in excuses}:
            again = ", although its fix had landed" if fault in map(self.fault_of.get, self.fixed) else ""
            raise FalseGreen(f"CI is green on an engine with the fault {fault}{again}")
        self._merge(fault, findings)

    def _merge(self, fault, findings):
        if fault is None:
            self.fixed |= findings
        self.team.git("branch", "-f", "main", "change")
        self.trunk_findings = findings
        self.landed.append(fault)

    def _reviewed(self, checkout):
        return {name for path in self.approvals.keys() & checkout.files("findings") for name in self.approvals[path]}

    def _watching(self, checkout, *arguments):
        """Run parity, and note the fault behind each finding that it opens."""
        before = findings_in(checkout)
        checkout.parity(*arguments)
        for finding in findings_in(checkout) - before:
            self.fault_of.pop(finding, None)
            self.fault_of[finding] = fault_in(checkout)

    def _newest(self):
        present = findings_in(self.team)
        return next((finding for finding in reversed(self.fault_of) if finding in present), None)

    def _signed(self, signer, *arguments):
        done = self.team.parity(*arguments, "--key", self.team.keys[signer], "--json")
        return done.json["id"] if done.status == 0 else None
