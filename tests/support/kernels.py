"""Puts one kernel through the harness in this process, which saves starting torch for each."""

from itertools import count
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from parity.kernels import compare, peers, roles, shapes
from parity.kernels import run as kernel_run
from parity.kernels.files import read_contract, task_path
from parity.kernels.harness.checker import CaseChecker
from parity.kernels.harness.loading import RoleFailed, load_kernel
from parity.kernels.harness.task import KernelTask
from parity.kernels.harness.worker import check_case
from parity.kernels.judge import role_problems
from parity.kernels.workers import GpuLock
from parity.store.records.codec import convert, parse_toml
from parity.store.records.kernel_contract import Contract
from parity.store.records.kernel_report import CaseRun, Machine, Observation, RoleRun, Samples
from parity.store.workspace.root import Workspace

PROJECT = Workspace(Path(__file__).parents[2])
FAULTY = PROJECT.root / "tests/kernels/faulty.py"
GPU = "rocm" if torch.version.hip else "cuda"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")


def trial(
    function,
    task="hgemm",
    *,
    case=None,
    device="cpu",
    repeat=0,
    folder=None,
    timed=None,
    file=FAULTY,
    launches=0,
    **timing,
):
    """The problems of one of the faulty kernels, and its run."""
    contract = read_contract(PROJECT, task)
    if folder and (folder / "contract.toml").exists():
        contract = convert(parse_toml((folder / "contract.toml").read_bytes(), ""), Contract, "")
    contract = replace(contract, timing=replace(contract.timing, **timing))
    contract = replace(contract, checks={}) if folder and not (folder / "checks.py").exists() else contract
    case = case or next(iter(contract.small if device == "cpu" else contract.cases))
    opened = KernelTask(folder or PROJECT.root / task_path(task), contract, torch.device(device), contract.seed)
    kernel = load_kernel(file, function, "cpu")
    tried = CaseChecker(
        opened,
        case,
        kernel,
        file,
        timed=device != "cpu" if timed is None else timed,
        launches=launches,
        preparations=getattr(kernel, "preparations", None),
    )
    with GpuLock(device) as card:
        card.share()
        run = tried.check(repeat)
        if tried.timeable:
            with card.alone():
                run = tried.time()
    return role_problems(contract, "candidate", RoleRun({case: run})), run


def checked_case(time):
    """What a correct role reports for one timed case, for tests that stand in for a GPU."""
    direct = ["first call", "new addresses", "new values", "inputs restored"]
    checks = [*direct, "first call, as measured", "new values, as measured", "timed calls", "unseen draws"]
    planted = {"zeros": 1.0, "scale": 0.02, "tail": 0.002}
    return CaseRun([Observation(check, [0.0]) for check in checks], time, planted=planted, launches=3000 if time else 0)


def _with_stand_in_timing(done):
    timed, own = checked_case(Samples(2, [], [1.0] * 100, [1.0])), {seen.check for seen in done.observations}
    added = [seen for seen in timed.observations if seen.check not in own]
    return replace(done, observations=[*done.observations, *added], time=timed.time, launches=timed.launches)


def run_here(job, cases, seconds, env, on_case=None, process=None):
    """In place of `run_role`: the same checks, on a plain torch kernel, with no process of their own."""
    task, file = KernelTask(Path(job.folder), job.contract, torch.device("cpu"), job.seed), Path(job.file)
    kernel = load_kernel(file, job.function, "cpu")
    try:
        run = RoleRun({case: check_case(job, task, case, kernel)[1] for case in cases})
    except RoleFailed:
        run = RoleRun(implemented=False)
    if job.backend != "cpu":
        run = replace(run, cases={case: _with_stand_in_timing(done) for case, done in run.cases.items()})
    return Machine("here", {"name": "this process"}, {"torch": str(torch.__version__)}), run


def add_tasks(project, monkeypatch, *tasks, apart=()):
    """Copy tasks, each with its baseline for a candidate. Only the files in `apart` get a process.

    Shapes are drawn with the seeds 0, 1 and so on, and no launches are compared unless a test asks for that.
    """
    project.parity("kernel", "copy", *tasks, expect=0)
    for task in tasks:
        project.write(task_path(task, "candidate.py"), project.read(task_path(task, "baseline.py")))

    def run_role(job, *rest, **options):
        return (roles.run_role if Path(job.file).name in apart else run_here)(job, *rest, **options)

    monkeypatch.setattr("parity.kernels.run.run_role", run_role)
    monkeypatch.setattr(shapes, "new_seed", count().__next__)
    for module in (compare, kernel_run, peers):
        monkeypatch.setattr(module, "LEAST_LAUNCHES", 0)
    project.commit("Add kernel tasks")
    return project
