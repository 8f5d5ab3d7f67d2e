"""Tasks with several outputs, integers, FP8, in-place updates, scalars and a workspace."""

import shutil
from pathlib import Path

import pytest

from tests.kernels.test_rows import receipt_file, run
from tests.support.kernels import needs_gpu, trial

STEP, FOLDER = Path(__file__).with_name("decode_step"), "specs/kernels/step"
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
FAULTS = [
    ("returns_too_few", "shape", "returned 1 value for ids, fp8, int8"),
    ("returns_int64", "dtype", "'ids': gave torch.int64"),
    ("one_id_off_by_one", "error", "'ids': share that differs"),
    ("int8_off_by_three", "error", "'int8': share outside tolerance"),
    ("skips_an_id", "unwritten", "'ids': left 1 of"),
    ("skips_an_fp8_row", "unwritten", "'fp8': left"),
    ("skips_an_int8_row", "unwritten", "'int8': left"),
    ("updates_a_copy", "unwritten", "'cache': left it as it was"),
    ("returns_an_updated_copy", "unwritten", "'cache': left it as it was"),
    ("adds_to_the_ids", "reads-output", "zeroed first"),
    ("drops_one_token", "error", "'cache': share outside tolerance"),
    ("clobbers_other_slots", "error", "'cache': share outside tolerance"),
    ("masks_with_a_large_number", "non-finite", "finite where the reference is not"),
    ("masks_too_much", "non-finite", "'logits': "),
    ("ignores_the_gain", "stale", "Here the gain is not 2 (added other_gain)"),
    ("leaves_its_workspace_dirty", "error", "'ids': "),
    ("overruns_its_workspace", "out-of-bounds", "4 bytes after 'counter'"),
    ("changes_a_plain_input", "input-changed", "'x'"),
]


def step(kernel, **options):
    return trial(kernel, folder=STEP, file=STEP / "candidate.py", **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", ["run", "returns_a_tuple", "returns_a_dictionary", "returns_what_it_updates_too"])
def test_a_right_kernel_passes(kernel, device):
    problems, done = step(kernel, device=device)
    assert problems == []
    assert (done.time is None) == (device == "cpu")


def test_every_timed_call_starts_from_the_state_that_was_drawn(host_clock):
    problems, done = step("run", timed=True, method="calls", max_unseen=100)
    assert (problems, len(done.time.samples)) == ([], 10)
    checks = {seen.check for seen in done.observations}
    assert "added other_gain" in checks and "added other_gain, as measured" not in checks


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kernel", "code", "words"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_fault_in_any_output_is_named(kernel, code, words, device):
    problems, done = step(kernel, device=device)
    assert problems[0].code == code and words in problems[0].message, problems
    assert done.time is None


@pytest.fixture
def project(hgemm):
    shutil.copytree(STEP, hgemm.root / FOLDER)
    hgemm.parity("kernel", "new", "step", expect=0)
    return hgemm


def test_a_pass_shows_each_output_and_can_be_ingested(project):
    result = run(project, task="step")
    errors = result["kernel"]["cases"][0]["candidate"]["errors"]
    assert errors.pop("fp8") > 0.01 and errors == {"ids": 0, "int8": 0, "cache": 0, "logits": 0}
    assert "cache / fp8 / ids / int8 / logits: baseline" in project.parity("show", result["receipt"], expect=0).out
    project.parity("kernel", "verify", "step", expect=0)
    project.parity("ingest", f".parity/receipts/{result['receipt']}.json", expect=0)


def test_one_wide_gate_among_several_is_inconclusive(project):
    project.replace(f"{FOLDER}/contract.toml", "atol = 1,", "atol = 127,")
    reason = receipt_file(project, run(project, task="step", expect=3))["judgement"]["inconclusive"]
    assert "the gate for 'int8' would also accept an output of zeros" in reason


def test_an_update_that_is_smaller_than_the_tolerance_is_inconclusive(project):
    for name in ("reference.py", "baseline.py"):
        project.replace(f"{FOLDER}/{name}", "cache[slots] / 64 + x", "cache[slots] + x / 64")
    assert "an in-place output that was not updated" in run(project, task="step", expect=3)["labels"][-1]


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("contract.toml", "cache = { in_place = true }", "cache = {}", "Rename it, or mark it in_place"),
        ("contract.toml", '"float32", in_place', '"float16", in_place', "gives 'logits' as torch.float32"),
        ("contract.toml", " allow_inf = true,", "", "set allow_inf"),
        ("contract.toml", '["counter"]', '["count"]', "no tensor 'count'"),
        ("contract.toml", '["counter"]', '["cache"]', "in both [outputs] and scratch"),
        ("contract.toml", "{ exact = true }", "{ exact = true, max_error = 0.1 }", "give either"),
        ("reference.py", '"gain": 2.0', '"gain": 1 + torch.rand(()).item()', "draws a scalar at random"),
        ("reference.py", '"gain": 2.0', '"gain": [2.0]', "no tensor or scalar"),
        ("reference.py", "+ 1000", "+ 1000.0", "must return integers"),
        ("reference.py", '"fp8": x * gain', '"f8": x * gain', "the keys ids, fp8, int8, cache, logits"),
        ("reference.py", "x < 0", "x < -99", "leaving 'logits' as it is would pass"),
    ],
)
def test_a_broken_task_names_its_cause(project, name, old, new, words):
    project.replace(f"{FOLDER}/{name}", old, new)
    assert words in project.parity("kernel", "run", "step", "--backend", "cpu", expect=2).err
