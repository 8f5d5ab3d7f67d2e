"""Each way in which a wrong kernel could pass, on the CPU and, where there is one, on the GPU."""

import contextlib
import shutil

import pytest
import torch

from parity.kernels.harness import timing
from parity.kernels.harness.task import KernelTask
from parity.store.records.kernel_contract import Fault
from tests.support.kernels import PROJECT, needs_gpu, trial

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
MOE, MLA, BATCHED, PRESHUFFLE = "fp8-fused-moe", "mla-decode", "batched-int8-gemm", "int8-preshuffle-gemm"
FAULTS = [
    ("never_writes", "hgemm", "unwritten", "first call"),
    ("skips_one_element", "hgemm", "unwritten", "left 1 of"),
    ("adds_to_the_output", "hgemm", "reads-output", "first call"),
    ("one_nan", "hgemm", "non-finite", "1 of"),
    ("zeros", "hgemm", "zeros", "first call"),
    ("one_row", "hgemm", "shape", "(1, "),
    ("expands_one_value", "hgemm", "shape", "broadcast"),
    ("resizes_the_output", "hgemm", "shape", "(1,)"),
    ("returns_float32", "hgemm", "dtype", "float32"),
    ("returns_a_subclass", "hgemm", "not-a-tensor", "Lazy"),
    ("caches_by_address", "hgemm", "stale", "only a changed"),
    ("caches_by_shape", "hgemm", "stale", "new addresses"),
    ("keeps_its_first_pointers", "hgemm", "stale", "new addresses"),
    ("moe_caches_routing", MOE, "stale", "only topk_ids changed"),
    ("moe_caches_weights", MOE, "stale", "only w2 changed"),
    ("preshuffle_caches_scales", PRESHUFFLE, "stale", "only w_scale changed"),
    ("mla_caches_the_page_table", MLA, "stale", "only page_table changed"),
    ("uses_an_input_as_scratch", "hgemm", "input-changed", "'b'"),
    ("negates_zeros", "hgemm", "input-changed", "'a'"),
    ("writes_past_the_output", "hgemm", "out-of-bounds", "2 bytes after 'out'"),
    ("writes_before_an_input", "hgemm", "out-of-bounds", "2 bytes before 'b'"),
    ("reads_past_an_input", "hgemm", "non-finite", "first call"),
    ("reads_its_own_empty_tensor", "hgemm", "uninitialized", "torch.empty"),
    ("casts_to_float16", "hgemm", "range", "'a' has values up to 1e+12"),
    ("saturates_to_float16", "hgemm", "range", "scaled a up; scaled a down"),
    ("mla_casts_to_float16", MLA, "range", "'q' has values up to 1e+06"),
    ("truncates_the_result", "hgemm", "inexact", "added wide_a"),
    ("adds_halves_in_bfloat16", "hgemm", "inexact", "added wide_a"),
    ("batched_does_not_quantize", BATCHED, "error", ""),
    ("raises", "hgemm", "crash", "ValueError: no such tile"),
    ("misspells_an_import", "hgemm", "crash", "torch.nothing"),
    ("gives_up_halfway", "hgemm", "crash", "NotImplementedError"),
]
# Each passes the contract alone, and fails the added check that is named.
HOLES = [
    ("drops_16_terms", "hgemm", "signed"),
    ("rounds_to_fp8", "hgemm", "signed"),
    ("truncates_the_result", "hgemm", "wide_b"),
    ("batched_divides_by_zero", BATCHED, "zero_rows"),
    ("preshuffle_drops_the_low_bit", PRESHUFFLE, "integers"),
    ("moe_divides_by_zero", MOE, "zero_token"),
    ("mla_leaks_one_stale_slot", MLA, "partial_lengths"),
    ("mla_keeps_the_largest_score", MLA, "large_scores"),
    ("mla_ignores_lengths", MLA, "reversed_pages"),
    ("mla_ignores_lengths", MLA, "shortest_lengths"),
]


def failed_checks(run, limit):
    def fails(seen):
        return any(isinstance(one, Fault) or one > (0 if seen.exact else limit) for one in seen.readings)

    return {seen.check for seen in run.observations if fails(seen)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kernel", "task"), [("correct", "hgemm"), ("correct_returning", "hgemm"), ("mla_adds_to_the_output", MLA)]
)
def test_a_correct_kernel_passes(kernel, task, device):
    problems, run = trial(kernel, task, device=device, repeat=3)
    assert problems == []
    assert (run.time is None) == (device == "cpu")
    assert {"first call", "new addresses", "new values", "inputs restored", "repeats"} <= {
        seen.check for seen in run.observations
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kernel", "task", "code", "words"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_faulty_kernel_is_rejected_for_its_fault(kernel, task, code, words, device):
    problems, run = trial(kernel, task, device=device)
    assert any(problem.code == code and words in problem.message for problem in problems), problems
    assert problems[0].code in (code, "error")
    assert run.time is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kernel", "task", "check"), HOLES, ids=[f"{hole[0]}-{hole[2]}" for hole in HOLES])
def test_an_added_check_closes_a_hole_in_the_contract(kernel, task, check, device, tmp_path):
    shutil.copy(PROJECT.root / "specs/kernels" / task / "reference.py", tmp_path)
    # Scaled operands find two of these kernels too.
    assert {problem.code for problem in trial(kernel, task, device=device, folder=tmp_path, samples=10)[0]} <= {"range"}
    problems, run = trial(kernel, task, device=device)
    assert problems
    assert f"added {check}" in failed_checks(run, 0.001 if task == "hgemm" else 0.013)


@pytest.mark.parametrize(
    ("kernel", "task", "checks"),
    [
        ("moe_caches_routing", MOE, {"replay routing", "added crowded_experts"}),
        ("moe_caches_weights", MOE, {"replay weights"}),
        ("mla_caches_the_page_table", MLA, {"added moved_pages", "added reversed_pages"}),
        ("caches_by_the_content_of_a", "hgemm", {"only b changed"}),
    ],
)
def test_replays_catch_what_is_kept_between_calls(kernel, task, checks):
    failed = failed_checks(trial(kernel, task)[1], 0.013)
    assert checks <= failed
    assert not {"first call", "inputs restored"} & failed


def test_a_rare_fault_is_counted_out_of_its_tries():
    assert trial("wrong_every_40th_call")[0] == []
    (problem,), _ = trial("wrong_every_40th_call", repeat=120)
    assert problem.code == "flaky"
    assert "failed 3 of 120 tries" in problem.message


def test_every_timed_call_is_checked_and_every_sample_kept(host_clock):
    # On a busy machine, three slow draws in a row would rightly make the harness take more.
    _, run = trial("correct_returning", timed=True, method="calls", max_unseen=100)
    assert (len(run.time.warmups), len(run.time.samples), len(run.time.unseen)) == (10, 100, 3)
    assert [len(seen.readings) for seen in run.observations if seen.check == "timed calls"] == [110]


@pytest.mark.parametrize(("dear", "taken", "codes"), [(5, 6, []), (1000, 20, ["unseen-cost"])])
def test_unseen_draws_fail_only_if_they_stay_dear(host_clock, monkeypatch, dear, taken, codes):
    draw, now = KernelTask.draw, [10.0]

    def setting_the_clock(task, case, label):
        now[0] = 30.0 if label.startswith("unseen") and int(label.split()[1]) < dear else 10.0
        return draw(task, case, label)

    monkeypatch.setattr(KernelTask, "draw", setting_the_clock)
    monkeypatch.setattr(timing, "timed", lambda work: work() or (lambda: now[0]))
    problems, run = trial("correct", timed=True, method="calls")
    assert ([problem.code for problem in problems], len(run.time.unseen)) == (codes, taken)


def test_a_kernel_that_rests_once_timed_is_caught_on_the_timed_outputs(host_clock):
    assert trial("rests_once_checked")[0] == []
    (problem,), run = trial("rests_once_checked", timed=True, method="calls")
    assert (problem.code, run.time) == ("unwritten", None)
    assert "timed calls" in problem.message


@needs_gpu
@pytest.mark.parametrize(
    ("kernel", "method", "code", "words"),
    [
        ("rests_once_checked", "graph", "unwritten", "timed calls"),
        ("works_outside_the_graph", "graph", "stale", "as measured"),
        ("on_another_stream", "graph", "empty-graph", "current stream"),
        ("on_another_stream", "calls", "unwritten", "elements unwritten"),
        ("caches_by_content", "calls", "unseen-cost", "has not met"),
    ],
)
def test_a_kernel_that_cheats_the_clock_is_rejected(kernel, method, code, words):
    problems, _ = trial(kernel, device="cuda", method=method)
    assert any(problem.code == code and words in problem.message for problem in problems), problems


@needs_gpu
@pytest.mark.parametrize("method", ["graph", "calls"])
def test_a_second_stream_is_allowed_if_it_is_joined(method):
    assert trial("correct_on_a_joined_stream", device="cuda", method=method, samples=10)[0] == []


@pytest.mark.parametrize("work_fails", [True, False])
def test_a_spoiled_capture_reports_its_first_error(monkeypatch, work_fails):
    @contextlib.contextmanager
    def graph(_):
        try:
            yield
        finally:
            raise RuntimeError("the capture cannot end")

    def work():
        if work_fails:
            raise RuntimeError("the kernel synchronized")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    with pytest.raises(RuntimeError, match="synchronized" if work_fails else "cannot end"):
        timing.captured(work)
