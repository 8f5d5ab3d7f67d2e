"""Compiling without a card. CI compiles all five tasks; these show that the gate can fail."""

import re

import pytest

from parity.errors import BadInput, CannotRun
from parity.kernels.compiling import gate
from parity.kernels.compiling.protocol import KernelSpec
from parity.kernels.compiling.signature import resolve
from tests.support.kernels import PROJECT

FOLDER = "specs/kernels/hgemm"
# Which fault a launch has depends on M, so that one process meets them all.
FAULTY = """
import triton
import triton.language as tl

CHOICES = [triton.Config({"BK": 32}, num_stages=2), triton.Config({"BK": 1024}, num_stages=3, num_warps=16)]

@triton.autotune(CHOICES, key=[])
@triton.jit
def tuned(a, b, out, K: tl.constexpr, BK: tl.constexpr):
    rows, ks, total = tl.arange(0, 32), tl.arange(0, BK), tl.zeros((32, 32), tl.float32)
    for k in range(0, K, BK):
        total = tl.dot(tl.load(a + rows[:, None] * K + k + ks), tl.load(b + rows * K + k + ks[:, None]), total)
    tl.store(out + rows[:, None] * 32 + rows, total)

@triton.jit
def scalar(a, b, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(a + at) * tl.load(b + at)))

def run(out, a, b):
    if len(a) == 64:
        tuned[(1,)](a, b, out, a.shape[1])
    else:
        scalar[(1,)](a, b, out, 64 if len(a) == 256 else 63)
"""


def keep_cases(project, count):
    text = project.read(f"{FOLDER}/contract.toml")
    head, cases = text.split("[small]")[0].split("[cases]\n")
    project.write(f"{FOLDER}/contract.toml", head + "[cases]\n" + "".join(cases.splitlines(keepends=True)[:count]))


def test_a_task_that_compiles_for_gfx950_is_shown_so_and_has_not_passed(hgemm):
    keep_cases(hgemm, 1)
    hgemm.write(f"{FOLDER}/candidate.py", (PROJECT.root / FOLDER / "candidate.py").read_text())
    found = hgemm.parity("kernel", "compile", "hgemm", "--arch", "gfx950", "--json", expect=0).json
    assert found["control_spills"]["gfx950"] > 1000
    product, parts = found["results"][0]["kernels"]
    assert (product["kernel"], product["spills"], parts["matrix"]) == ("multiply", 0, {})
    assert min(product["registers"], product["shared"]) > 0
    assert all(name.startswith("v_mfma_f32") for name in product["matrix"]) and product["matrix"]
    [row] = hgemm.parity("status", "--json", expect=0).json["rows"]
    assert (row["status"], row["compiled"]) == ("not-run", {"gfx950": "compiles"})
    hgemm.replace(f"{FOLDER}/candidate.py", "64, 64, 128", "64, 64, 64")
    assert "gfx950 stale" in hgemm.parity("status", expect=0).out


def test_every_autotuned_choice_is_held_to_the_limits(hgemm, monkeypatch):
    monkeypatch.setattr(gate, "check_control", lambda arch: 1)
    keep_cases(hgemm, 3)
    hgemm.write(f"{FOLDER}/candidate.py", FAULTY)
    [report] = hgemm.parity("kernel", "compile", "hgemm", "--arch", "gfx950", "--json", expect=1).json["results"]
    assert [kernel["settings"].get("BK") for kernel in report["kernels"]] == [32, 1024, None]
    found = [(problem["case"], problem["code"]) for problem in report["problems"] if problem["code"] != "spill"]
    assert found == [("64x256x5120", "lds"), ("256x256x5120", "no-matrix"), ("512x256x5120", "compile")]
    assert "power of 2" in report["problems"][-1]["message"]
    assert "gfx950 fails" in hgemm.parity("status", expect=0).out


def test_a_format_that_the_architecture_lacks_is_not_compiled(hgemm, monkeypatch):
    monkeypatch.setattr(gate, "check_control", lambda arch: 1)
    hgemm.replace(
        f"{FOLDER}/reference.py", "torch.rand(m, k).bfloat16()", "torch.empty(m, k, dtype=torch.float8_e4m3fn)"
    )
    done = hgemm.parity("kernel", "compile", "hgemm", "--arch", "gfx942", expect=3)
    assert "gfx942 has no float8_e4m3fn" in done.out
    assert hgemm.parity("status", "--json").json["rows"][0]["compiled"] == {}


def test_a_gate_that_passes_its_control_is_not_trusted(tmp_path, monkeypatch):
    """With a tile that fits, the control is a sound kernel. It also shows that NVIDIA's figures are read."""
    (tmp_path / "oversized.py").write_text((gate.CONTROLS / "oversized.py").read_text())
    fitting = (gate.CONTROLS / "oversized-cuda.toml").read_text().replace("num_warps = 1", "num_warps = 4")
    (tmp_path / "oversized-cuda.toml").write_text(fitting)
    reports, compile_specs = [], gate.compile_specs
    monkeypatch.setattr(gate, "CONTROLS", tmp_path)
    monkeypatch.setattr(gate, "compile_specs", lambda *given: reports.append(compile_specs(*given)) or reports[0])
    with pytest.raises(CannotRun, match="shows no spill"):
        gate.check_control("sm_90")
    [kernel] = reports[0].kernels
    assert (reports[0].verdict, list(kernel.matrix), kernel.registers > 64) == ("pass", ["wgmma.m64n64k16"], True)


NAMES, DECLARED = ["a", "count", "BM", "BN"], ["BM", "BN"]
TYPES = {"a": "*bf16:16", "count": "i32"}


def resolved(signature=TYPES, constexprs=None):
    return resolve(KernelSpec("k.py", "k", signature, constexprs or {"BM": 1, "BN": 2}), NAMES, DECLARED, "spec")


@pytest.mark.parametrize("constexprs", [{"BN": 2, "BM": 1}, {"3": 2, "BM": 1}, [1, 2]])
def test_arguments_are_put_in_the_kernels_order_however_they_are_keyed(constexprs):
    found = resolved({"count": "i32", "0": "*bf16:16"}, constexprs)
    assert list(found.types.items()) == [("a", "*bf16"), ("count", "i32"), ("BM", "constexpr"), ("BN", "constexpr")]
    assert (found.constants, found.aligned) == ({"BM": 1, "BN": 2}, [0])


@pytest.mark.parametrize(
    ("signature", "constexprs", "words"),
    [
        ({**TYPES, "cuont": "i32"}, None, "unknown argument 'cuont'. Did you mean 'count'"),
        (TYPES, {"BM": 1, "BK": 2}, "unknown argument 'BK'"),
        ({**TYPES, "0": "*fp32"}, None, "'a' and '0' are both position 0"),
        (TYPES, {"2": 1, "02": 1, "BN": 2}, "are both position 2"),
        (TYPES, [1], "are ambiguous"),
        (TYPES, {"2,0": 1, "BN": 2}, "'2,0' is ambiguous"),
        (TYPES, {"count": 4, "BM": 1, "BN": 2}, "'count' is ambiguous"),
        ({**TYPES, "BM": "i32"}, {"BN": 2}, "'BM' is ambiguous"),
        (TYPES, {"BM": 1, "4": 2}, "index 4 is out of range"),
        (TYPES, {"BM": 1, "-1": 2}, "index -1 is out of range"),
        ({"a": "*bf16"}, None, "'count' has no type"),
        (TYPES, {"BM": 1}, "'BN' has no value"),
        ({**TYPES, "a": "bfloat16*"}, None, "is no type for 'a'"),
    ],
)
def test_a_bad_argument_specification_is_refused(signature, constexprs, words):
    with pytest.raises(BadInput, match=re.escape(words)):
        resolved(signature, constexprs)


def test_a_repeated_name_is_refused_before_anything_is_compiled(hgemm):
    hgemm.write("k.toml", '[[kernels]]\nfile = "k.py"\nfunction = "k"\nsignature = { a = "i32", a = "i64" }\n')
    assert "Duplicate" in hgemm.parity("kernel", "compile", "--spec", "k.toml", "--arch", "gfx950", expect=2).err


def test_a_launch_that_does_not_compile_outlasts_what_cannot_be_compiled_later(hgemm, monkeypatch):
    def check_control(arch):
        if arch != "gfx950":
            raise CannotRun("the control shows no spill.")
        return 1

    monkeypatch.setattr(gate, "check_control", check_control)
    keep_cases(hgemm, 3)
    launches = "def run(out, a, b):\n    if len(a) == 64:\n        scalar[(1,)](a, b, out, 63)\n"
    hgemm.write(f"{FOLDER}/candidate.py", FAULTY + launches + "    if len(a) != 256:\n        a.sum().item()\n")
    arguments = ("hgemm", "--arch", "gfx950", "--arch", "sm_90", "--json")
    first, second = hgemm.parity("kernel", "compile", *arguments, expect=1).json["results"]
    assert (first["verdict"], first["problems"][0]["code"], second["verdict"]) == ("fail", "compile", "not-run")
    assert "launches no Triton kernel" in first["skipped"]["256x256x5120"]
    assert "without a GPU" in first["skipped"]["512x256x5120"]
