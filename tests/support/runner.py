"""A stand-in for a GitHub runner: it runs a job's shell steps with only the packages that the job installs."""

import os
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from parity.run.rows.init import render_workflow

_PIP = """#!/bin/sh
if [ "$2" = --no-deps ]; then echo "$3" > "$RUNNER_TEMP/requirement"
else shift; echo "$@" > "$RUNNER_TEMP/packages"; fi
"""
_PARITY = """#!{python}
import sys
sys.modules.update(dict.fromkeys({blocked!r}))
from parity.cli import main
main()
"""
# It knows of a pull request once it has opened one.
_GH = """#!/bin/sh
if [ "$2" = list ]; then grep -x -e "$4" "$(dirname "$0")/opened"; exit 0; fi
echo "$4" >> "$(dirname "$0")/opened"
"""


class Runner:
    def __init__(self, folder):
        self.bin, self.temp = Path(folder, "bin"), Path(folder, "temp")
        self.temp.mkdir(parents=True)
        self.bin.mkdir()
        (self.temp / "summary.md").touch()
        (self.bin / "opened").touch()
        self._program("pip", _PIP)
        self._program("gh", _GH)

    @property
    def summary(self):
        return (self.temp / "summary.md").read_text()

    @property
    def pull_requests(self):
        return (self.bin / "opened").read_text().split()

    @property
    def requirement(self):
        """What the job asked pip to install as parity."""
        return (self.temp / "requirement").read_text().strip()

    def job(self, checkout, workflow, name, requirement=".", **variables):
        """Run a job's shell steps until one fails, and return the last that ran."""
        for step in yaml.safe_load(render_workflow(workflow, "", requirement))["jobs"][name]["steps"]:
            if "run" not in step:
                continue
            done = self.step(checkout, step["run"], PARITY_REQUIREMENT=requirement, **variables)
            if done.returncode:
                break
            if step["name"].startswith("Install"):
                blocked = other_modules((self.temp / "packages").read_text().split())
                self._program("parity", _PARITY.format(python=sys.executable, blocked=blocked))
        return done

    def step(self, checkout, script, **variables):
        given = {"WORKSPACE": ".", "RUNNER_TEMP": self.temp, "GITHUB_STEP_SUMMARY": self.temp / "summary.md"}
        given |= {"GITHUB_ACTIONS": "true", "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}", **variables}
        environment = os.environ | {name: str(value) for name, value in given.items()}
        return subprocess.run(
            ["bash", "-ec", script], cwd=checkout.root, env=environment, capture_output=True, text=True
        )

    def _program(self, name, text):
        (self.bin / name).write_text(text)
        (self.bin / name).chmod(0o755)


def other_modules(packages):
    """Return the modules of this environment that pip would not have installed along with these packages."""
    installed, wanted = {"parity"}, list(packages)
    while wanted:
        if (name := canonicalize_name(wanted.pop())) not in installed:
            installed.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            wanted += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    owners = _module_owners().items()
    return [module for module, names in owners if not installed & set(map(canonicalize_name, names))]


_module_owners = cache(metadata.packages_distributions)
