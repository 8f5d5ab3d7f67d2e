"""A kernel passes only with all of its readings, and only under a gate that catches planted faults."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from parity.kernels.judge import missing_evidence
from parity.store.records.codec import convert, plain
from parity.store.records.kernel_report import CaseRun, KernelReport, RoleRun, Samples
from tests.kernels.test_rows import FOLDER, receipt_file, refinalized, run
from tests.support.kernels import checked_case, run_here

SOFTMAX = "specs/kernels/softmax"
CASE = "70x40x208"


def without(case, check):
    return replace(case, observations=[seen for seen in case.observations if seen.check != check])


def emptied(case):
    return replace(case, observations=[replace(seen, readings=[]) for seen in case.observations])


@pytest.mark.parametrize("role", ["baseline", "candidate"])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda case: None, f"did not run case {CASE}"),
        (lambda case: CaseRun([]), "no reading for 'first call'"),
        (emptied, "no reading for 'first call'"),
        (lambda case: without(case, "new values"), "no reading for 'new values'"),
        (lambda case: without(case, "added signed"), "no reading for 'added signed'"),
        (lambda case: without(case, "repeats"), "only 0 of 2 repeats"),
    ],
)
def test_a_role_that_reports_too_little_is_inconclusive(hgemm, monkeypatch, role, spoil, words):
    def run_role(job, *rest, **_):
        machine, done = run_here(job, *rest)
        if Path(job.file).stem == role:
            done = RoleRun({CASE: case} if (case := spoil(done.cases[CASE])) else {})
        return machine, done

    monkeypatch.setattr("parity.kernels.run.run_role", run_role)
    result = run(hgemm, "--case", CASE, "--repeat", 2, expect=3)
    judgement = receipt_file(hgemm, result)["judgement"]
    assert (result["verdict"], result["cases"]) == ("not-run", {CASE: "not-run"})
    assert judgement["inconclusive"].startswith(f"the {role} ") and words in judgement["inconclusive"]
    assert "would_catch" not in judgement


def test_a_gpu_run_owes_its_cases_and_their_timing(hgemm):
    report = convert(receipt_file(hgemm, run(hgemm, "--case", CASE))["kernel"], KernelReport, "")

    def lack(time):
        roles = dict.fromkeys(report.roles, RoleRun({CASE: checked_case(time)}))
        return missing_evidence(replace(report, backend="cuda", roles=roles))

    assert lack(Samples(2, [], [1.0] * 100, [1.0])) is None
    for time in (None, Samples(2, [], [1.0], [1.0]), Samples(2, [], [1.0] * 100, [])):
        assert "no complete timing" in lack(time)
    assert "as measured" in missing_evidence(replace(report, backend="cuda"))
    assert "ran no case" in missing_evidence(replace(report, cases=[]))


def test_a_stored_pass_without_observations_is_not_ingested(hgemm):
    receipt = receipt_file(hgemm, run(hgemm))
    empty = RoleRun({case: CaseRun([]) for case in receipt["kernel"]["cases"]})
    report = refinalized(receipt["kernel"], roles={"baseline": empty, "candidate": empty}, planted=False, more_cases=[])
    hgemm.write("empty.json", json.dumps({**receipt, "kernel": report}))
    assert "no reading for 'first call'" in hgemm.parity("ingest", "empty.json", expect=2).err


@pytest.fixture
def softmax(hgemm):
    hgemm.parity("kernel", "new", "softmax", expect=0)
    hgemm.write(f"{SOFTMAX}/candidate.py", "def run(out, x):\n    return x.softmax(1)\n")
    return hgemm


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ("atol = 1000\nrtol = 0\nwithin = 1", "an output of zeros"),
        ("max_error = 0.9", "an output scaled by 50%"),
        ("atol = 0\nrtol = 0.01\nwithin = 0.6", "the last 25% of the elements"),
    ],
)
def test_a_gate_that_accepts_a_planted_fault_is_inconclusive(softmax, limits, words):
    softmax.replace(f"{SOFTMAX}/contract.toml", "max_error = 0.01", limits)
    result = run(softmax, task="softmax", expect=3)
    assert f"would also accept {words}" in receipt_file(softmax, result)["judgement"]["inconclusive"]
    assert softmax.status("softmax") == "not-run"


def test_inputs_whose_answers_are_all_alike_are_inconclusive(softmax):
    softmax.replace(f"{SOFTMAX}/reference.py", "torch.randn(rows, columns)", "(torch.randn(rows, columns) / 200)")
    softmax.replace(f"{SOFTMAX}/contract.toml", "max_error = 0.01", "max_error = 0.1")
    assert run(softmax, task="softmax")["verdict"] == "pass"
    (softmax.root / SOFTMAX / "checks.py").unlink()
    assert "one value repeated" in run(softmax, task="softmax", expect=3)["labels"][-1]


@pytest.mark.parametrize("limits", ["max_error = 0.01", "max_error = 0.08", "atol = 0.001\nrtol = 0.02\nwithin = 0.97"])
def test_each_fault_that_a_pass_would_catch_does_fail(softmax, limits):
    softmax.replace(f"{SOFTMAX}/contract.toml", "max_error = 0.01", limits)
    caught = receipt_file(softmax, run(softmax, task="softmax"))["judgement"]["would_catch"]
    sizes = {each["fault"]: each.get("size") for each in caught}
    assert sizes.keys() == {"scale", "tail", "shift"}

    def verdict(fault):
        code = f"import math\ndef run(out, x):\n    y = x.float().softmax(1).flatten()\n    {fault}\n"
        softmax.write("faulty.py", code + "    out.copy_(y.view_as(out))\n")
        arguments = ("softmax", "--backend", "cpu", "--candidate", "faulty.py", "--json")
        return softmax.parity("kernel", "run", *arguments).result["verdict"]

    tail = f"y[-max(1, math.ceil({sizes['tail']} * len(y))):] += y.max()"
    for fault in (f"y *= 1 + {sizes['scale']}", f"y *= 1 - {sizes['scale']}", tail, "y = y.roll(1)"):
        assert verdict(fault) == "fail"
    assert verdict(f"y *= 1 + {sizes['scale']} / 5") == "pass"


def test_a_report_from_before_planted_faults_is_ingested_and_says_that_its_harness_has_changed(hgemm):
    receipt = receipt_file(hgemm, run(hgemm))
    report = convert(receipt["kernel"], KernelReport, "")
    roles = {
        role: RoleRun({name: replace(case, planted={}) for name, case in done.cases.items()})
        for role, done in report.roles.items()
    }
    old = replace(report, roles=roles, planted=False, sources=report.sources | {"harness": "0" * 64})
    del receipt["judgement"]["would_catch"]
    hgemm.write("old.json", json.dumps({**receipt, "kernel": plain(old.finalized())}))
    verified = hgemm.parity("kernel", "verify", "old.json", "--json", expect=1).json
    assert (verified["verdict"], verified["reasons"]) == ("pass", ["harness has changed"])
    hgemm.parity("kernel", "verify", "hgemm", expect=0)
    hgemm.parity("ingest", "old.json", expect=0)
    hgemm.write("new.json", json.dumps({**receipt, "kernel": plain(replace(old, planted=True).finalized())}))
    assert "would also accept" in hgemm.parity("kernel", "verify", "new.json", expect=1).out


def test_a_receipt_that_misstates_its_report_is_not_ingested(hgemm):
    receipt = receipt_file(hgemm, run(hgemm))
    hgemm.write("mine.py", hgemm.read(f"{FOLDER}/candidate.py"))
    trial = json.loads(next(hgemm.root.rglob(f"{run(hgemm, '--candidate', 'mine.py')['receipt']}.json")).read_text())
    identity, judgement = receipt["identity"], receipt["judgement"]
    for edited, words in [
        (receipt | {"labels": []}, "labels"),
        (receipt | {"labels": [*receipt["labels"], "timed on an MI355X"]}, "labels"),
        (receipt | {"partial": True}, "partial"),
        (receipt | {"tries": 100}, "tries"),
        (receipt | {"identity": identity | {"executables": {"candidate": "0" * 64}}}, "executables"),
        (receipt | {"identity": identity | {"device": {"type": "cpu", "name": "MI355X"}}}, "machine"),
        (receipt | {"judgement": judgement | {"would_catch": [{"fault": "any", "text": "any"}]}}, "judgement"),
        (trial | {"partial": False}, "partial"),
        (trial | {"partial": False, "labels": receipt["labels"]}, "trial of another candidate"),
    ]:
        hgemm.write("edited.json", json.dumps(edited))
        assert words in hgemm.parity("ingest", "edited.json", expect=2).err
    hgemm.write("sound.json", json.dumps(receipt))
    hgemm.parity("ingest", "sound.json", expect=0)
