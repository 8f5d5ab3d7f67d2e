"""What a user does with the fixture's workspace, through the command line only.

`write_fixture.py` plays each scenario with commit ab06714 and records the answers. The tests compare with those.
"""

import json
import os
import sys
import tarfile
from pathlib import Path

import numpy as np

from testkit.project import CHECKOUT
from tests.support.team import Team

HERE = Path(__file__).parent
ARCHIVE, ANSWERS = HERE / "fixture.tar.xz", HERE / "fixture-answers.json"
LATER_ARCHIVE, LATER_TARGETS = HERE / "later-fixture.tar.xz", ("flaky", "abridged", "fixed")
ENTRY_POINTS = "[parity.engines]\nin-process = released_plugin:InProcess\nover-http = released_plugin:OverHttp\n"
OPEN_STAGES = ("open", "diagnosed", "rejected", "reviewed")
CLOSED_STAGES = ("fixed", "superseded", "retired")


def install_plugin(folder, monkeypatch):
    """Install the plug-in's package, and make `python` this interpreter."""
    (record := folder / "released_plugin-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: released-plugin\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.syspath_prepend(HERE / "plugin")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [HERE / "plugin", CHECKOUT])))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


class FixtureWorkspace(Team):
    """The row `tiny` has a `file` target for each stage, named after it. The row `softmax` tracks a kernel."""

    def __init__(self, folder):
        super().__init__(folder / "workspace", {name: f"../keys/{name}" for name in ("owner", "reviewer", "new")})
        self.answers = {}
        self.ids = json.loads((folder / "ids.json").read_text()) if (folder / "ids.json").exists() else {}

    @classmethod
    def unpack(cls, folder):
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(folder, filter="data")
        return cls(folder)

    def write_dump(self, target, wrong_at=None):
        ids = self.oracle_ids("tiny")
        if wrong_at is not None:
            ids[0][wrong_at] = (ids[0][wrong_at] + 1) % 256
        self.write(f"out/{target}.json", json.dumps(ids))

    def run_later(self, target, drift, *flags):
        """Run a target of the row `later`, whose engine replays its oracle with some drift."""
        self.write(".parity/plan.json", json.dumps({"drift": drift}))
        return self.parity("run", "later", "--target", target, "--json", *flags).result

    def ask(self, name, *arguments, by=None):
        """Run a command, and keep its exit status and JSON under `name`."""
        done = self.parity(*arguments, *(["--key", self.keys[by]] if by else []), "--json")
        assert done.out, f"{name}: {done.err}"
        self.answers[name] = {"exit": done.status, "json": done.json}
        return done.json


def reading(workspace):
    """Commands that change nothing, so their values must stay the same too."""
    ask, ids = workspace.ask, workspace.ids
    ask("status", "status")
    for row in ("tiny", "softmax"):
        ask(f"history {row}", "history", row)
    for name in ("open", "fixed", "diagnosis", "approved revision", "waiting revision", "model pass", "kernel pass"):
        ask(f"show {name}", "show", ids[name])
    ask("compare", "compare", ids["model failure"], ids["model pass"])
    ask("guard", "guard", "--base", "main")
    ask("report", "report", "--html", "../r.html", "--markdown", "../r.md", "--junit", "../r.xml")


def running_again(workspace):
    ask = workspace.ask
    for target in ("cpu", "anchored", "fixed", "in-process", "over-http", "open"):
        ask(f"run {target}", "run", "tiny", "--target", target, "--allow-known")
    ask("reproduce", "reproduce", workspace.ids["open"])
    ask("explain", "explain", "tiny", "--target", "open", "--offline")
    ask("kernel run", "kernel", "run", "softmax", "--backend", "cpu")
    ask("kernel verify", "kernel", "verify", "softmax")
    workspace.write_dump("anchored", wrong_at=1)
    finding = ask("run against the anchor", "run", "tiny", "--target", "anchored")["results"][0]["finding"]
    ask("discard", "discard", finding)


def ingesting(workspace):
    """A clone with no ledger takes in the old receipts."""
    (workspace.root / ".parity").rename(elsewhere := workspace.root.parent / "elsewhere")
    for name in ("anchored pass", "kernel pass", "open failure"):
        workspace.ask(f"ingest {name}", "ingest", elsewhere / f"receipts/{workspace.ids[name]}.json", "--allow-known")


def ending_the_findings(workspace):
    ask, ids = workspace.ask, workspace.ids
    ask("review", "review", ids["waiting revision"])
    ask("approve the anchor", "review", ids["waiting revision"], "--approve", by="reviewer")
    ask("approve the diagnosis", "review", ids["diagnosis"], "--approve", by="reviewer")
    for stage in ("open", "rejected"):
        signed = ask(f"diagnose {stage}", "diagnose", ids[stage], "--cause", "product", "--summary", "x", by="owner")
        ask(f"approve {stage}", "review", signed["id"], "--approve", by="reviewer")
    for stage in OPEN_STAGES:
        workspace.write_dump(stage)
    workspace.commit("Fix the engines")
    for target in (*OPEN_STAGES, "superseded", "proposed"):
        workspace.run(target=target)
    workspace.commit("Close the findings")
    ask("status", "status")
    ask("guard", "guard", "--base", "main")


def setting_up(workspace):
    ask, public_key = workspace.ask, f"{workspace.keys['new']}.pub"
    ask("init", "init", "--ci", "github")
    ask("doctor", "doctor")
    ask("add", "add", "second", "--model", "weights", "--prompts", workspace.write("../one.txt", "a"), "--tokens", 2)
    ask("pin", "pin", "second")
    (workspace.root / "goldens/second/oracle.json").unlink()
    ask("golden capture", "golden", "capture", "second")
    (folder := workspace.root.parent / "greedy").mkdir()
    np.array([1, 2], "<i4").tofile(folder / "p0_prompt.i32")
    for name in ("greedy_ids.npy", "our_ids.npy"):
        np.save(folder / name, np.array([[3, 4]], "<i4"))
    ask("import", "import", "vllm-cpp", folder, "--row", "imported", "--anchor")
    ask("kernel new", "kernel", "new", "mine")
    ask("kernel copy", "kernel", "copy", "hgemm")
    workspace.write("changelog.yaml", "")
    ask("changelog add", "changelog", "add", "changelog.yaml", "--pr", 1, "--repo", "example/engine")
    ask("changelog check", "changelog", "check", "changelog.yaml", "--pr", 1, "--repo", "example/engine")
    ask("golden propose", "golden", "propose", "tiny", "--target", "fixed", "--reason", "x", by="owner")
    ask("signer add", "signer", "add", "new@example.org", public_key)
    ask("signer retire", "signer", "retire", "new@example.org")
    ask("revise", "revise", "--reason", "x", by="owner")
    ask("guard", "guard", "--base", "main")


def recovering_a_key(workspace):
    arguments = ("signer", "recover", "reviewer@example.org", f"{workspace.keys['new']}.pub", "--reason", "x")
    workspace.ask("signer recover", *arguments, by="owner")


SCENARIOS = (running_again, ingesting, ending_the_findings, setting_up, recovering_a_key)
# The keys of these objects are the user's names or facts about a machine, and no part of the interface.
_FREE_FORM = {"runtime", "device", "environment", "executables", "packages", "uncommitted", "sources", "imported"}


def key_paths(value, path=""):
    """Return the path of every key in a JSON value, such as `.results[].verdict`."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path + "[]")}
    if not isinstance(value, dict) or path.rpartition(".")[2] in _FREE_FORM:
        return set()
    return {found for key, item in value.items() for found in {f"{path}.{key}", *key_paths(item, f"{path}.{key}")}}
