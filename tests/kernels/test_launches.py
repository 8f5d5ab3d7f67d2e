"""Triton kernels that were written for one card: AMD's options, autotuners and allocations of their own."""

import shutil
from pathlib import Path

import pytest
import torch

from parity.kernels.compiling.gate import compile_task
from parity.kernels.harness.buffers import GuardedAllocations
from parity.store.workspace.root import Workspace
from testkit.project import Project
from tests.support.kernels import GPU, needs_gpu

WAYS = ("tuned", "amd-options", "wrong-configuration", "no-restore", "overrun", "uninitialized", "false-assumption")
ASKS = """
import torch
from candidate import ARCH, run as launch

def run(x, total, way):
    assert x.is_cuda and bool(torch.version.hip) == (ARCH == "gfx950")
    launch(x, total, "amd_options")
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project.new(tmp_path_factory.mktemp("sums"))
    shutil.copytree(Path(__file__).with_name("row_sums"), project.root / "specs/kernels/sums")
    project.parity("kernel", "new", "sums", expect=0)
    return project


@pytest.fixture(scope="module", params=["cpu", pytest.param(GPU, marks=needs_gpu)])
def result(project, request):
    ways = (*WAYS, "libdevice") if request.param == "cpu" else WAYS[:-1]
    cases = [f"--case={way}" for way in ways]
    return project.parity("kernel", "run", "sums", "--backend", request.param, *cases, "--json", expect=1).result


def case(result, name):
    return next(each for each in result["kernel"]["cases"] if each["case"] == name)


@pytest.mark.parametrize(
    ("way", "code", "words"),
    [
        ("wrong-configuration", "error", "autotuner set to BLOCK=16"),
        ("no-restore", "autotuning", "restore_value"),
        ("overrun", "out-of-bounds", "4 bytes after a tensor of its own, float32 [3]"),
        ("uninitialized", "uninitialized", "torch.empty"),
    ],
)
def test_a_fault_that_an_ordinary_call_hides_is_named(result, way, code, words):
    [problem] = [problem for problem in result["problems"] if problem["case"] == way]
    assert problem["code"] == code and words in problem["message"], problem


def test_an_autotuned_kernel_passes_and_its_choice_is_recorded(project, result):
    assert result["cases"]["tuned"] == "pass"
    assert case(result, "tuned")["candidate"]["tuned"]["add_sums"].startswith(("BLOCK=32", "BLOCK=64"))
    assert "; 2 configurations checked" in project.parity("show", result["receipt"], expect=0).out


def test_amd_options_are_left_out_on_another_card_and_listed(result):
    assert result["cases"]["amd-options"] == "pass"
    ignored = ["kpack", "matrix_instr_nonkdim", "waves_per_eu"] if result["target"] == "cuda" else []
    assert case(result, "amd-options")["candidate"]["ignored_options"] == ignored


@pytest.mark.parametrize("result", ["cpu"], indirect=True)
def test_the_interpreter_tells_what_it_finds_from_what_it_cannot_run(result):
    [advisory] = result["kernel"]["advisories"]
    assert (result["cases"]["false-assumption"], advisory["check"]) == ("pass", "false_assumption")
    assert "candidate.py, line 16" in advisory["message"]
    assert result["cases"]["libdevice"] == "not-run"
    assert any("interpreter cannot run" in label for label in result["labels"])


@pytest.mark.parametrize("arch", ["gfx950", "sm_90"])
def test_a_launcher_that_asks_about_its_card_compiles_without_one(project, arch):
    project.write("asks.py", ASKS)
    report = compile_task(Workspace(project.root), "sums", arch, str(project.root / "asks.py"), 600)
    assert (report.verdict, {kernel.kernel for kernel in report.kernels}) == ("pass", {"add_sums"})


def test_a_launchers_own_tensors_hold_nan_or_zeros_as_it_asked():
    x = torch.ones(2, 3)
    with GuardedAllocations(x.device) as allocations:
        empty = [torch.empty(2, 3), torch.empty_like(x, dtype=torch.bfloat16), x.new_empty(6)]
        zeros, columns = torch.zeros_like(x), torch.empty_like(x.T)
    assert all(one.isnan().all() for one in empty) and not zeros.any()
    assert (columns.stride(), allocations.stray_write()) == (x.T.stride(), None)


def test_a_compiled_step_still_runs_among_guarded_allocations():
    def halves(x):
        return torch.empty_like(x).copy_(x).unflatten(0, (2, -1)) + x.new_zeros(1)

    compiled, x = torch.compile(halves, backend="eager", fullgraph=True), torch.arange(4.0)
    compiled(x)
    with GuardedAllocations(x.device):
        assert torch.equal(compiled(x), x.view(2, 2))
