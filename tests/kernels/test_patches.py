"""A transformers target with a patch, and the proof that the patched code ran."""

import json
import subprocess
import sys

import msgspec
import pytest

from parity.kernels.patches import engine, worker
from parity.store.ledger import receipts
from testkit.project import CHECKOUT
from tests.support.kernels import GPU, add_tasks, needs_gpu

CANDIDATE = "specs/kernels/hgemm/candidate.py"
LINEAR = (CHECKOUT / "specs/patches/linear.py").read_text()
PLAIN = "def run(out, a, b):\n    out.copy_(a @ b.T)\n"
FAULTY = """
import runpy
from pathlib import Path

right = runpy.run_path(str(Path(__file__).with_name("candidate_right.py")))["launches"]


def launches(arch, out, a, b):
    a = a.clone()
    a[:, -16:] = 0
    yield from right(arch, out, a, b)
"""
"""The shipped candidate, without the last 16 terms of each sum."""


class InThisProcess:
    """In place of the worker's process, which saves importing torch for each run."""

    def __init__(self, *arguments, **options):
        self.answer = worker.PatchWorker().answer

    close_and_wait = stop = tail = lambda *arguments: ""


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(engine, "Child", InThisProcess)
    monkeypatch.setattr(engine, "ask", lambda child, line, seconds, kind: child.answer(line))
    monkeypatch.setattr(worker.LAUNCHES, "watch", lambda arch: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)


def run(project, source, expect, *flags, function="patch", **keys):
    project.write("specs/patches/own.py", source)
    project.set_target("tiny", "patched", engine="transformers", patch=f"specs/patches/own.py:{function}", **keys)
    done = project.parity("run", "tiny", "--target", "patched", "--json", *flags, expect=expect)
    return done.result if done.json["results"][0].get("receipt") else done.text


def run_hgemm(project, expect, *flags, source=LINEAR, **keys):
    return run(project, source, expect, *flags, function="use_hgemm", kernel_row="hgemm", **keys)


@pytest.fixture
def both(project, monkeypatch):
    add_tasks(project, monkeypatch, "hgemm")
    project.write(CANDIDATE, PLAIN)
    return project


def test_a_kernel_in_a_model_passes_and_a_changed_candidate_makes_both_rows_stale(both, here, tmp_path):
    both.parity("kernel", "run", "hgemm", "--backend", "cpu", expect=0)
    result = run_hgemm(both, 0)
    identity = both.receipt(result["receipt"])["identity"]
    assert identity["patch"]["files"] == [CANDIDATE, "specs/patches/own.py"]
    assert identity["patch"]["called"] == ["candidate.py:run", "own.py:KernelLinear.forward"]
    assert {CANDIDATE, "specs/patches/own.py"} <= identity["executables"].keys()
    # Each of eight steps has two layers of seven products, and the head.
    assert "120 calls of the candidate of hgemm" in result["labels"]
    assert "its candidate runs in tiny patched, which is passing" in both.parity("status", "hgemm").out
    assert "patched runs the candidate of hgemm, which is passing on cpu" in both.parity("status", "tiny").out

    both.write(CANDIDATE, PLAIN + "# edited\n")
    assert (both.status("hgemm", "cpu"), both.status("tiny", "patched")) == ("stale", "stale")
    assert "changed since: candidate" in both.parity("status", "tiny").out
    [link] = both.parity("status", "hgemm", "--json").json["rows"][0]["links"]
    assert (link["row"], link["status"], link["kernel_status"]) == ("tiny", "stale", "stale")
    for flag in ("--markdown", "--html"):
        both.parity("report", flag, tmp_path / "report")
        assert "its candidate runs in tiny patched, which is stale" in (tmp_path / "report").read_text()

    both.write(CANDIDATE, PLAIN)
    assert both.status("tiny", "patched") == "passing"
    both.write("specs/patches/own.py", LINEAR + "# edited\n")
    assert "changed since: patch" in both.parity("status", "tiny").out and both.status("hgemm", "cpu") == "passing"


def test_a_kernel_that_is_off_by_half_a_percent_fails_the_model(both, here):
    both.write(CANDIDATE, PLAIN.replace("b.T", "b.T * 1.005"))
    assert run_hgemm(both, 1)["finding"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("isinstance(module, torch.nn.Linear)", "False", "never called the candidate of hgemm"),
        ("self.hgemm(out=out, a=rows, b=self.weight)", "out = rows @ self.weight.T", "never called the candidate"),
        ("out = out.view(*x.shape[:-1], -1)", "out = x @ self.weight.T", "its result is not used"),
    ],
)
def test_a_candidate_that_plays_no_part_is_no_pass(both, here, old, new, reason):
    assert old in LINEAR
    result = run_hgemm(both, 3, source=LINEAR.replace(old, new))
    assert result["verdict"] == "not-run" and reason in result["inconclusive"]
    assert both.status("tiny", "patched") == "not-run"


HOOK = "    model.lm_head.register_forward_hook(lambda *arguments: None)\n"
UNUSED = "    model.spare = torch.nn.Module()\n    model.spare.forward = fast\n"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("    pass\n", "changed none of the code"),
        ("    fast(model.lm_head.weight)\n", "changed none of the code"),
        ("    model.lm_head.foward = fast\n", "changed none of the code"),
        (UNUSED, "never called own.py:fast"),
        (HOOK + UNUSED, "never called own.py:fast"),
        (HOOK, None),
        ("    model.model.layers[0].mlp.act_fn = torch.nn.SiLU()\n", None),
    ],
)
def test_a_patch_passes_only_if_what_it_put_in_place_ran(project, here, body, reason):
    result = run(project, f"import torch\ndef fast(x):\n    return x\ndef patch(model):\n{body}", 3 if reason else 0)
    assert reason in result["inconclusive"] if reason else result["labels"] == ["patched by specs/patches/own.py:patch"]


FALLS_BACK = """
import numpy
import torch

def fast(x, weight):
    assert WORKS
    return x @ weight.T

def supported(x):
    return WORKS

WORKS = {works}
optional = fast if WORKS else None

def patch(model):
    weight, bias, original = model.lm_head.weight, model.lm_head.bias, model.lm_head.forward

    def forward(x):
        if bias is not None:
            raise ValueError(bias.to(x.dtype))
        {body}

    model.lm_head.forward = forward
"""
IMPORTS = """try:
            if not WORKS:
                import no_such_kernels
        except ImportError:
            pass
        return x @ weight.T"""
IF = "if supported(x):\n            return {}\n        return {}"


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (IF.format("fast(x, weight)", "torch.nn.functional.linear(x, weight)"), "fast in own.py, line 22"),
        ("return optional(x, weight) if optional else x @ weight.T", "optional in own.py"),
        (
            "try:\n            return fast(x, weight)\n        except AssertionError:\n            return original(x)",
            "fast",
        ),
        (IMPORTS, "no_such_kernels in own.py"),
        (IF.format("torch.matmul(x, weight.T)", "original(x)"), "torch.matmul"),
        (IF.format("torch.tensor(numpy.matmul(x.numpy(), weight.detach().numpy().T))", "x @ weight.T"), "numpy.matmul"),
    ],
)
def test_a_patch_that_falls_back_from_its_own_kernel_is_no_pass(project, here, body, name):
    result = run(project, FALLS_BACK.format(works=False, body=body), 3)
    assert f"never called {name}" in result["inconclusive"]
    assert run(project, FALLS_BACK.format(works=True, body=body), 0)["verdict"] == "pass"


def test_a_file_that_the_patch_imports_is_hashed(project, here, monkeypatch):
    project.write("specs/patches/own_hooks.py", "def hook(*arguments):\n    pass\n")
    run(project, "import own_hooks\ndef patch(model):\n    model.register_forward_hook(own_hooks.hook)\n", 0)
    del sys.modules["own_hooks"]
    project.write("specs/patches/own_hooks.py", "def hook(*arguments):\n    return None\n")
    assert project.status("tiny", "patched") == "stale"


def test_ingest_refuses_a_pass_without_the_proof(both, here, tmp_path):
    run_hgemm(both, 0, "--export", tmp_path / "out")
    [path] = (tmp_path / "out").rglob("*.json")
    receipt = receipts.parse_stored(path.read_bytes(), "").receipt
    unused = msgspec.structs.replace(receipt.identity.patch, kernel_matters=False)
    edited = msgspec.structs.replace(receipt, identity=msgspec.structs.replace(receipt.identity, patch=unused))
    (tmp_path / "edited.json").write_bytes(receipts.to_stored(edited).data)
    assert "its result is not used" in both.parity("ingest", tmp_path / "edited.json", expect=2).text


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [
        ({"patch": "own.py"}, 2, "FILE.py:FUNCTION"),
        ({"kernel_row": "hgemm"}, 2, "needs a 'patch'"),
        ({"patch": "gone.py:patch"}, 3, "needs gone.py, which is missing"),
        ({"patch": "own.py:other"}, 2, "defines no function 'other'"),
        ({"patch": "own.py:patch"}, 3, "own.py, line 2: KeyError: 'no layer'"),
        ({"patch": "own.py:patch", "kernel_row": "tiny"}, 2, "'tiny' is not one"),
        ({"patch": "own.py:patch", "kernel_row": "gemm"}, 2, "unknown row 'gemm'"),
        ({"patch": "own.py:patch", "engine": "command"}, 2, "patch"),
    ],
)
def test_a_mistake_in_the_settings_is_named(project, here, keys, status, words):
    project.write("own.py", "def patch(model):\n    raise KeyError('no layer')\n")
    project.set_target("tiny", "patched", **{"engine": "transformers"} | keys)
    assert words in project.parity("run", "tiny", "--target", "patched", expect=status).text


@pytest.mark.parametrize("edit", ['patch = "other.py:patch"', ""])
def test_the_guard_blocks_another_patch_or_none(team, edit):
    team.set_target("tiny", "patched", engine="transformers", patch="own.py:patch")
    base = team.commit()
    team.write("own.py", "def patch(model): ...\n")
    team.parity("guard", "--base", base, expect=0)
    team.replace("models/tiny.toml", 'patch = "own.py:patch"', edit)
    assert "needs-revision" in team.parity("guard", "--base", base, expect=1).text


def test_a_patch_of_a_library_stays_in_its_own_process(project):
    source = "from transformers.models.llama import modeling_llama\n"
    source += "def patch(model):\n    modeling_llama.rotate_half = lambda x: x\n"
    result = run(project, source, 1, "--no-record")
    assert project.receipt(result["receipt"])["identity"]["patch"]["called"] == ["own.py:patch.<lambda>"]
    project.parity("run", "tiny", "--target", "cpu", "--only", expect=0)


def test_the_shipped_candidate_under_the_interpreter_is_no_pass(project):
    pytest.importorskip("triton")
    project.parity("kernel", "copy", "hgemm", expect=0)
    one_layer = LINEAR.replace("isinstance(module, torch.nn.Linear)", "name.endswith('0.mlp.down_proj')")
    result = run_hgemm(project, 3, source=one_layer, dtype="bfloat16")
    assert "emulated by Triton's interpreter" in result["labels"] and "Only a run on a GPU" in result["inconclusive"]


def run_on_gpu(shipped, *flags):
    """In a process of its own, so that its progress shows while Triton compiles some dozens of kernels."""
    command = [sys.executable, "-m", "parity", "-C", shipped.root, "run", "qwen3-seeded", "--target", f"{GPU}-hgemm"]
    [result] = json.loads(subprocess.run([*command, "--json", *flags], stdout=subprocess.PIPE).stdout)["results"]
    assert result["receipt"], result["reason"]
    print(shipped.parity("show", result["receipt"]).out)
    return result


@needs_gpu
def test_qwen3_seeded_passes_on_a_gpu(shipped):
    assert run_on_gpu(shipped)["verdict"] == "pass"


@needs_gpu
def test_qwen3_seeded_fails_on_a_gpu_with_a_faulty_hgemm(shipped):
    shipped.write(CANDIDATE.replace(".py", "_right.py"), shipped.read(CANDIDATE))
    shipped.write(CANDIDATE, FAULTY)
    result = run_on_gpu(shipped, "--case", "short")
    assert result["verdict"] == "fail" and "noise" in {problem["code"] for problem in result["problems"]}
