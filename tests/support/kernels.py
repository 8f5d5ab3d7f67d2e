"""Puts one kernel through the harness in this process, which saves starting torch for each."""

from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from parity.kernels.harness.loading import load_kernel
from parity.kernels.harness.task import Task
from parity.kernels.harness.trial import Trial
from parity.kernels.judge import role_problems
from parity.schema.kernel import RoleRun
from parity.workspace.kernels import read_contract, task_path
from parity.workspace.root import Workspace

PROJECT = Workspace(Path(__file__).parents[2])
FAULTY = PROJECT.root / "tests/kernels/faulty.py"
GPU = "rocm" if torch.version.hip else "cuda"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")


def trial(function, task="hgemm", *, case=None, device="cpu", repeat=0, folder=None, timed=None, **timing):
    """The problems of one of the faulty kernels, and its run."""
    contract = read_contract(PROJECT, task)
    contract = replace(contract, timing=replace(contract.timing, **timing))
    case = case or next(iter(contract.small if device == "cpu" else contract.cases))
    opened = Task(folder or PROJECT.root / task_path(task), contract, torch.device(device), contract.seed)
    kernel = load_kernel(FAULTY, function, "cpu")
    tried = Trial(opened, case, kernel, FAULTY, timed=device != "cpu" if timed is None else timed)
    run = tried.check(repeat)
    run = tried.time() if tried.timeable else run
    return role_problems(contract, "candidate", RoleRun({case: run})), run
