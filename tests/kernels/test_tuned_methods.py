"""The code that only a tuned card's tiles reach, in Triton's interpreter."""

import os
import subprocess
import sys

import pytest

from tests.support.kernels import PROJECT

METHODS = {
    "slabs": ("batched-int8-gemm", "24x40x256", "integers", ("slabs", 32, 32, 128, 4, 1, 2)),
    "parts": ("batched-int8-gemm", "24x40x256", "integers", ("separate", 32, 64, 256, 4, 2, 1)),
    "descriptors": ("int8-preshuffle-gemm", "fp8-70x48x208", "integers", (64, 32, 128, 4, 2, True)),
    "hgemm-descriptors": ("hgemm", "70x40x208", "wide_a", (16, 32, 64, 4, 2, True)),
    "several-passes": ("fp8-fused-moe", "3x256", "crowded_experts", (128, 4, 2, 128, 256, 4, 2, 2)),
}

# The interpreter is chosen when Triton is imported, so this needs a process of its own.
SCRIPT = f"""
import sys, torch
from pathlib import Path
from parity.kernels.files import read_contract, task_path
from parity.kernels.harness.buffers import Slot
from parity.kernels.harness.interpreter import patch_interpreter
from parity.kernels.harness.loading import launching, load_module
from parity.kernels.harness.outputs import read
from parity.kernels.harness.task import KernelTask
from parity.store.workspace.root import Workspace

patch_interpreter()
for method, (name, case, check, tiles) in {METHODS}.items():
    sys.path.append(task_path(name))
    task = KernelTask(Path(task_path(name)), read_contract(Workspace(Path.cwd()), name), torch.device("cpu"), 0)
    candidate = load_module(Path(task_path(name, "candidate.py")))
    candidate.choose_tiles = lambda *_: candidate.Tiles(*tiles)
    changes = task.added_draws(case, task.draw(case, "first"))
    slot = Slot(next(draw for label, draw in changes if label == "added " + check))
    launching(candidate.launches, "cpu")(**slot.arguments())
    print(method, slot.stray_write() or read(slot.outputs["out"], slot.draw.answers["out"]))
"""


@pytest.fixture(scope="module")
def readings():
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-Bc", SCRIPT], cwd=PROJECT.root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(line.split(maxsplit=1) for line in done.stdout.splitlines())


@pytest.mark.parametrize("method", METHODS)
def test_a_method_gives_the_reference_answer(readings, method):
    assert float(readings[method]) <= (0 if METHODS[method][2] in ("integers", "wide_a") else 0.01)
