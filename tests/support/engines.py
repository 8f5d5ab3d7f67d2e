"""Running a target of the row `tiny`, and looking at what its processes left behind."""

import json
import os
import sys
from pathlib import Path

from parity.store.workspace.oracles import read_oracle
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row
from parity.store.workspace.suites import read_suite
from tests.support.team import ROW

SCRIPTED = Path(__file__).with_name("scripted_engine.py")


def run(project, *flags, expect, row=ROW, **target):
    """Set fields of the target `mine`, run it, and give its result."""
    project.set_target(row, "mine", **target)
    return project.parity("run", row, "--target", "mine", "--no-record", "--json", *flags, expect=expect).result


def problems(result):
    """The first message for each code."""
    return {problem["code"]: problem["message"] for problem in reversed(result["problems"])}


def identity(project, result):
    return json.loads(project.parity("show", result["receipt"], "--json").out)["identity"]


def scripted(project, before_reply="", at_exit=""):
    """The fields of a target that replays the oracle. See scripted_engine.py."""
    workspace = Workspace(project.root)
    row = read_row(workspace, ROW)
    oracle = read_oracle(workspace, ROW, row, read_suite(workspace, row))
    answers = []
    for prompt, span in zip(oracle.golden.prompts, oracle.spans, strict=True):
        steps = zip(oracle.top_ids[span].tolist(), oracle.top_logprobs[span].tolist(), strict=True)
        logprobs = [list(zip(*step, strict=True)) for step in steps]
        answers.append({"prompt": prompt.prompt_ids, "ids": prompt.ids, "logprobs": logprobs})
    project.write("answers.json", json.dumps(answers))
    project.write(".git/info/exclude", "pids\nrequests\n")
    return {"engine": "command", "command": [sys.executable, "-S", str(SCRIPTED), before_reply, at_exit]}


def noted(project, name):
    return [json.loads(line) for line in project.read(name).splitlines()]


def survivors(project):
    """The noted processes that still exist, as zombies too."""

    def exists(pid):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        return True

    return list(filter(exists, noted(project, "pids")))
