"""The commands on a real GPU, with a process for each role."""

from pathlib import Path

import pytest

from tests.support.kernels import GPU, needs_gpu

pytestmark = needs_gpu
nvidia = pytest.mark.skipif(GPU != "cuda", reason="the tool is NVIDIA's")
KERNELS = Path(__file__).with_name("faulty_triton.py")
CASE = ("--backend", GPU, "--case", "64x256x5120")


def run(project, function, *flags, expect):
    candidate = ("--candidate", f"{KERNELS}:{function}")
    return project.parity("kernel", "run", "hgemm", *CASE, *candidate, *flags, "--json", expect=expect).result


@pytest.mark.parametrize(
    ("function", "flags", "code", "words"),
    [
        ("writes_far_away", (), "crash", "illegal memory access" if GPU == "cuda" else ""),
        ("spins", ("--timeout", 20), "timeout", "within 20 s"),
        ("waits_for_the_host", (), "not-capturable", "faulty_triton.py, line"),
        ("caches_inside_the_graph", (), "unseen-cost", "has not met"),
    ],
)
def test_a_fault_on_the_card_is_named(shipped, function, flags, code, words):
    result = run(shipped, function, *flags, expect=1)
    [problem] = result["problems"]
    assert (problem["code"], problem["message"].partition(":")[0]) == (code, "candidate")
    assert words in problem["message"]
    assert result["kernel"]["speedup"] is None


@nvidia
def test_only_the_sanitizer_sees_a_read_that_changes_no_output(shipped):
    run(shipped, "reads_past_an_input_and_drops_it", expect=0)
    result = run(shipped, "reads_past_an_input_and_drops_it", "--tool", "compute-sanitizer.memcheck", expect=1)
    [problem] = result["problems"]
    assert problem["code"] == "tool" and "Invalid __global__ read" in problem["message"]


@nvidia
def test_the_sanitizer_gets_through_cases_that_together_would_fill_the_card(shipped):
    flags = ("--backend", GPU, "--seed", 1732639516, "--tool", "compute-sanitizer.memcheck", "--json")
    [tool] = shipped.parity("kernel", "run", "fp8-fused-moe", *flags, expect=0).result["kernel"]["tools"]
    assert tool["ran"]


@nvidia
def test_ncu_leaves_a_trace_beside_the_receipt(shipped):
    run(shipped, "correct", "--profile", expect=0)
    [trace] = shipped.root.glob(".parity/receipts/traces/*/*")
    assert trace.suffix == ".ncu-rep" and trace.stat().st_size


@pytest.mark.parametrize(
    ("task", "kernel", "code"),
    [
        ("hgemm", "faulty.py:whole_tiles_on_its_tuned_path", "unlisted-shape"),
        ("int8-preshuffle-gemm", "faulty.py:preshuffle_whole_tiles_only", "unlisted-shape"),
        ("hgemm", "faulty.py:casts_to_float16", "range"),
        ("mla-decode", "faulty.py:mla_casts_to_float16", "range"),
        ("hgemm", "faulty.py:races", "race"),
        ("int8-preshuffle-gemm", "faulty.py:preshuffle_races", "race"),
        ("hgemm", "faulty.py:stops_after_1000_calls", "wears-out"),
        ("mla-decode", "faulty.py:mla_repeats_itself_after_1000_calls", "wears-out"),
        ("hgemm", "faulty_triton.py:correct_with_atomics", None),
    ],
)
def test_a_whole_run_names_a_kernel_that_fits_the_listed_cases(shipped, task, kernel, code):
    flags = "--backend", GPU, "--candidate", KERNELS.parent / kernel, "--seed", 1, "--json"
    problems = shipped.parity("kernel", "run", task, *flags, expect=1 if code else 0).result["problems"]
    print(*(f"{each['code']} ({each['case']}): {each['message']}" for each in problems), sep="\n")
    assert [problem["code"] for problem in problems[:1]] == [code] * bool(code)


def test_a_comparison_gives_a_wrong_kernel_no_ratio(shipped):
    wrong = f"{KERNELS}:caches_inside_the_graph"
    found = shipped.parity("kernel", "compare", "hgemm", wrong, *CASE, "--json", expect=1).json
    assert (found["ratios"], [problem["code"] for problem in found["problems"]]) == ([], ["unseen-cost"])
