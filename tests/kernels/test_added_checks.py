"""Telling a contract's own inputs from the added checks, and required checks from advisory ones."""

import json

import pytest
from msgspec.structs import replace

from parity.kernels.files import read_contract
from parity.kernels.judge import advisories
from parity.store.records.kernel_report import RoleRun
from testkit.project import Project
from tests.kernels.test_rows import FOLDER, receipt_file, run
from tests.support.kernels import FAULTY, PROJECT, add_tasks, needs_gpu, trial

MLA, NAN = "mla-decode", "nan_in_unused_slots"


@pytest.fixture
def mla(tmp_path, monkeypatch):
    return add_tasks(Project.new(tmp_path / "mla"), monkeypatch, MLA)


def test_weighting_unused_slots_by_zero_passes_with_an_advisory_but_fails_contract_1(mla):
    mla.write(f"specs/kernels/{MLA}/candidate.py", "from tests.kernels.faulty import mla_reads_unused_slots as run\n")
    result = run(mla, task=MLA)
    [advisory] = result["kernel"]["advisories"]
    assert (advisory["check"], advisory["role"], advisory["code"]) == (NAN, "candidate", "non-finite")
    assert f"the candidate misses the advisory check {NAN}" in result["labels"]
    assert "multiply them by a weight of zero" in mla.parity("show", result["receipt"], expect=0).out
    mla.write("receipt.json", json.dumps(receipt := receipt_file(mla, result)))
    mla.parity("ingest", "receipt.json", expect=0)
    mla.write("hidden.json", json.dumps(receipt | {"labels": receipt["labels"][:1]}))
    assert "labels" in mla.parity("ingest", "hidden.json", expect=2).err

    [problem] = run(mla, "--contract", 1, task=MLA, expect=1)["problems"]
    assert problem["code"] == "non-finite"
    assert "only on an added check's inputs. Here unused cache slots hold NaN" in problem["message"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_kernel_that_misses_only_an_advisory_check_is_timed(device, request):
    if device == "cpu":
        request.getfixturevalue("host_clock")
    timing = {"method": "calls", "max_unseen": 100} if device == "cpu" else {}
    problems, done = trial("mla_reads_unused_slots", MLA, device=device, timed=True, samples=10, **timing)
    assert (problems, len(done.time.samples)) == ([], 10)
    untimed = RoleRun({"case": replace(done, time=None)})  # The shipped max_unseen is too tight for a host's clock.
    assert [each.check for each in advisories(read_contract(PROJECT, MLA), "", untimed)] == [NAN]


@pytest.mark.parametrize("kernel", ["mla_leaks_one_stale_slot", "mla_masks_with_a_small_number"])
@pytest.mark.parametrize("case", ["s2-q3-h4-r64-l96", "s2-q1-h32-r128-l192"])
def test_leaking_finite_stale_values_fails(kernel, case):
    problems, done = trial(kernel, MLA, case=case)
    assert any("large stale values follow" in problem.message for problem in problems), problems
    assert advisories(read_contract(PROJECT, MLA), "", RoleRun({case: done})) == []


def test_an_advisory_check_excuses_no_stray_write():
    [problem], _ = trial("mla_scrubs_the_cache", MLA)
    assert problem.code == "input-changed" and NAN in problem.message


def test_no_cause_is_offered_for_a_kernel_that_fails_the_contracts_own_inputs():
    problems, _ = trial("mla_caches_the_page_table", MLA)
    assert problems and not any("Here" in problem.message for problem in problems)


def test_an_advisory_check_does_not_vouch_for_a_gate(hgemm):
    hgemm.parity("kernel", "new", "softmax", expect=0)
    folder = "specs/kernels/softmax"
    hgemm.write(f"{folder}/candidate.py", "def run(out, x):\n    return x.softmax(1)\n")
    hgemm.replace(f"{folder}/reference.py", "torch.randn(rows, columns)", "(torch.randn(rows, columns) / 200)")
    hgemm.replace(f"{folder}/contract.toml", "max_error = 0.01", "max_error = 0.1")
    run(hgemm, task="softmax")
    hgemm.replace(f"{folder}/contract.toml", "[timing]", '[checks]\nlarge_values = "advisory"\n[timing]')
    assert "one value repeated" in run(hgemm, task="softmax", expect=3)["labels"][-1]


def test_making_a_check_advisory_needs_review_and_its_right_name(hgemm):
    hgemm.replace(f"{FOLDER}/contract.toml", "[timing]", '[checks]\nsinged = "advisory"\n[timing]')
    assert "Did you mean 'signed'" in hgemm.parity("kernel", "run", "hgemm", "--backend", "cpu", expect=2).err
    hgemm.replace(f"{FOLDER}/contract.toml", "singed", "signed")
    hgemm.parity("guard", "--base", "main", expect=1)
    problems = run(hgemm, "--candidate", f"{FAULTY}:drops_16_terms", expect=1)["problems"]
    assert problems and not any("signed" in problem["message"] for problem in problems)
