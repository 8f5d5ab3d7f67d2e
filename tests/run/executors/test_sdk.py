"""ROCm trees, compile caches and profilers, against stand-in folders and programs."""

import json
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from parity.errors import BadInput
from parity.kernels import tools
from parity.kernels.harness import once
from parity.run.status.doctor import runtime_checks
from parity.store.host import sdk
from tests.support.kernels import add_tasks, run_here
from tests.support.team import ROW

# It writes where the real one would, and then becomes the program.
PROFILER = """
import json, os, pathlib, sys
argv = sys.argv
if "--export" in argv:
    at = argv.index("--export") + 1
    file, program = pathlib.Path(argv[at] + ".ncu-rep"), argv[at + 1 :]
else:
    file, program = pathlib.Path(argv[argv.index("--output-directory") + 1], "trace.csv"), argv[argv.index("--") + 1 :]
file.write_text(json.dumps([argv[0], os.environ.get("LD_LIBRARY_PATH"), *argv[1:]]))
os.execvp(program[0], program)
"""


@pytest.fixture(autouse=True)
def no_rocm(tmp_path, monkeypatch):
    for name in ("ROCM_PATH", "ROCM_HOME", "HIP_PATH", "LD_LIBRARY_PATH", "PARITY_IMAGE", sdk.TREE_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sdk, "SYSTEM_TREE", tmp_path / "opt/rocm")


def tree(path):
    (path / "lib").mkdir(parents=True)
    (path / "lib/libamd_comgr.so.3").touch()
    return path.resolve()


@pytest.fixture
def trees(tmp_path, monkeypatch):
    """As in a ROCm 10 image whose variables name the devel tree."""
    core, devel = (tree(tmp_path / "site" / name) for name in ("_rocm_sdk_core", "_rocm_sdk_devel"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("ROCM_PATH", str(devel))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{devel}/lib:/other/lib:{devel}/lib/llvm/lib")
    return core, devel


def doctor():
    return {check.name: (check.state, check.detail) for check in runtime_checks()}


def test_core_is_chosen_and_the_other_tree_leaves_the_loaders_path(trees, monkeypatch):
    core, devel = trees
    (devel / "lib/libhook.so").symlink_to(core / "lib/libamd_comgr.so.3")
    monkeypatch.setenv("LD_PRELOAD", f"{devel}/lib/libhook.so /other/libmine.so")
    env = sdk.job_environment("rocm")
    assert (env["ROCM_PATH"], env["LD_LIBRARY_PATH"]) == (str(core), f"{core}/lib:/other/lib")
    assert (env["LD_PRELOAD"], env["PATH"].split(":")[0]) == ("/other/libmine.so", f"{core}/bin")
    assert "ROCM_PATH" not in sdk.job_environment("cuda")


def test_compilers_get_the_devel_tree_while_libraries_come_from_core(trees):
    core, devel = trees
    (devel / "include").mkdir()
    env = sdk.job_environment("rocm")
    assert {env[name] for name in ("ROCM_PATH", "ROCM_HOME", "HIP_PATH")} == {str(devel)}
    assert (env["LD_LIBRARY_PATH"], env["PATH"].split(":")[0]) == (f"{core}/lib:/other/lib", f"{core}/bin")
    assert doctor()["rocm build tree"] == ("ok", str(devel)) and "ROCM_PATH" not in doctor()["rocm mixture"][1]


def test_aiters_prebuilt_kernels_are_in_its_cache_and_a_rebuilt_one_stays(tmp_path, monkeypatch):
    (jit := tmp_path / "site/aiter/jit").mkdir(parents=True)
    (tmp_path / "own").mkdir()
    for path in (jit.parent / "__init__.py", jit / "gemm.so", jit / "moe.so", tmp_path / "own/mla.so"):
        path.write_text("prebuilt")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("AITER_JIT_DIR", str(tmp_path / "own"))
    cache = Path(sdk.job_environment("rocm")["AITER_JIT_DIR"])
    (cache / "moe.so").unlink()
    (cache / "moe.so").write_text("rebuilt")
    sdk.job_environment("rocm")
    found = {path.name: path.read_text() for path in cache.iterdir()}
    assert found == {"gemm.so": "prebuilt", "mla.so": "prebuilt", "moe.so": "rebuilt"}


def test_a_rocm_profile_is_paused_outside_the_kernel(jobs, trees, programs, monkeypatch):
    add_tasks(jobs, monkeypatch, "hgemm")
    programs(trees[0] / "bin/rocprofv3", PROFILER)
    run = ("kernel", "run", "hgemm", "--backend", "rocm", "--case", "70x40x208", "--profile", "--json")
    assert "librocprofiler-sdk-roctx" in jobs.parity(*run, expect=3).result["reason"]
    (trees[0] / "lib/librocprofiler-sdk-roctx.so.1").touch()
    monkeypatch.setattr(tools, "once_command", lambda job, cases: ["true"])
    assert "--marker-trace" in trace_of(jobs, jobs.parity(*run, expect=0).result)

    seen = []
    roctx = SimpleNamespace(
        roctxProfilerPause=lambda _: seen.append("pause"), roctxProfilerResume=lambda _: seen.append("resume")
    )
    task = SimpleNamespace(inputs=lambda *_: seen.append("inputs"), arguments=lambda *_: {})
    monkeypatch.setattr(once.ctypes, "CDLL", lambda path: roctx)
    monkeypatch.setattr(once, "LAUNCHES", SimpleNamespace(watch=str))
    monkeypatch.setattr(once, "open_device", lambda backend: (SimpleNamespace(type="cpu"), "gfx950", None))
    monkeypatch.setattr(once, "open_task", lambda *_: task)
    monkeypatch.setattr(once, "load_kernel", lambda *_: lambda: seen.append("kernel"))
    job = SimpleNamespace(backend="rocm", file="k.py", function=None, contract=SimpleNamespace(small={}))
    once.call_each(job, ["one", "two"])
    assert seen == ["pause", *["inputs", "resume", "kernel", "pause"] * 2]


def test_doctor_shows_the_tree_and_warns_only_of_a_mixture(trees, monkeypatch):
    core, devel = trees
    assert doctor()["rocm tree"] == ("ok", f"{core}; not used: {devel}")
    state, detail = doctor()["rocm mixture"]
    assert (state, f"LD_LIBRARY_PATH names {devel}" in detail) == ("warning", True)
    for name, value in sdk.job_environment("rocm").items():
        monkeypatch.setenv(name, value)
    assert "rocm mixture" not in doctor()


def test_a_single_system_tree_leaves_the_loader_alone():
    assert doctor()["rocm tree"][0] == "missing"
    system = tree(sdk.SYSTEM_TREE)
    env = sdk.job_environment("rocm")
    assert (env["ROCM_PATH"], "LD_LIBRARY_PATH" in env) == (str(system), False)


def test_a_tree_can_be_named(trees, monkeypatch, tmp_path):
    monkeypatch.setenv(sdk.TREE_VARIABLE, str(trees[1]))
    assert sdk.find_rocm().others == [trees[0]]
    monkeypatch.setenv(sdk.TREE_VARIABLE, str(tmp_path))
    with pytest.raises(BadInput, match="libamd_comgr"):
        sdk.find_rocm()


def test_caches_are_kept_apart_by_abi_image_and_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    found = [sdk.cache_environment()]
    monkeypatch.setenv("PARITY_IMAGE", f"image@sha256:{'1' * 64}")
    found.append(sdk.cache_environment())
    monkeypatch.setattr(sdk, "installed", lambda: ["triton-3.9.0"])
    found.append(sdk.cache_environment())
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: "cpython-314-x86_64-linux-gnu")
    found.append(sdk.cache_environment())
    assert all(len({each[variable] for each in found}) == 4 for variable in found[0])
    assert found[-1]["TRITON_CACHE_DIR"].startswith(f"{tmp_path}/cpython-314")
    monkeypatch.setenv("TRITON_CACHE_DIR", found[-1]["TRITON_CACHE_DIR"])
    monkeypatch.setattr(sdk, "installed", lambda: ["triton-3.9.0", "requests-2.0"])
    assert sdk.cache_environment() == found[-1]


def watched(jobs, backend, *flags, expect=0):
    command = [sys.executable, "engine/main.py", "one", "LD_LIBRARY_PATH", "TRITON_CACHE_DIR"]
    jobs.set_target(ROW, "one", backend=backend, env={"DEVICE": backend}, command=command)
    return jobs.parity("run", ROW, "--target", "one", "--json", *flags, expect=expect).result


def trace_of(project, result):
    [file] = (project.root / result["labels"][-1].removeprefix("trace in ")).iterdir()
    assert file.is_relative_to(project.root / ".parity/receipts")
    return json.loads(file.read_text())


def test_a_model_job_and_rocprofv3_get_the_same_tree(jobs, trees, programs):
    core = trees[0]
    programs("rocprofv3", "raise SystemExit('the one on PATH belongs to another tree')")
    programs(core / "bin/rocprofv3", PROFILER)
    result = watched(jobs, "rocm", "--profile")
    assert trace_of(jobs, result)[:2] == [f"{core}/bin/rocprofv3", f"{core}/lib:/other/lib"]
    runtime = json.loads(jobs.read(f".parity/receipts/{result['receipt']}.json"))["identity"]["runtime"]
    assert (runtime["seen"]["LD_LIBRARY_PATH"], runtime["rocm_tree"]) == (f"{core}/lib:/other/lib", core.name)


@pytest.mark.parametrize("backend", ["cuda", "rocm"])
def test_a_gpu_job_gets_its_runtimes_cache(jobs, trees, backend):
    result = watched(jobs, backend)
    seen = json.loads(jobs.read(f".parity/receipts/{result['receipt']}.json"))["identity"]["runtime"]["seen"]
    assert seen["TRITON_CACHE_DIR"] == sdk.job_environment(backend)["TRITON_CACHE_DIR"]
    assert ("_rocm_sdk_devel" in seen["LD_LIBRARY_PATH"]) == (backend == "cuda")


def test_a_kernel_is_profiled_apart_from_its_gate(jobs, programs, monkeypatch):
    add_tasks(jobs, monkeypatch, "hgemm")
    programs("ncu", PROFILER)
    monkeypatch.setattr("parity.kernels.run.run_role", run_here)
    monkeypatch.setattr(tools, "once_command", lambda job, cases: ["true", *cases])
    flags = ("--backend", "cuda", "--case", "70x40x208", "--profile", "--json")
    argv = trace_of(jobs, jobs.parity("kernel", "run", "hgemm", *flags, expect=0).result)
    assert (argv[argv.index("--clock-control") + 1], argv[-2:]) == ("none", ["true", "70x40x208"])


def test_profiling_needs_a_gpu_target_and_its_profiler(jobs, trees):
    assert "cuda or rocm" in watched(jobs, "cpu", "--profile", expect=3)["reason"]
    assert "rocprofv3, which is not installed" in watched(jobs, "rocm", "--profile", expect=3)["reason"]
