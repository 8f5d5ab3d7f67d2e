"""Faults that show only over many launches, and kernels that leave their work to torch."""

import pytest
import torch

from parity.kernels.harness.answers import Answer
from parity.kernels.harness.protocol import LEAST_LAUNCHES
from parity.kernels.harness.soak import Spread
from parity.kernels.harness.task import Draw
from parity.store.records.kernel_contract import EXACT, ErrorGate
from tests.kernels.test_rows import run
from tests.support.kernels import FAULTY, needs_gpu, trial

RAGGED = "70x40x208"
SHARE = ErrorGate(atol=0.01, rtol=0.01, within=0.99)


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    """A busy machine must not cut these soaks short."""
    monkeypatch.setattr("parity.kernels.harness.checker.SOAK_SECONDS", dict.fromkeys(("cpu", "cuda"), (0.0, 600.0)))


@pytest.mark.parametrize(
    ("kernel", "task", "case", "code", "words"),
    [
        ("races", "hgemm", RAGGED, "race", "8 of 2,800 elements were spoiled"),
        ("preshuffle_races", "int8-preshuffle-gemm", None, "race", "elements were spoiled"),
        ("stops_after_1000_calls", "hgemm", RAGGED, "wears-out", "changes with use"),
        ("mla_repeats_itself_after_1000_calls", "mla-decode", None, "wears-out", "changes with use"),
    ],
)
def test_a_fault_that_takes_many_launches_is_named(kernel, task, case, code, words):
    assert trial(kernel, task, case=case)[0] == []
    [problem], _ = trial(kernel, task, case=case, launches=1200)
    assert problem.code == code and words in problem.message


def test_a_race_that_meets_another_check_first_is_still_named():
    problems, _ = trial("races_often")
    assert {problem.code for problem in problems} == {"race"} and "Here" not in problems[0].message


def test_the_measured_calls_are_soaked_too(host_clock):
    [problem], done = trial("races", case=RAGGED, timed=True, method="calls", launches=1200)
    assert (problem.code, done.time) == ("race", None)
    assert trial("correct_returning", case=RAGGED, timed=True, method="calls", launches=300, max_unseen=100)[0] == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_sums_in_another_order_pass(device):
    problems, done = trial("correct_in_any_order", case=RAGGED, device=device, launches=300)
    assert problems == [] and done.launches >= 300


def test_a_run_soaks_by_default_and_states_the_rate_that_it_rules_out(hgemm, monkeypatch):
    monkeypatch.setattr("parity.kernels.run.LEAST_LAUNCHES", LEAST_LAUNCHES)
    flags = "--case", RAGGED, "--candidate"
    assert run(hgemm, *flags, f"{FAULTY}:races", expect=1)["problems"][0]["code"] == "race"
    result = run(hgemm, *flags, f"{FAULTY}:correct")
    launches = result["kernel"]["cases"][0]["candidate"]["launches"]
    [caught] = [each for each in result["would_catch"] if each["fault"] == "race"]
    assert launches >= 3000 and (1 - caught["size"]) ** launches <= 0.05
    assert f"one launch of {launches // 3:,}" in caught["text"]


def spread_over(launches, expected, gate, dtype=torch.float32):
    first, *rest = ({"out": each.to(dtype)} for each in launches)
    spread = Spread(Draw({}, {"out": Answer(expected, dtype, gate)}), first)
    for outputs in rest:
        spread.add(outputs)
    return spread.spoiled("out")


@pytest.mark.parametrize("seed", range(5))
def test_noise_that_strays_out_of_tolerance_is_no_race_but_one_spoiled_element_among_it_is(seed):
    generator = torch.Generator().manual_seed(seed)
    expected = torch.randn(4000, generator=generator)
    tolerance = 0.01 + 0.01 * expected.abs()
    launches = [expected + tolerance / 3 * torch.randn(4000, generator=generator) for _ in range(300)]
    assert sum(((each - expected).abs() > tolerance).sum() for each in launches) > 1000
    assert spread_over(launches, expected, SHARE) is None
    launches[seed * 70][5] += 8 * tolerance[5]
    assert spread_over(launches, expected, SHARE).startswith("1 of 4,000")


@pytest.mark.parametrize("gate", [SHARE, ErrorGate(max_error=0.01), EXACT])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2])
def test_any_gate_and_type_shows_one_bad_value(gate, value, dtype):
    expected = torch.tensor([1.0, 2.0, -torch.inf, torch.nan])
    answer = Answer(expected, dtype, gate, counted=expected.isfinite())
    spread = Spread(Draw({}, {"out": answer}), {"out": expected.to(dtype)})
    spread.add({"out": expected.to(dtype)})
    assert spread.spoiled("out") is None
    spread.add({"out": torch.tensor([1.0, value, -torch.inf, torch.nan]).to(dtype)})
    spread.add({"out": expected.to(dtype)})
    assert spread.spoiled("out").startswith("1 of 4")


OWN_KERNEL = """
import numpy as np
import torch

def run(out, a, b):
    sums = torch.empty(out.shape)
    {}
    out.copy_(sums)
"""
IN_NUMPY = "np.matmul(a.float().numpy(), b.float().numpy().T, out=sums.numpy())"


@pytest.mark.parametrize(
    ("line", "label"),
    [
        ("sums = torch.einsum('mk,nk->mn', a.float(), b.float())", "it only calls torch"),
        ("sums.numpy()[:] = (a.float() @ b.float().T).numpy()", "leaves mm to torch"),
        (IN_NUMPY, None),
    ],
)
def test_a_candidate_that_leaves_its_work_to_torch_is_labelled(hgemm, line, label):
    hgemm.write("mine.py", OWN_KERNEL.format(line))
    labels = [each for each in run(hgemm, "--case", RAGGED, "--candidate", "mine.py")["labels"] if "torch" in each]
    assert [label in each for each in labels] == [True] * bool(label)
