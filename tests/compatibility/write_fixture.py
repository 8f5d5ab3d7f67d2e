"""Write the compatibility fixture with the released code. It is a test fixture: its signers and keys are throw-away.

    git worktree add ../released ab06714
    PYTHONPATH=../released python tests/compatibility/write_fixture.py

Run it only to add to the fixture, never to make a failing test pass. `tar tf fixture.tar.xz` lists what it holds.
"""

import json
import platform
import re
import shutil
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import scenarios
from scenarios import CLOSED_STAGES, OPEN_STAGES, FixtureWorkspace

from testkit.models import save_tiny
from testkit.project import CHECKOUT, Project
from tests.conftest import PROMPTS, pytest_configure
from tests.support.team import make_key

RELEASE = "ab06714"
LABEL = (
    "A test fixture, written by parity at ab06714. Its signers and reviews are made up, and its keys are throw-away.\n"
)
KERNEL = "import torch\n\n\ndef run(out, x):\n    torch.softmax(x, {axis}, out=out)\n"


def start(folder):
    """Return a workspace with a model row, a kernel row and two signers, committed and tagged `start`."""
    (folder / "keys").mkdir(parents=True)
    workspace = FixtureWorkspace(folder)
    for name in workspace.keys:
        make_key(folder / "keys", name)
    Project.new(workspace.root)
    workspace.write("README.md", LABEL)
    workspace.write("prompts.txt", PROMPTS)
    workspace.write(".gitignore", "/weights/\n__pycache__/\n")
    save_tiny(workspace.root / "weights", hidden_size=32, intermediate_size=32, initializer_range=0.3)
    owner = ("--owner", "owner@example.org")
    workspace.parity("add", "tiny", "--model", "weights", "--prompts", "prompts.txt", "--tokens", 8, *owner, expect=0)
    workspace.parity("kernel", "new", "softmax", *owner, expect=0)
    workspace.write("specs/kernels/softmax/candidate.py", KERNEL.format(axis=0))
    for target in (*OPEN_STAGES, *CLOSED_STAGES, "anchored", "proposed"):
        workspace.set_target("tiny", target, engine="file", path=f"out/{target}.json")
        workspace.write_dump(target, None if target in ("anchored", "proposed") else 2)
    workspace.set_target("tiny", "in-process", engine="in-process")
    serve = ["python", "-m", "released_server", "weights", "{port}"]
    workspace.set_target("tiny", "over-http", engine="over-http", serve=serve, batch_size=1)
    workspace.add_signer("owner")
    workspace.add_signer("reviewer")
    workspace.commit("Add two rows and their signers")
    workspace.git("tag", "start")
    workspace.git("checkout", "-q", "-b", "change")
    return workspace


def write_history(workspace):
    """Leave a finding at each stage on main, and a revision that waits on the branch `change`. Return their IDs."""
    failures = {stage: workspace.run(target=stage, expect=1) for stage in (*OPEN_STAGES, *CLOSED_STAGES)}
    ids = {stage: failure["finding"] for stage, failure in failures.items()}
    ids |= {"model failure": failures["fixed"]["receipt"], "open failure": failures["open"]["receipt"]}
    kernel_run = ("kernel", "run", "softmax", "--backend", "cpu", "--json")
    ids["kernel"] = workspace.parity(*kernel_run, expect=1).result["finding"]
    workspace.land()

    ids["diagnosis"] = workspace.diagnose(ids["diagnosed"], "product")
    workspace.reject(workspace.diagnose(ids["rejected"], "environment"))
    for name in ("reviewed", "fixed", "kernel"):
        workspace.approve(workspace.diagnose(ids[name], "product"))
    workspace.approve(workspace.diagnose(ids["superseded"], "contract"))
    workspace.land()

    workspace.set_target("tiny", "superseded", timeout=900)
    workspace.approve(workspace.revise("--finding", ids["superseded"], "--supersede"))
    workspace.land()
    workspace.remove_target("tiny", "retired")
    workspace.approve(workspace.revise("--finding", ids["retired"]))
    workspace.land()
    ids["approved revision"] = workspace.propose("--target", "anchored")
    workspace.approve(ids["approved revision"])
    workspace.land()

    workspace.write_dump("fixed")
    workspace.write_dump("superseded")
    workspace.write("specs/kernels/softmax/candidate.py", KERNEL.format(axis=1))
    workspace.commit("Fix an engine and the kernel")
    ids["kernel pass"] = workspace.parity(*kernel_run, expect=0).result["receipt"]
    passes = {name: workspace.run(target=name) for name in ("fixed", "anchored", "cpu", "in-process", "over-http")}
    assert {each["verdict"] for each in passes.values()} == {"pass"}, passes
    workspace.land()
    ids["waiting revision"] = workspace.propose("--target", "proposed")
    workspace.commit("Propose an anchor")
    return ids | {"model pass": passes["fixed"]["receipt"], "anchored pass": passes["anchored"]["receipt"]}


def pack(folder, workspace, private):
    check_public(private, *(path.read_bytes() for path in folder.rglob("*") if path.is_file()))
    for name in ("hooks", "logs"):
        shutil.rmtree(workspace.root / ".git" / name)
    workspace.git("gc", "-q", "--prune=now")
    (workspace.root / ".git/index").unlink()
    workspace.git("read-tree", "HEAD")
    with tarfile.open(scenarios.ARCHIVE, "w:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(
                path, path.name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False)
            )


def check_public(private, *contents):
    for content in contents:
        for text in private:
            at = content.find(text.encode())
            assert at < 0, f"the fixture names this machine: {content[max(at - 80, 0) : at + 80]}"


def commands():
    """Return each command's flags, from the released reference page."""
    sections = (CHECKOUT / "docs/commands.md").read_text().split("\n## `parity ")[1:]
    return {re.match(r"[a-z -]+", text)[0].strip(): re.findall(r"^\| `(--[a-z-]+)", text, re.M) for text in sections}


def record(top):
    """Return the released code's answers: whole for the reading commands, and the exit status and keys of the rest."""
    scenarios.reading(workspace := FixtureWorkspace.unpack(top / "reading"))
    answers = {"commands": commands(), "reading": workspace.answers}
    for scenario in scenarios.SCENARIOS:
        scenario(workspace := FixtureWorkspace.unpack(top / scenario.__name__))
        answers[scenario.__name__] = {
            name: {"exit": answer["exit"], "keys": sorted(scenarios.key_paths(answer["json"]))}
            for name, answer in workspace.answers.items()
        }
    return answers


def main():
    assert Project(CHECKOUT).git("rev-parse", "HEAD").startswith(RELEASE), (
        f"PYTHONPATH must name a checkout of {RELEASE}"
    )
    pytest_configure()
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        top = Path(name)
        private = [name, str(CHECKOUT), str(scenarios.HERE), sys.prefix, f'{socket.gethostname()}"']
        patch.setattr(socket, "gethostname", lambda: "fixture")
        patch.setattr(platform, "node", lambda: "fixture")
        patch.setattr(sys, "argv", ["parity"])
        scenarios.install_plugin(top / "site", patch)
        workspace = start(folder := top / "fixture")
        (folder / "ids.json").write_text(json.dumps(write_history(workspace), indent=1))
        (folder / "README").write_text(LABEL)
        pack(folder, workspace, private)
        # An answer a line keeps the file short, and its differences readable.
        groups = (
            f"{json.dumps(group)}: {{\n"
            + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in each.items())
            + "\n}"
            for group, each in record(top).items()
        )
        check_public(private, content := ("{\n" + ",\n".join(groups) + "\n}\n").encode())
        scenarios.ANSWERS.write_bytes(content)


if __name__ == "__main__":
    main()
