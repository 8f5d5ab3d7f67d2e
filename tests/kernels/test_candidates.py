"""The five shipped tasks."""

import pytest

from parity.kernels.files import read_contract, task_path
from parity.kernels.judge import role_problems
from parity.kernels.plan import KernelPlan
from parity.kernels.roles import run_role
from parity.kernels.run import run_task
from parity.kernels.sources import RoleFile
from parity.kernels.tasks import shipped
from parity.store.workspace.rows import read_row
from tests.support.kernels import GPU, PROJECT, needs_gpu, trial

TASKS = ["batched-int8-gemm", "fp8-fused-moe", "hgemm", "int8-preshuffle-gemm", "mla-decode"]


def test_every_task_is_shipped_and_has_a_row_with_a_rocm_target():
    assert shipped() == TASKS
    for task in TASKS:
        row = read_row(PROJECT, task)
        assert (row.kernel, row.targets["rocm"].backend) == (task, "rocm")


@pytest.mark.parametrize("task", TASKS)
def test_a_candidate_passes_in_the_interpreter(task):
    contract = read_contract(PROJECT, task)
    job = RoleFile.candidate(PROJECT, task, None).job(PROJECT, task, contract, "cpu", contract.seed)
    machine, run = run_role(job, list(contract.small), 600, {})
    assert role_problems(contract, "candidate", run) == []
    assert list(run.cases) == list(contract.small)
    assert "triton" in machine.runtime
    for case in run.cases.values():
        assert case.time is None
        assert any(seen.check.startswith("added ") for seen in case.observations)


@pytest.mark.parametrize("task", TASKS)
def test_a_baseline_passes(task):
    for case in read_contract(PROJECT, task).small:
        assert trial("run", task, case=case, file=PROJECT.root / task_path(task, "baseline.py"))[0] == []


@needs_gpu
@pytest.mark.parametrize("task", TASKS)
def test_a_task_passes_at_full_size(task):
    report = run_task(PROJECT, KernelPlan(task, GPU, repeat=120 if task == "mla-decode" else 0))
    assert report.problems == []
    assert all(report.speedup(case) for case in report.contract.cases)
