"""Comparing timings, with processes whose times are drawn from a known distribution."""

import json
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from parity.errors import CannotRun
from parity.kernels import compare
from parity.kernels import run as kernel_run
from parity.kernels.compare import ratio_of
from parity.kernels.roles import StoppedEarly
from parity.store.records.kernel_contract import Fault
from parity.store.records.kernel_report import CaseRun, Machine, Observation, RoleRun, Samples
from tests.support.kernels import checked_case

CARD = Machine("sm_90", {"name": "a card"}, {"triton": "3.6.0"})
CASE = "64x256x5120"


def samples(draw, time, between=0.003):
    time *= draw.gauss(1, between)
    return Samples(32, [time] * 10, [time * draw.gauss(1, 0.01) for _ in range(100)], [time] * 3)


class FakeGpu:
    """A kernel's file holds its time in microseconds."""

    def __init__(self, project, monkeypatch):
        self.project, self.order, self.draw = project, [], random.Random(0)
        self.between, self.drift, self.machines = 0.003, 0, [CARD]
        project.write("specs/kernels/hgemm/candidate.py", "10")
        project.write("specs/kernels/hgemm/baseline.py", "12")
        for module in (compare, kernel_run):
            monkeypatch.setattr(module, "run_role", self.run_role)

    def run_role(self, job, cases, seconds, env, **_):
        self.order.append(Path(job.file).stem)
        machine, text = self.machines[len(self.order) % len(self.machines)], Path(job.file).read_text()
        if text == "wrong":
            return machine, RoleRun({CASE: CaseRun([Observation("first call", [Fault("zeros", "all zeros")])])})
        time = float(text) * (1 + self.drift * len(self.order))
        return machine, RoleRun({case: checked_case(samples(self.draw, time, self.between)) for case in cases})

    def compare(self, other, expect):
        self.project.write("other.py", str(other))
        arguments = ("hgemm", "other.py", "--backend", "cuda", "--case", CASE, "--json")
        return self.project.parity("kernel", "compare", *arguments, expect=expect).json

    def run(self):
        done = self.project.parity("kernel", "run", "hgemm", "--backend", "cuda", "--json", expect=0)
        return done.result


@pytest.fixture
def card(hgemm, monkeypatch):
    return FakeGpu(hgemm, monkeypatch)


def test_the_interval_covers_the_true_ratio_although_processes_differ_more_than_their_samples_suggest():
    draw = random.Random(1)
    ratios = [ratio_of("", *([samples(draw, time, 0.02) for _ in range(2)] for time in (10, 11))) for _ in range(400)]
    assert 0.92 < sum(one.low <= 1.1 <= one.high for one in ratios) / len(ratios) < 0.99


def test_processes_run_in_the_order_abba_and_every_sample_is_kept(card):
    found = card.compare(8, expect=0)
    assert card.order == ["candidate", "other", "other", "candidate"]
    assert found["ratios"][0]["low"] < 0.8 < found["ratios"][0]["high"] < 0.85
    assert [len(process[CASE]["samples"]) for process in found["samples"]["second"]] == [100, 100]


def test_a_kernel_is_not_slower_than_itself_even_as_the_card_warms_up(card):
    card.drift = 0.002
    assert all(card.compare(10, expect=0)["verdict"] == "pass" for _ in range(5))


def test_five_percent_slower_fails_only_where_the_contract_says_so(card):
    assert card.compare(10.5, expect=1)["problems"][0]["code"] == "slower"
    card.project.replace("specs/kernels/hgemm/contract.toml", "max_slowdown = 0.02", "")
    assert card.compare(10.5, expect=0)["ratios"][0]["low"] > 1


def test_noise_brings_more_rounds_and_then_no_verdict(card):
    card.between = 0.15
    found = card.compare(10.2, expect=3)
    assert (found["verdict"], found["processes"]) == ("not-run", 24)


def test_a_wrong_kernel_gets_no_ratio(card):
    found = card.compare("wrong", expect=1)
    assert (found["ratios"], found["problems"][0]["code"]) == ([], "zeros")


def test_a_runtime_that_changes_between_processes_is_refused(card):
    card.machines.append(replace(CARD, runtime={"triton": "3.9.0"}))
    assert "triton (3.9.0 and 3.6.0)" in card.compare(10, expect=2)["error"]


def test_two_stored_runs_compare_as_historical(card):
    first = card.run()
    assert first["kernel"]["speedup"] == pytest.approx(1.2, rel=0.01)
    card.project.write("specs/kernels/hgemm/candidate.py", "5")
    receipts = first["receipt"], card.run()["receipt"]
    assert "historical" in card.project.parity("kernel", "compare", *receipts, expect=0).out
    ratios = json.loads(card.project.parity("kernel", "compare", *receipts, "--json").out)["ratios"]
    assert [one["ratio"] for one in ratios] == pytest.approx([0.5] * 5, rel=0.02)


@pytest.mark.parametrize("what", ["harness", "timing method", "contract", "reference", "image", "device"])
def test_stored_runs_that_differ_in_anything_but_the_kernel_are_refused(card, monkeypatch, what):
    first, folder = card.run()["receipt"], "specs/kernels/hgemm"
    {
        "harness": lambda: monkeypatch.setattr("parity.kernels.sources.harness_hash", lambda: "0" * 64),
        "timing method": lambda: card.project.replace(f"{folder}/contract.toml", '"graph"', '"calls"'),
        "contract": lambda: card.project.replace(f"{folder}/contract.toml", "samples = 100", "samples = 50"),
        "reference": lambda: card.project.replace(f"{folder}/reference.py", "torch.rand(m", "torch.zeros(m"),
        "image": lambda: card.machines.__setitem__(0, replace(CARD, runtime={**CARD.runtime, "image": "other"})),
        "device": lambda: card.machines.__setitem__(0, replace(CARD, device={"name": "another card"})),
    }[what]()
    refusal = card.project.parity("kernel", "compare", first, card.run()["receipt"], expect=2).err
    assert f"not comparable. They differ in: {what}" in refusal


def test_an_interpreted_run_has_no_timings_to_compare(hgemm):
    receipt = hgemm.parity("kernel", "run", "hgemm", "--backend", "cpu", "--json", expect=0).result["receipt"]
    assert "no timings" in hgemm.parity("kernel", "compare", receipt, receipt, expect=2).err


@pytest.mark.parametrize("cases", [{}, {CASE: CaseRun([])}, {CASE: checked_case(None)}])
def test_a_comparison_of_nothing_is_no_pass(card, monkeypatch, cases):
    monkeypatch.setattr(compare, "run_role", lambda *_: (CARD, RoleRun(cases)))
    found = card.compare(10, expect=3)
    assert (found["verdict"], found["ratios"], CASE in found["inconclusive"]) == ("not-run", [], True)


def test_a_wrong_kernel_fails_a_comparison_that_cannot_go_on(card, monkeypatch):
    def run_role(job, *rest):
        machine, run = card.run_role(job, *rest)
        if Path(job.file).stem == "other":
            raise StoppedEarly(CannotRun("out of memory"), machine, run)
        return machine, run

    monkeypatch.setattr(compare, "run_role", run_role)
    assert card.compare("wrong", expect=1)["problems"][0]["code"] == "zeros"
    assert "out of memory" in card.compare(10, expect=3)["error"]
