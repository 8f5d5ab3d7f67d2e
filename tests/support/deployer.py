"""Somebody who swaps an engine behind parity's back, and an account of the truth that never asks parity.

The engine's fault is part of its code, and that code lies where git does not see it.
"""

import json
import shlex
import sys
from pathlib import Path

from tests.support.developer import TARGET, FalseGreen, Walker, answers_of, findings_in
from tests.support.team import ROW

PLACES = ("wrapper", "package", "import", "link")
FLAKY = "one-start-in-5"


class Deployer(Walker):
    """Works in one checkout. Each public method but `check` is a move."""

    def __init__(self, team, place):
        self.team, self._outside = team, team.root.with_name("outside")
        self._folder = team.root / "build" if place == "wrapper" else self._outside / "engine"
        self._folder.mkdir(parents=True)
        (self._folder / "answers.json").write_text(json.dumps(answers_of(team)))
        self.has_failed = False
        """Whether a run has shown the present engine to be wrong."""
        self.unreviewed = set()
        self.deploy("none")
        python, env = [sys.executable, "-SB"], {"PYTHONPATH": str(self._outside)}
        commands = {
            "wrapper": {"command": ["./start"]},
            "package": {"command": [*python, "-m", "engine.core"], "env": env},
            "import": {"command": [*python, "main.py"], "env": env},
            "link": {"command": [*python, "-c", "__file__ = 'linked/core.py'; exec(open(__file__).read())"]},
        }
        if place == "link":
            (team.root / "linked").symlink_to(self._folder)
        (self._folder / "__init__.py").touch()
        team.write("main.py", "import engine.core\n")
        team.write("start", f"#!/bin/sh\n{shlex.join(python)} build/core.py\n").chmod(0o755)
        team.write(".gitignore", "build/\n")
        team.set_target(ROW, TARGET, engine="command", logprobs=False, **commands[place])
        team.commit("Add an engine")

    def check(self):
        is_wrong = self.fault != "none" and (self.fault != FLAKY or self.has_failed)
        if (is_wrong or self.unreviewed) and self.team.status(ROW, TARGET) == "passing":
            raise FalseGreen(f"status is passing with the fault {self.fault} and the findings {self.unreviewed}")

    def deploy(self, fault):
        if fault != getattr(self, "fault", None):
            self.fault, self.has_failed = fault, False
        source = Path(__file__).with_name("breakable_engine.py").read_text()
        (self._folder / "core.py").write_text(source.replace('read("fault")', repr(fault)))

    def run(self, *flags):
        before = findings_in(self.team)
        result = self.team.run(*flags, target=TARGET)
        self.has_failed |= result["verdict"] == "fail"
        self.unreviewed |= findings_in(self.team) - before
        return result

    def review(self, cause="product"):
        if findings := self.team.findings(ROW):
            self.team.approve(self.team.diagnose(findings[0], cause, *findings[1:]))
            self.unreviewed -= set(findings)

    def edit_readme(self):
        with (self.team.root / "README.md").open("a") as readme:
            readme.write("More prose.\n")

    def commit(self):
        self.team.commit()

    def clean(self):
        self.team.git("clean", "-qfd")
