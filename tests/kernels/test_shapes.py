"""Shapes that a contract does not list, and magnitudes that its inputs do not have."""

import json
import re
import shutil

import pytest
from msgspec.structs import replace

from parity.kernels import shapes
from parity.kernels.files import read_contract
from parity.kernels.shapes import shapes_to_check, shapes_to_time
from parity.kernels.tasks import shipped
from parity.store.records.kernel_contract import shape_name
from testkit.project import Project
from tests.kernels.test_rows import FOLDER, receipt_file, refinalized, run
from tests.support.kernels import FAULTY, PROJECT, add_tasks, trial

TUNED_PATH = f"{FAULTY}:whole_tiles_on_its_tuned_path"
ROWS = "specs/kernels/rows"


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("task", shipped())
def test_drawn_shapes_are_new_within_the_range_and_follow_from_their_seed(task, backend):
    contract = read_contract(PROJECT, task)
    cases = list(contract.small if backend == "cpu" else contract.cases)
    draws = [shapes_to_check(contract, cases, backend, seed) for seed in range(20)]
    assert draws[3] == shapes_to_check(contract, cases, backend, 3)
    assert len(set(map(tuple, draws))) == 20 and min(map(len, draws)) >= 4
    for name in [name for names in draws for name in names] + shapes_to_time(contract, backend, 0, 20):
        shape = contract.parameters(name)
        assert shape_name(shape) == name and shape not in contract.listed.values()
        assert all(shape[key] in allowed for key, allowed in contract.shapes.items())


def test_every_run_has_each_size_ragged_beside_listed_ones():
    contract = read_contract(PROJECT, "hgemm")
    for seed in range(50):
        drawn = [contract.parameters(name) for name in shapes_to_check(contract, list(contract.cases), "cuda", seed)]
        for key in "mnk":
            near = [
                shape for shape in drawn if any(shape == case | {key: shape[key]} for case in contract.cases.values())
            ]
            assert any(shape[key] % 16 for shape in near)
        assert {"m": 1, "n": 8, "k": 8} in drawn


def test_a_kernel_that_fits_the_listed_shapes_fails_and_its_shape_can_be_run_again(hgemm):
    assert run(hgemm, "--candidate", f"{FAULTY}:correct")["kernel"]["shape_seed"] == 0
    result = run(hgemm, "--candidate", TUNED_PATH, "--seed", 2, expect=1)
    [problem] = result["problems"]
    assert set(result["cases"].values()) == {"pass"} and result["kernel"]["shape_seed"] == 2
    assert problem["code"] == "unlisted-shape" and "is right on the listed cases" in problem["message"]
    assert {each["case"]: each["verdict"] for each in result["kernel"]["more_cases"]}[problem["case"]] == "fail"
    assert run(hgemm, "--candidate", TUNED_PATH, "--case", problem["case"], expect=1)["cases"] == {
        problem["case"]: "fail"
    }


def test_another_task_draws_shapes_too(tmp_path, monkeypatch):
    task = "int8-preshuffle-gemm"
    project = add_tasks(Project.new(tmp_path / task), monkeypatch, task)
    result = run(project, "--candidate", f"{FAULTY}:preshuffle_whole_tiles_only", task=task, expect=1)
    assert [problem["code"] for problem in result["problems"]] == ["unlisted-shape"]


def test_each_run_has_a_seed_of_its_own():
    assert len({shapes.new_seed() for _ in range(3)}) > 1


def test_a_gpu_run_checks_the_small_cases_too(hgemm):
    hgemm.replace(f"{FOLDER}/contract.toml", "k = { min = 8, max = 16384, step = 8 }", "k = [64]")
    hgemm.set_target("hgemm", "cuda", cases=["16x32x5120"])
    hgemm.write("mine.py", "def run(out, a, b):\n    out.copy_(a.float() @ b.float().T * (1 + (a.shape[1] == 208)))\n")
    done = hgemm.parity("kernel", "run", "hgemm", "--target", "cuda", "--candidate", "mine.py", "--json", expect=1)
    assert [(each["code"], each["case"]) for each in done.result["problems"]] == [("unlisted-shape", "70x40x208")]


def test_a_shape_that_failed_is_checked_in_every_later_run(hgemm):
    right = hgemm.read(f"{FOLDER}/candidate.py")
    shape = run(hgemm, "--seed", 1)["kernel"]["more_cases"][0]
    m = read_contract(PROJECT, "hgemm").parameters(shape["case"])["m"]
    hgemm.write(f"{FOLDER}/candidate.py", right + f"    out *= 1 + (len(a) == {m})\n")
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(shapes, "new_seed", lambda: 1)
        first = run(hgemm, expect=1)
    shutil.rmtree(hgemm.root / ".parity")
    again = run(hgemm, expect=1)
    assert again["kernel"]["shape_seed"] != 1
    assert (again["finding"], again["problems"][0]["case"]) == (first["finding"], shape["case"])


def test_a_pass_without_its_drawn_shapes_is_not_ingested(hgemm):
    receipt = receipt_file(hgemm, run(hgemm))
    for changes in ({"shape_seed": None}, {"shape_seed": 99}):
        hgemm.write("edited.json", json.dumps(receipt | {"kernel": refinalized(receipt["kernel"], **changes)}))
        assert "it lacks" in hgemm.parity("ingest", "edited.json", expect=2).err
    hgemm.parity("ingest", f".parity/receipts/{run(hgemm)['receipt']}.json", expect=0)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("m = { min = 1,", "rows = { min = 1,", "'rows', which no case has"),
        ("min = 1, max = 4096", "min = 9, max = 4", "in that order"),
        ("n = { min = 8,", "n = { min = 9,", "multiple of 'step'"),
        ("m = { min = 1, max = 4096 }", "m = []", "length >= 1"),
        ("matrix = true", 'unscaled = ["c"]', "unknown operand 'c'"),
    ],
)
def test_a_mistake_in_the_range_is_named(hgemm, old, new, words):
    hgemm.replace(f"{FOLDER}/contract.toml", old, new)
    assert words in hgemm.parity("kernel", "run", "hgemm", "--backend", "cpu", expect=2).err


@pytest.mark.parametrize("case", ["m=1,n=8", "m=1,n=8,k=9", "m=1,n=8,k=x", "m=1,n=8,k=8,z=1"])
def test_a_shape_outside_the_range_is_refused(hgemm, case):
    assert (
        "not among the shapes"
        in hgemm.parity("kernel", "run", "hgemm", "--backend", "cpu", "--case", case, expect=2).err
    )


def test_any_value_survives_a_shapes_name():
    contract = read_contract(PROJECT, "hgemm")
    case = {"way": "a=b, c", "flag": True, "eps": 1e-5, "id": "7", "m": 4}
    contract = replace(contract, cases={"one": case}, small={}, shapes={})
    assert contract.parameters(shape_name(case | {"m": 5})) == case | {"m": 5}


@pytest.fixture
def rows(hgemm):
    """A softmax whose contract states no range, and lists only sizes that fill any tile."""
    hgemm.parity("kernel", "new", "rows", expect=0)
    contract = re.sub(r"\[shapes]\n.*\n.*\n", "", hgemm.read(f"{ROWS}/contract.toml"))
    hgemm.write(
        f"{ROWS}/contract.toml", contract.replace("5x70 = { rows = 5, columns = 70 }", "s = { rows = 8, columns = 64 }")
    )

    def run_kernel(body, *flags, expect=0):
        hgemm.write("mine.py", f"import torch\ndef run(out, x):\n    {body}\n")
        return run(hgemm, "--candidate", "mine.py", *flags, task="rows", expect=expect)

    return run_kernel


def test_without_a_range_a_kernel_may_refuse_a_shape_but_not_be_wrong_on_it(rows, hgemm):
    assert {each["verdict"] for each in rows("return x.softmax(1)")["kernel"]["more_cases"]} == {"pass"}
    [problem] = rows("return x.softmax(1) * (1 + (x.shape[1] % 64 > 0))", expect=1)["problems"]
    assert problem["code"] == "unlisted-shape" and "state [shapes]" in problem["message"]
    refusing = "assert x.shape[1] % 64 == 0, 'whole tiles'\n    return x.softmax(1)"
    result = rows(refusing)
    [advisory] = result["kernel"]["advisories"]
    assert advisory["check"] == "unlisted_shapes" and "whole tiles" in advisory["message"]
    assert {each["verdict"] for each in result["kernel"]["more_cases"] if each["case"] in advisory["cases"]} == {
        "not-run"
    }
    hgemm.write(
        f"{ROWS}/contract.toml", hgemm.read(f"{ROWS}/contract.toml") + "[shapes]\ncolumns = { min = 2, max = 99 }\n"
    )
    assert "whole tiles" in rows(refusing, expect=1)["problems"][0]["message"]


@pytest.mark.parametrize(("name", "line"), [("reference.py", "    powers = "), ("baseline.py", "    torch.softmax")])
def test_without_a_range_the_task_decides_which_shapes_make_sense(rows, hgemm, name, line):
    hgemm.replace(f"{ROWS}/{name}", line, f"    assert x.shape[1] % 64 == 0\n{line}")
    result = rows("return x.softmax(1) * (1 + (x.shape[1] % 64 > 0))")
    assert result["kernel"]["more_cases"] and not result["kernel"]["advisories"]


@pytest.mark.parametrize(("draws", "error", "status"), [(1, 0.02, 0), (2, 0.02, 1), (1, 0.05, 1)])
def test_a_near_miss_on_a_drawn_shape_counts_if_other_inputs_repeat_it(rows, draws, error, status):
    """This kernel is off on the first few inputs that it meets at each new shape."""
    body = "met = run.__dict__.setdefault(str(x.shape), {})\n    number = met.setdefault(x.sum().item(), len(met))\n"
    rows(f"{body}    return x.softmax(1) * (1 + {error} * (x.shape != (8, 64) and number < {draws}))", expect=status)


def test_a_cast_to_float16_fails_where_the_answer_is_not_proportional_unless_the_operand_is_unscaled(rows, hgemm):
    cast = "out.copy_(x.clamp(-6e4, 6e4).half().float().softmax(1))"
    assert {problem["code"] for problem in rows(cast, expect=1)["problems"]} == {"range"}
    hgemm.replace(f"{ROWS}/contract.toml", "version = 1", 'version = 1\nunscaled = ["x"]')
    rows(cast)


def test_an_ill_conditioned_answer_raises_no_false_alarm(rows, hgemm):
    """The sine of a million changes wholly with the last bit of its argument."""
    (hgemm.root / ROWS / "checks.py").unlink()
    hgemm.replace(f"{ROWS}/reference.py", "powers / powers.sum(1, keepdim=True)", "(x.float() * 0.3).sin()")
    hgemm.write(f"{ROWS}/baseline.py", "def run(out, x):\n    out.copy_((x.float() * 0.3).sin())\n")
    rows("return (x * 0.3).sin()", "--case", "s")


def test_scales_that_underflow_in_float16_fail():
    problems, _ = trial("preshuffle_keeps_scales_in_float16", "int8-preshuffle-gemm")
    assert problems[0].code == "range" and "scaled w_scale down" in problems[0].message
