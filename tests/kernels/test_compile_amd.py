"""Compiling HIP and FlyDSL without a card, with the real compilers, and building a HIP candidate."""

import importlib.util
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from parity.errors import BadInput, CannotRun
from parity.kernels.compiling import gate
from parity.kernels.harness.file_access import FILE_ACCESS
from parity.kernels.harness.loading import load_kernel
from parity.kernels.hip import toolchain
from parity.store.host import sdk
from parity.store.workspace.root import Workspace
from testkit.project import CHECKOUT
from testkit.tools import need_tool

EXAMPLES = CHECKOUT / "examples/kernels"
KERNEL = 'extern "C" __attribute__((global)) void'
SCALAR = f"{KERNEL} scale(float* a) {{ a[0] *= a[1]; }}\n"


@pytest.fixture
def clang(monkeypatch):
    folder = Path(need_tool("clang-offload-bundler-22", ".tools/clang/bin")).parent
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return folder


@pytest.fixture
def bare(clang, monkeypatch):
    """Without HIP's headers, which take most of a small file's time, and without the controls."""
    monkeypatch.setattr(toolchain, "triton_amd_folder", lambda: None)
    monkeypatch.setattr(gate, "check_controls", lambda language, arch: None)


@pytest.fixture
def flydsl():
    if not importlib.util.find_spec("flydsl"):
        (pytest.fail if os.environ.get("PARITY_REQUIRE_TOOLS") else pytest.skip)("needs the extra `flydsl`")


def compiled(project, source, *flags, expect, arch="gfx950"):
    done = project.parity("kernel", "compile", "--source", source, "--arch", arch, "--json", *flags, expect=expect)
    return done.json["results"][0] if "results" in done.json else done.json["error"]


def codes(report):
    return [problem["code"] for problem in report["problems"]]


def test_the_hip_example_compiles_as_a_candidate_and_the_controls_are_caught(hgemm, clang):
    arguments = ("hgemm", "--candidate", EXAMPLES / "hgemm.hip", "--arch", "gfx950", "--json")
    [report] = hgemm.parity("kernel", "compile", *arguments, expect=0).json["results"]
    [kernel] = report["kernels"]
    assert (kernel["kernel"], kernel["shared"], kernel["spills"]) == ("multiply", 4096, 0)
    assert list(kernel["matrix"]) == ["v_mfma_f32_16x16x16_bf16"] and kernel["registers"] > 4
    assert (report["controls"], report["compilers"][0][:6]) == (["HIP"], "clang ")
    assert hgemm.status("hgemm", "rocm") == "not-run"


def test_every_kernel_of_a_file_is_checked(empty, bare):
    report = compiled(empty, gate.CONTROLS / "known-bad.hip", expect=1)
    assert [kernel["kernel"] for kernel in report["kernels"]] == ["sound", "spill", "no_matrix"]
    assert codes(report) == ["spill"] and report["kernels"][1]["spills"] > 100


@pytest.mark.parametrize(
    ("source", "flags", "code", "words"),
    [
        (SCALAR, ["--matrix"], "no-matrix", "matrix instruction"),
        (f"{KERNEL} k(int* a) {{ volatile int b[999]; b[a[0]] = 1; a[1] = b[a[2]]; }}", [], "spill", "scratch memory"),
        (f"{SCALAR}{KERNEL} k() {{ wrong(); }}", [], "compile", "a b.hip, line 2: use of undeclared identifier"),
        ('#include "gone.h"', [], "compile", "'gone.h' file not found"),
    ],
)
def test_a_faulty_source_fails_for_its_own_reason(empty, bare, source, flags, code, words):
    [problem] = compiled(empty, empty.write("a b.hip", source), *flags, expect=1)["problems"]
    assert problem["code"] == code and words in problem["message"]


def test_lds_is_held_to_each_architecture(empty, bare):
    source = empty.write("k.hip", (gate.CONTROLS / "known-bad-lds.hip").read_text().replace("64 << 10", "32 << 10"))
    assert compiled(empty, source, expect=0)["kernels"][0]["shared"] == 128 << 10
    assert codes(compiled(empty, source, expect=1, arch="gfx942")) == ["lds"]


def test_a_matrix_instruction_in_a_called_function_counts(empty, bare):
    source = (gate.CONTROLS / "known-bad.hip").read_text().split("// It keeps")[0]
    source = source.replace("KERNEL void sound", "__attribute__((device, noinline)) void product")
    source += "KERNEL void caller(const Shorts* a, Floats* out) { product(a, out); }\n" + SCALAR
    report = compiled(empty, empty.write("k.hip", source), "--matrix", expect=0)
    assert [bool(kernel["matrix"]) for kernel in report["kernels"]] == [True, False]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("#include <hipblas/hipblas.h>", "hipblas/hipblas.h, which ROCm has"),
        ("#include <c10/hip/HIPStream.h>", "a ROCm build of torch"),
        ("template <int N> __attribute__((global)) void k() {}", "defines no __global__ function"),
        (f'extern "C" __attribute__((device)) void other();\n{KERNEL} k() {{ other(); }}', "k uses other"),
    ],
)
def test_what_cannot_be_checked_here_is_no_pass_and_no_failure(empty, bare, source, words):
    assert words in compiled(empty, empty.write("k.hip", source), expect=3)


def test_headers_come_from_include(empty, bare):
    empty.write("headers/hipblas/hipblas.h", SCALAR)
    compiled(empty, empty.write("k.hip", "#include <hipblas/hipblas.h>"), "--include", "headers", expect=0)


def test_a_missing_compiler_or_a_wrong_architecture_is_named(empty, monkeypatch):
    source = empty.write("k.hip", SCALAR)
    assert "only for AMD's" in compiled(empty, source, expect=2, arch="sm_90")
    assert "there is no file" in compiled(empty, "gone.hip", expect=2)
    monkeypatch.setenv("PATH", str(empty.root))
    monkeypatch.setattr(toolchain, "find_rocm", lambda: None)
    assert "a clang++ on PATH" in compiled(empty, source, expect=3)


@pytest.mark.parametrize(
    ("old", "new", "control"),
    [("256", "8", "spill"), ("64 << 10", "64", "lds"), ("__builtin_amdgcn_mfma", "out[1]; //", "sound")],
)
def test_a_misjudged_control_stops_a_pass(empty, clang, monkeypatch, tmp_path, old, new, control):
    for path in gate.CONTROLS.glob("*.hip"):
        (tmp_path / path.name).write_text(path.read_text().replace(old, new))
    monkeypatch.setattr(gate, "CONTROLS", tmp_path)
    monkeypatch.setattr(toolchain, "triton_amd_folder", lambda: None)
    assert f"the HIP control '{control}' shows" in compiled(empty, empty.write("k.hip", SCALAR), expect=3)


def test_the_flydsl_example_compiles_as_a_candidate_and_the_controls_are_caught(hgemm, flydsl):
    contract = hgemm.read("specs/kernels/hgemm/contract.toml").split("[cases]")[0]
    hgemm.write("specs/kernels/hgemm/contract.toml", contract + "[cases]\none = { m = 64, n = 256, k = 512 }\n")
    report = gate.compile_task(Workspace(hgemm.root), "hgemm", "gfx950", str(EXAMPLES / "hgemm_flydsl.py"), 600)
    [kernel] = report.kernels
    assert (report.verdict, report.controls, kernel.language) == ("pass", ["FlyDSL"], "FlyDSL")
    assert list(kernel.matrix) == ["v_mfma_f32_16x16x16_bf16"]


VARIANTS = """
import flydsl.compiler as flyc
import flydsl.expr as fx
import torch

@flyc.kernel
def copy(data: fx.Tensor):
    data[0] = data[1]

@flyc.jit
def launch(data: fx.Tensor, lds: fx.Constexpr[int]):
    copy(data).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=lds)

def main():
    for lds in (100_000, 64):
        launch(torch.empty(2, device="meta"), lds)
"""


def test_a_later_variant_of_a_flydsl_kernel_does_not_hide_an_earlier_one(empty, flydsl):
    report = compiled(empty, empty.write("k.py", VARIANTS), expect=1, arch="gfx942")
    assert ([kernel["shared"] for kernel in report["kernels"]], codes(report)) == ([100_000, 64], ["lds"])


CANDIDATE = """
#include <parity.h>
#include "factor.h"

__global__ void unused(float* a) { *a = 0; }

extern "C" hipError_t run(const ParityCall& call) {
    const auto &a = call["a"], &out = call["out"];
    for (int i = 0; i < a.shape[0]; ++i)
        out.as<float>()[i] = a.as<float>()[i * a.strides[0]] * FACTOR * call["scale"].real + long(call.stream);
    return hipError_t(call["status"].integer);
}
"""


@pytest.fixture
def rocm_tree(clang, tmp_path, monkeypatch):
    """A ROCm tree of a real compiler and real headers. Its runtime is a stand-in that launches nothing."""
    tree, amd = tmp_path / "rocm", toolchain.triton_amd_folder()
    for folder in ("lib", "llvm/bin", "amdgcn/bitcode", "share/hip"):
        (tree / folder).mkdir(parents=True)
    (tree / "lib/libamd_comgr.so").touch()
    (tree / "include").symlink_to(amd / "include")
    (tree / "share/hip/version").write_text("HIP_VERSION_MAJOR=7\nHIP_VERSION_MINOR=1\nHIP_VERSION_PATCH=0\n")
    (wrapper := tree / "llvm/bin/clang++").write_text(f'#!/bin/sh\nexec {clang}/clang++ -nogpulib "$@"\n')
    wrapper.chmod(0o755)
    names = ["__hipRegisterFatBinary", "__hipUnregisterFatBinary", "__hipRegisterFunction", "hipLaunchKernel"]
    runtime = "".join(f'extern "C" void* {name}() {{ return 0; }}' for name in [*names, "__hipPopCallConfiguration"])
    command = [clang / "clang++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tree / "lib/libamdhip64.so"]
    subprocess.run([*command, f"-Wl,-soname,{tree}/lib/libamdhip64.so"], input=runtime, text=True, check=True)
    monkeypatch.setenv(sdk.TREE_VARIABLE, str(tree))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=100))
    monkeypatch.setattr(FILE_ACCESS, "executed", set())


def test_a_hip_candidate_is_built_with_the_tree_and_gets_its_arguments_by_name(rocm_tree, tmp_path):
    (folder := tmp_path / "my kernels").mkdir()
    (folder / "factor.h").write_text("#define FACTOR 2\n")
    (folder / "k.hip").write_text(CANDIDATE)
    kernel, out = load_kernel(folder / "k.hip", None, "gfx950"), torch.zeros(3)
    kernel(status=0, a=torch.arange(6.0)[::2], scale=0.25, out=out)
    assert out.tolist() == [100, 101, 102] and folder / "factor.h" in FILE_ACCESS.executed
    with pytest.raises(RuntimeError, match="HIP error 98"):
        kernel(status=98, a=out, scale=1.0, out=out)
    with pytest.raises(BadInput, match="'scale' is a str"):
        kernel(scale="half")


def test_a_hip_candidate_does_not_run_on_a_cpu():
    with pytest.raises(CannotRun, match="only on an AMD card"):
        load_kernel(EXAMPLES / "hgemm.hip", None, "cpu")
