"""A workspace and two plug-in engines from the released commit ab06714 work whole with today's code.

`write_fixture.py` says how the fixture was made. A failure here means that users' files or scripts would break.
"""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest

from parity.store.host.files import HashCache
from testkit.project import Project
from tests.compatibility import scenarios
from tests.compatibility.scenarios import CLOSED_STAGES, OPEN_STAGES, FixtureWorkspace

RELEASED = json.loads(scenarios.ANSWERS.read_text())
RELEASED_PYTHON = "f1ee188b790e43cac8701a497db3c780abc4557ec9c5f55b0d11a49de3958347"
"""The SHA-256 of the interpreter that the fixture's receipts record."""
STORED = ("models", "goldens", "specs", "findings", ".parity/receipts")
OLD_GATE = "kernel gate (this run checked only the listed cases)"
"""Why the pass of the kernel row `softmax` is stale."""


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    scenarios.install_plugin(tmp_path / "site", monkeypatch)
    return FixtureWorkspace.unpack(tmp_path / "fixture")


@pytest.fixture
def same_software(monkeypatch):
    """The old passes are rightly stale under another Python and other libraries than those that they ran with."""
    versions = {"torch": "2.13.0", "transformers": "5.27.1", "triton": "3.9.0"}
    monkeypatch.setattr("parity.run.status.staleness.installed_version", versions.get)
    sha256 = HashCache.sha256
    monkeypatch.setattr(
        HashCache, "sha256", lambda cache, path: RELEASED_PYTHON if path.name == "python" else sha256(cache, path)
    )


def lost_values(old, new, path=""):
    """Return the places at which `new` does not hold what `old` did. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            place
            for key, value in old.items()
            for place in (lost_values(value, new[key], f"{path}.{key}") if key in new else [f"{path}.{key} is gone"])
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [
            place for at, pair in enumerate(zip(old, new, strict=True)) for place in lost_values(*pair, f"{path}[{at}]")
        ]
    return [] if old == new else [f"{path} was {old!r} and is {new!r}"]


def play(scenario, workspace, exits=None):
    """Play a scenario, and check that each command prints its old keys, and exits as it did or as `exits` says."""
    scenario(workspace)
    assert workspace.answers.keys() == RELEASED[scenario.__name__].keys()
    for name, old in RELEASED[scenario.__name__].items():
        new = workspace.answers[name]
        assert new["exit"] == (exits or {}).get(name, old["exit"]), (name, new["json"])
        assert set(old["keys"]) - scenarios.key_paths(new["json"]) == set(), name
    return {name: answer["json"] for name, answer in workspace.answers.items()}


def stages(workspace):
    """Return each finding's stage, by the name of the stage at which the fixture left it."""
    rows = workspace.parity("status", "--json").json["rows"]
    found = {each["finding"]: each["stage"] for row in rows for each in row["next"]}
    found |= {each["finding"]: each["as"] for row in rows for each in row["closed"]}
    return {name: found[workspace.ids[name]] for name in (*OPEN_STAGES, *CLOSED_STAGES, "kernel")}


def test_a_lost_key_or_a_changed_value_is_noticed():
    old = {"rows": [{"row": "a", "passed": 1}]}
    assert lost_values(old, {"rows": [{"row": "a", "passed": 1, "more": 2}]}) == []
    assert lost_values(old, {"rows": [{"row": "b"}]}) == [".rows[0].row was 'a' and is 'b'", ".rows[0].passed is gone"]
    assert scenarios.key_paths(old) == {".rows", ".rows[].row", ".rows[].passed"}


def test_every_command_still_has_its_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for command, flags in RELEASED["commands"].items():
        shown = Project(tmp_path).parity(*command.split(), "--help", expect=0).out
        assert set(flags) - set(re.findall(r"^\W*(?:-\w, )?(--[a-z-]+)", shown, re.M)) == set(), command


@pytest.mark.parametrize("ledger", ["kept", "deleted"])
def test_the_record_reads_as_it_did_and_reading_changes_no_file(workspace, same_software, ledger):
    before = workspace.files(*STORED)
    if ledger == "deleted":
        (workspace.root / ".parity/ledger.db").unlink()
    scenarios.reading(workspace)
    lost = lost_values(RELEASED["reading"], workspace.answers)
    assert [place.removeprefix(".status.json.rows[0]") for place in lost] == [
        ".status was 'passing' and is 'stale'",
        ".passed was 1 and is 0",
        ".targets[0].status was 'passing' and is 'stale'",
        f".targets[0].changed was [] and is {[OLD_GATE]}",
    ]
    assert workspace.files(*STORED) == before


def test_the_text_and_the_reports_show_the_old_record(workspace):
    ids = workspace.ids
    status = workspace.parity("status", expect=1).out
    assert ids["fixed"] in workspace.parity("status", "tiny", expect=1).out
    assert ids["model pass"][:12] in workspace.parity("history", "tiny", expect=0).out
    assert "position 2" in workspace.parity("show", ids["open"], expect=0).out
    assert "softmax" in workspace.parity("show", ids["kernel"], expect=0).out
    assert "prompt 0: position 2" in workspace.parity("compare", ids["model failure"], ids["model pass"], expect=0).out
    html, markdown, junit = (workspace.parity("report", form, "-").out for form in ("--html", "--markdown", "--junit"))
    assert all(ids[stage] in text for stage in OPEN_STAGES for text in (status, html, markdown, junit))
    failed = [case for case in ElementTree.fromstring(junit).iter("testcase") if case.find("failure") is not None]
    assert set(OPEN_STAGES) <= {case.get("name") for case in failed}


def test_the_old_kernel_report_verifies_until_its_candidate_changes(workspace):
    def reasons():
        return workspace.parity("kernel", "verify", workspace.ids["kernel pass"], "--json").json["reasons"]

    # A report speaks for the harness that made it, so a newer harness is a true reason.
    assert [reason for reason in reasons() if "harness" not in reason] == []
    workspace.replace("specs/kernels/softmax/candidate.py", "x, 1", "x, 0")
    assert "candidate has changed" in reasons()


def test_every_target_runs_again(workspace):
    answers = play(scenarios.running_again, workspace)
    for target in ("cpu", "anchored", "fixed", "in-process", "over-http"):
        assert answers[f"run {target}"]["results"][0]["verdict"] == "pass"
    assert answers["run open"]["results"][0]["finding"] == workspace.ids["open"]
    assert answers["run against the anchor"]["results"][0]["against"] == "anchor"


def test_old_receipts_are_ingested(workspace):
    findings = workspace.findings("tiny")
    answers = play(scenarios.ingesting, workspace, exits={"ingest kernel pass": 3})
    assert OLD_GATE in answers["ingest kernel pass"]["results"][0]["stale"]
    assert workspace.status("tiny", "anchored") == "passing"
    assert len(workspace.parity("history", "softmax", "--json").json["runs"]) == 1
    assert workspace.findings("tiny") == findings


def test_each_open_finding_is_taken_on_to_its_end(workspace):
    closed = {stage: stage for stage in CLOSED_STAGES} | {"kernel": "fixed"}
    assert stages(workspace) == {stage: stage for stage in OPEN_STAGES} | closed
    answers = play(scenarios.ending_the_findings, workspace)
    assert stages(workspace) == dict.fromkeys(OPEN_STAGES, "fixed") | closed
    assert answers["status"]["waiting"] == [] and workspace.files("goldens/tiny/anchors/proposed")


@pytest.mark.parametrize("scenario", [scenarios.setting_up, scenarios.recovering_a_key])
def test_the_other_commands_keep_their_keys(workspace, scenario):
    play(scenario, workspace)


def test_every_old_record_and_signature_passes_the_guard(workspace):
    shutil.rmtree(workspace.root / ".parity")
    # Taken as one change, the history brings undiagnosed findings beside edits, which the release wrongly allowed.
    assert workspace.guard("start") == ["new-finding"]
    changes = workspace.git("rev-list", "--reverse", "start..change").split()
    assert len(changes) > 5
    for commit in changes:
        workspace.git("checkout", "-q", commit)
        assert workspace.guard("HEAD~") == [], workspace.git("show", "--stat")


def test_the_guard_still_protects_the_old_files(workspace):
    workspace.git("checkout", "-q", "main")
    assert workspace.guard() == []
    workspace.git("rm", "-rq", f"findings/{workspace.ids['open']}", "goldens/tiny/anchors")
    assert {"needs-revision", "record-changed"} <= set(workspace.guard())


@pytest.mark.parametrize(
    ("target", "change", "exit_status", "words"),
    [
        ("in-process", {"options": {"fault": "head-mapping"}}, 1, "divergence"),
        ("in-process", {"options": {"error": "failure"}}, 1, "did not launch"),
        ("in-process", {"options": {"error": "bad-input"}}, 2, "refuses its options"),
        ("in-process", {"options": {"error": "cannot-run"}}, 3, "has no device"),
        (
            "over-http",
            {"serve": ["python", "-m", "released_server", "weights", "{port}", "head-mapping"]},
            1,
            "divergence",
        ),
    ],
)
def test_a_plug_in_s_faults_and_errors_mean_what_they_did(workspace, target, change, exit_status, words):
    workspace.parity("add", "own", "--model", "weights", "--prompts", "prompts.txt", "--tokens", 4, expect=0)
    workspace.set_target("own", target, engine=target, **change)
    assert words in workspace.parity("run", "own", "--target", target, "--json", expect=exit_status).text


def test_an_old_pass_goes_stale_with_its_evidence(workspace, same_software):
    assert workspace.status("tiny", "fixed") == "passing"
    workspace.replace("specs/kernels/softmax/candidate.py", "x, 1", "x, 0")
    workspace.write_dump("fixed", wrong_at=2)
    assert workspace.status("tiny", "fixed") == "stale"
    assert workspace.parity("status", "softmax", "--json").json["rows"][0]["targets"][0]["changed"] == [
        OLD_GATE,
        "candidate",
    ]


def test_an_old_kernel_pass_is_stale_until_the_task_runs_again(workspace, same_software):
    assert OLD_GATE in workspace.parity("status", "softmax").out
    assert workspace.status("softmax", "cpu") == "stale"
    workspace.parity("kernel", "run", "softmax", "--backend", "cpu", expect=0)
    assert workspace.status("softmax", "cpu") == "passing"
