"""Write the fixture of c2f7112 with that release. It is a test fixture: its signers and keys are throw-away.

    git worktree add ../released c2f7112
    PYTHONPATH=../released python tests/compatibility/write_later_fixture.py

It adds to the fixture of ab06714 what only the later release stores: a flaky target's counts, abridged receipts, a
shared diagnosis, a closing with its fix, and a golden with fingerprints. The archive holds only the files that differ.
"""

import json
import platform
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import scenarios
from write_fixture import check_public

import parity
from testkit.project import CHECKOUT, Project
from tests.conftest import pytest_configure

RELEASE = "c2f7112"
ENGINE = """import json, os, sys
from safetensors.numpy import load_file

folder, plan = "goldens/later/", json.load(open(".parity/plan.json"))
prompts = json.load(open(folder + "oracle.json"))["prompts"]
floats = load_file(folder + next(name for name in os.listdir(folder) if name.endswith(".safetensors")))
answers, line = [], 0
for prompt in prompts:
    rows = range(line, line + len(prompt["output"]))
    top = [list(zip(floats["top_ids"][at].tolist(), floats["top_logprobs"][at].tolist())) for at in rows]
    top = [[(token, value - plan["drift"] * rank) for rank, (token, value) in enumerate(step)] for step in top]
    answers.append((prompt["prompt_ids"], {"ids": [step[0][0] for step in top], "logprobs": top}))
    line = rows.stop
for request in map(json.loads, sys.stdin):
    outputs = [next(answer for ids, answer in answers if ids == each["ids"]) for each in request["prompts"]]
    print(json.dumps({"outputs": outputs}), flush=True)
"""


def write_history(workspace):
    workspace.git("checkout", "-q", "-B", "later", "main")
    workspace.parity("add", "later", "--model", "weights", "--prompts", "prompts.txt", "--tokens", 24, expect=0)
    workspace.write("replay.py", ENGINE)
    for name in scenarios.LATER_TARGETS:
        workspace.set_target("later", name, engine="command", command=["python", "replay.py"])
    workspace.commit("Add a row")
    ids = {name: workspace.run_later(name, drift=0.01)["finding"] for name in scenarios.LATER_TARGETS}
    for drift in (0, 0.01, 0):
        workspace.run_later("flaky", drift)
    workspace.approve(workspace.diagnose(ids["abridged"], "product", ids["fixed"]))
    workspace.write("replay.py", ENGINE + "# Fixed.\n")
    assert workspace.run_later("fixed", drift=0)["closed"]
    workspace.commit("Record three findings, and close one")
    return ids


def main():
    assert Project(CHECKOUT).git("rev-parse", "HEAD").startswith(RELEASE), f"PYTHONPATH must name {RELEASE}"
    pytest_configure()
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        private = [name, str(Path(parity.__file__).parents[1]), str(scenarios.HERE), sys.prefix]
        private.append(f'"{socket.gethostname()}"')
        patch.setattr(socket, "gethostname", lambda: "fixture")
        patch.setattr(platform, "node", lambda: "fixture")
        patch.setattr(sys, "argv", ["parity"])
        patch.setenv("GIT_CONFIG_PARAMETERS", "'core.logAllRefUpdates=false'")
        scenarios.install_plugin(Path(name, "site"), patch)
        workspace = scenarios.FixtureWorkspace.unpack(Path(name, "fixture"))
        before = workspace.files("")
        ids = write_history(workspace)
        status = workspace.parity("status", "later", "--json").json
        workspace.write(".parity/later.json", json.dumps({"ids": ids, "status": status}))
        # The checkout is made from the commits, so its files need not be stored twice.
        changed = {path: data for path, data in workspace.files(".git", ".parity").items() if before.get(path) != data}
        changed = {path: data for path, data in changed.items() if not path.startswith((".git/index", ".parity/cache"))}
        check_public(private, *workspace.files("findings", "goldens", "models").values(), *changed.values())
        with tarfile.open(scenarios.LATER_ARCHIVE, "w:xz") as archive:
            for path in sorted(changed):
                archive.add(
                    workspace.root / path,
                    path,
                    filter=lambda each: each.replace(uid=0, gid=0, uname="", gname="", deep=False),
                )


if __name__ == "__main__":
    main()
