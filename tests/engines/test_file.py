import io
import json

import numpy as np
import pytest


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


FORMS = {
    "lists.json": lambda ids: json.dumps(ids).encode(),
    "utf16.json": lambda ids: json.dumps(ids, indent=1).replace("\n", "\r\n").encode("utf-16"),
    "reply.json": lambda ids: json.dumps({"outputs": [{"ids": each} for each in ids]}).encode(),
    "int64.npy": lambda ids: npy(np.array(ids, "<i8")),
    "big endian é.npy": lambda ids: npy(np.asfortranarray(np.array(ids, ">i4"))),
    "flat.npy": lambda ids: npy(np.array(ids, "<i4").ravel()),
    "padded.npy": lambda ids: npy(np.array([[*each, -1, -1] for each in ids])),
    "raw.i32": lambda ids: np.array(ids, "<i4").tobytes(),
}


def run(team, name, data, expect):
    team.set_target("tiny", "dump", path=name)
    team.write(name, data)
    return team.parity("run", "tiny", "--target", "dump", "--json", "--no-record", expect=expect)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_passes_when_right_and_fails_when_wrong(team, name):
    ids = team.oracle_ids("tiny")
    assert "weights unverified" in run(team, name, FORMS[name](ids), expect=0).result["labels"]
    ids[1][3] ^= 1
    prompts = run(team, name, FORMS[name](ids), expect=1).result["prompts"]
    assert [prompt["first_divergence"] for prompt in prompts] == [None, 3, None]


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda ids: ids[0].pop(), "short-output"),
        (lambda ids: ids[0].append(1), "long-output"),
        (lambda ids: ids.pop(), "short-output"),
        (lambda ids: ids.append([1]), "long-output"),
        (lambda ids: ids.clear(), "short-output"),
        (lambda ids: ids[0].__setitem__(0, 99999), "bad-id"),
    ],
)
def test_a_dump_of_the_wrong_shape_fails(team, damage, code):
    damage(ids := team.oracle_ids("tiny"))
    assert code in {problem["code"] for problem in run(team, "ids.json", json.dumps(ids), expect=1).result["problems"]}


def test_the_side_that_ended_is_null(team):
    (ids := team.oracle_ids("tiny"))[0].pop()
    first = run(team, "ids.json", json.dumps(ids), expect=1).result["prompts"][0]
    assert (first["first_divergence"], first["actual"], first["expected"]) == (7, None, team.oracle_ids("tiny")[0][7])


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("ids.json", b"[[1, 2", "not valid JSON"),
        ("ids.json", b"[[1.5]]", "expected 'int'"),
        ("ids.json", b"[" * 100_000, "nested too deeply"),
        ("ids.npy", npy(np.zeros((3, 8))), "float64"),
        ("ids.npy", npy(np.array([{}], object)), "not a readable .npy"),
        ("ids.i32", b"12345", "5 bytes"),
        ("ids.i32", np.array([[5, 0, 7, -1]] * 3, "<i8").tobytes(), "64-bit integers"),
        ("ids.txt", b"1 2 3", "must end in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_dump_is_bad_input(team, name, data, cause):
    assert cause in run(team, name, data, expect=2).err


def test_a_missing_dump_cannot_run(team):
    (team.root / "out/ids.json").unlink()
    assert team.run(expect=3)["verdict"] == "not-run"


def test_a_report_can_fail_but_never_pass(team):
    team.set_target("tiny", "dump", reported={"source": "a bug report"})
    assert team.run(expect=3)["verdict"] == "not-run"
    assert team.status("tiny", "dump") == "not-run"
    finding = team.fail()
    assert "reported, not reproduced here" in team.parity("status").out
    assert "reproduces nothing" in team.parity("reproduce", finding, expect=3).err
