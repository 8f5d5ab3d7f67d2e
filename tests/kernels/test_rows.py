"""A kernel task as a row: receipts, findings, contracts, reports and new tasks."""

import json
import re

import pytest
import torch
from msgspec.structs import replace

from parity.kernels.files import read_contract
from parity.kernels.judge import judge
from parity.store.records.codec import convert, plain
from parity.store.records.kernel_report import CaseRun, KernelReport, RoleRun, Samples
from parity.store.workspace.items import inputs_of
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from testkit.project import Project
from tests.support.kernels import FAULTY, PROJECT, add_tasks
from tests.support.team import Team

FOLDER, MOE = "specs/kernels/hgemm", "fp8-fused-moe"
DROPS_TERMS = "def run(out, a, b):\n    out.copy_(a[:, :-16].float() @ b[:, :-16].float().T)\n"
OFF_BY_124 = """
from pathlib import Path
from parity.kernels.harness.loading import load_module

reference = load_module(Path(__file__).with_name("reference.py")).reference

def run(out, **inputs):
    expected = reference(**inputs)
    expected.view(-1)[expected.abs().argmin()] += 0.0124 * expected.abs().max()
    out.copy_(expected)
"""


def run(project, *flags, task="hgemm", expect=0):
    return project.parity("kernel", "run", task, "--backend", "cpu", "--json", *flags, expect=expect).result


def receipt_file(project, result):
    return json.loads(project.read(f".parity/receipts/{result['receipt']}.json"))


def test_a_pass_on_the_cpu_is_labelled_and_has_no_time_and_passes_no_gpu_target(hgemm):
    result = run(hgemm)
    assert (result["verdict"], result["gate"], result["against"]) == ("pass", "contract", "reference")
    assert "interpreted" in result["labels"][0]
    assert result["kernel"]["speedup"] is None
    peers = {f"reference/peer_{name}.py" for name in ("aiter", "compiled", "flydsl")}
    roles = {"harness", "contract", "reference", "checks", "baseline", "candidate"}
    assert set(result["kernel"]["sources"]) == roles | peers
    assert [hgemm.status("hgemm", target) for target in ("cpu", "cuda", "rocm")] == ["passing", "not-run", "not-run"]
    assert "70x40x208" in hgemm.parity("show", result["receipt"], expect=0).out


def test_a_wrong_candidate_opens_a_finding_that_a_reviewed_fix_closes(hgemm, keys):
    team, right = Team(hgemm.root, keys), hgemm.read(f"{FOLDER}/candidate.py")
    team.add_signer("owner")
    team.add_signer("reviewer")
    team.commit()
    team.write(f"{FOLDER}/candidate.py", DROPS_TERMS)
    result = team.parity("run", "hgemm", "--backend", "cpu", "--json", expect=1).result
    assert "added signed" in result["problems"][0]["message"]
    assert "the same failure" in team.parity("reproduce", result["finding"], expect=1).out
    team.write(f"{FOLDER}/candidate.py", right)
    assert run(team, expect=1)["verdict"] == "pass"
    team.approve(team.diagnose(result["finding"], "product"))
    listed = run(team, "--case", "16x32x5120", "--case", "70x40x208", expect=1)
    assert (listed["verdict"], listed["partial"], listed["closed"]) == ("pass", True, [])
    assert team.status("hgemm") == "failing"
    assert run(team)["closed"] == [result["finding"]]


def test_an_ingested_pass_without_drawn_shapes_is_stale_and_closes_no_finding(hgemm, keys):
    team, right = Team(hgemm.root, keys), hgemm.read(f"{FOLDER}/candidate.py")
    team.write(f"{FOLDER}/contract.toml", re.sub(r"\[shapes]\n(.+\n)+", "", team.read(f"{FOLDER}/contract.toml")))
    team.add_signer("owner")
    team.add_signer("reviewer")
    team.commit()
    team.write(f"{FOLDER}/candidate.py", DROPS_TERMS)
    finding = run(team, expect=1)["finding"]
    team.approve(team.diagnose(finding, "product"))
    team.write(f"{FOLDER}/candidate.py", right)
    listed = run(team, "--case", "16x32x5120", "--case", "70x40x208", "--no-record", expect=None)
    receipt = receipt_file(team, listed)
    labels = [label for label in receipt["labels"] if "only some cases" not in label]
    team.write("out/earlier-release.json", json.dumps(receipt | {"partial": False, "labels": labels}))
    result = team.parity("ingest", "out/earlier-release.json", "--json").result
    assert result["verdict"] == "not-run" and "only the listed cases" in result["stale"][0]
    assert team.status("hgemm") == "failing"
    assert run(team)["closed"] == [finding]


def test_the_baseline_is_held_to_the_same_checks(hgemm):
    hgemm.write(f"{FOLDER}/baseline.py", DROPS_TERMS)
    assert {problem["message"].split(":")[0] for problem in run(hgemm, expect=1)["problems"]} == {"baseline"}
    hgemm.write(f"{FOLDER}/baseline.py", "def run(out, a, b):\n    raise NotImplementedError\n")
    assert run(hgemm, expect=1)["problems"][0]["code"] == "unimplemented"


def test_a_trial_neither_passes_nor_fails_the_row(hgemm):
    assert run(hgemm, "--candidate", f"{FAULTY}:correct")["verdict"] == "pass"
    assert hgemm.status("hgemm") == "not-run"
    result = run(hgemm, "--candidate", f"{FAULTY}:drops_16_terms", expect=1)
    assert (result["verdict"], result["finding"], hgemm.status("hgemm")) == ("fail", None, "not-run")


def test_some_cases_do_not_pass_the_target(hgemm):
    assert run(hgemm, "--case", "70x40x208")["cases"] == {"70x40x208": "pass"}
    assert hgemm.status("hgemm") == "not-run"


def test_repeats_are_counted(hgemm):
    flags = ("--case", "70x40x208", "--repeat", 120, "--candidate", f"{FAULTY}:wrong_every_40th_call")
    result = run(hgemm, *flags, expect=1)
    assert (result["failed_tries"], result["tries"], result["problems"][0]["code"]) == (3, 120, "flaky")


def test_an_error_of_1_24_percent_stays_a_failure_under_contract_1_and_passes_2_only_after_review(
    tmp_path, monkeypatch, keys
):
    team = add_tasks(Team(Project.new(tmp_path / "moe").root, keys), monkeypatch, MOE)
    second = team.read(path := f"specs/kernels/{MOE}/contract.toml")
    team.write(path, second.split("[[earlier]]")[0].replace("version = 2", "version = 1").replace("0.013", "0.01"))
    team.write(f"specs/kernels/{MOE}/candidate.py", OFF_BY_124)
    team.add_signer("owner")
    team.add_signer("reviewer")
    team.commit()
    team.git("checkout", "-q", "-b", "change")
    failed = run(team, task=MOE, expect=1)
    assert failed["kernel"]["cases"][0]["candidate"]["error"] == pytest.approx(0.0124, abs=1e-4)
    assert "contract 1 allows 1%" in failed["problems"][0]["message"]
    team.commit()

    team.write(path, second)
    assert team.guard() != []
    assert run(team, task=MOE, expect=1)["closed"] == []
    team.approve(team.diagnose(failed["finding"], "contract"))
    team.approve(team.revise("--finding", failed["finding"]))
    passed = run(team, task=MOE)
    assert (passed["verdict"], passed["kernel"]["contract"]) == ("pass", 2)
    team.commit()
    assert team.guard() == []

    old = team.parity("kernel", "verify", failed["receipt"], "--json", expect=1).json
    assert (old["verdict"], old["reasons"]) == ("fail", ["contract has changed"])
    assert run(team, "--contract", 1, task=MOE, expect=1)["verdict"] == "fail"


@pytest.mark.parametrize("name", ["reference", "checks", "baseline", "candidate"])
def test_each_source_has_its_own_hash_and_only_the_candidate_is_unprotected(hgemm, name):
    before = run(hgemm)["kernel"]["sources"]
    hgemm.parity("kernel", "verify", "hgemm", expect=0)
    hgemm.write(f"{FOLDER}/{name}.py", hgemm.read(f"{FOLDER}/{name}.py") + "# edited\n")
    assert hgemm.parity("kernel", "verify", "hgemm", "--json", expect=1).json["reasons"] == [f"{name} has changed"]
    assert hgemm.status("hgemm") == "stale"
    hgemm.parity("guard", "--base", "main", expect=0 if name == "candidate" else 1)
    after = run(hgemm)["kernel"]["sources"]
    assert [key for key in before if before[key] != after[key]] == [name]


def refinalized(content, **changes):
    return plain(replace(convert(content, KernelReport, ""), **changes).finalized())


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda report: {**report, "seal": None}, "never finalized"),
        (lambda report: {**report, "seed": 5}, "edited after"),
        (lambda report: refinalized(report, cases=[*report["cases"], "64x256x5120"]), "lacks some of its cases"),
        (lambda report: refinalized(report, roles={"baseline": RoleRun()}), "lacks a role"),
    ],
)
def test_a_partial_or_edited_report_is_neither_verified_nor_ingested(hgemm, edit, words):
    receipt = receipt_file(hgemm, run(hgemm))
    hgemm.write("sound.json", json.dumps(receipt))
    hgemm.parity("ingest", "sound.json", expect=0)
    hgemm.write("edited.json", json.dumps({**receipt, "kernel": edit(receipt["kernel"])}))
    assert words in hgemm.parity("kernel", "verify", "edited.json", expect=1).out
    assert words in hgemm.parity("ingest", "edited.json", expect=2).err


def test_a_failure_that_is_relabelled_as_a_pass_is_judged_again(hgemm):
    good = receipt_file(hgemm, run(hgemm))
    hgemm.write(f"{FOLDER}/candidate.py", DROPS_TERMS)
    bad = receipt_file(hgemm, run(hgemm, "--no-record", expect=1))
    hgemm.write("forged.json", json.dumps({**good, "kernel": refinalized(bad["kernel"], problems=[], verdict="pass")}))
    assert "does not follow from its readings" in hgemm.parity("ingest", "forged.json", expect=2).err


def test_a_cpu_run_cannot_be_ingested_for_the_rocm_target(hgemm):
    receipt = receipt_file(hgemm, run(hgemm))
    inputs = inputs_of(row_items(Workspace(hgemm.root), "hgemm"), "hgemm", "rocm", "gfx950")
    moved = {**receipt, "target": "rocm", "backend": "rocm", "inputs": inputs, "identity": {"platform": "gfx950"}}
    hgemm.write("moved.json", json.dumps(moved))
    assert "no pass of hgemm on rocm" in hgemm.parity("ingest", "moved.json", expect=2).err


def test_a_contract_may_ask_for_speed():
    contract = read_contract(PROJECT, "hgemm")
    roles = {
        role: RoleRun({"64x256x5120": CaseRun([], Samples(1, [], [time] * 100, [time]))})
        for role, time in (("baseline", 7.0), ("candidate", 10.0))
    }
    assert judge(contract, roles)[0] == []
    [problem], _ = judge(replace(contract, timing=replace(contract.timing, min_speedup=0.8)), roles)
    assert (problem.code, "0.70x" in problem.message) == ("slow", True)


def test_a_new_task_qualifies_only_its_baseline_until_it_has_a_candidate(hgemm):
    hgemm.parity("kernel", "new", "softmax", expect=0)
    result = run(hgemm, task="softmax", expect=3)
    assert (result["verdict"], result["kernel"]["speedup"]) == ("not-run", None)
    assert "baseline only" in result["labels"][-1]
    assert hgemm.status("softmax") == "not-run"
    hgemm.write("specs/kernels/softmax/candidate.py", "def run(out, x):\n    return x.softmax(1)\n")
    assert run(hgemm, task="softmax")["verdict"] == "pass"
    assert "already exists" in hgemm.parity("kernel", "new", "softmax", expect=2).err


def test_copying_overwrites_nothing(hgemm):
    before = hgemm.files("models", "specs")
    assert "candidate.py differs" in hgemm.parity("kernel", "copy", "--all", expect=2).err
    assert hgemm.files("models", "specs") == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "hgem"], "Did you mean 'hgemm'"),
        (["run", "mla-decode"], "parity kernel copy mla-decode"),
        (["run", "hgemm", "--backend", "cpu", "--case", "1x1"], "unknown case"),
        (["run", "hgemm", "--backend", "cpu", "--contract", "7"], "unknown contract version"),
        (["run", "hgemm", "--backend", "cpu", "--candidate", "absent.py"], "no file absent.py"),
        (["run", "hgemm", "--backend", "cpu", "--candidate", f"{FAULTY}:absent"], "defines no absent"),
        (["run", "hgemm", "--backend", "cpu", "--tool", "gpu-asan"], "is for rocm"),
        (["run"], "name the tasks"),
        (["new", "../up"], "cannot name a task"),
        (["compile", "hgemm", "--arch", "gfx95"], "Did you mean 'gfx950'"),
        (["compare", "hgemm", str(FAULTY), "--backend", "cpu"], "times nothing"),
    ],
)
def test_bad_usage_names_its_cause(hgemm, arguments, words):
    assert words in hgemm.parity("kernel", *arguments, expect=2).err


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("contract.toml", "within", "whithin", "Did you mean 'within'"),
        ("reference.py", "a.float() @ b.float().T", "a @ b.T", "must return float32"),
        ("reference.py", "a.float() @ b.float().T", "0 * a.float() @ b.float().T", "zeros would pass"),
        ("reference.py", "return m, n", "return n, m", "output_shape()"),
        ("checks.py", '"a": torch.randn_like(a), "b": torch.randn_like(b)', '"a": a', "checks nothing"),
    ],
)
def test_a_broken_task_is_bad_input_and_no_finding(hgemm, name, old, new, words):
    hgemm.replace(f"{FOLDER}/{name}", old, new)
    assert words in hgemm.parity("kernel", "run", "hgemm", "--backend", "cpu", expect=2).err
    assert not list((hgemm.root / "findings").glob("hgemm*"))


def test_status_names_a_broken_contract_before_any_run(hgemm):
    hgemm.replace(f"{FOLDER}/contract.toml", "version = 1", 'version = "1"')
    assert "contract.toml" in hgemm.parity("status", expect=2).out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_kernel_that_needs_a_gpu_has_not_failed_on_the_cpu(hgemm):
    hgemm.write(f"{FOLDER}/candidate.py", "def run(out, a, b):\n    return a.cuda() @ b.cuda().T\n")
    assert "needs a GPU" in run(hgemm, expect=3)["reason"]
