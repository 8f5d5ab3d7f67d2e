import json

import numpy as np
import pytest

ROW = "imported"
EOS = 99
# Eleven prompts, so that p10 must sort after p9. The first ends early, and the second ends with the real token 0.
ORACLE = [[5, EOS], [6, 7, 0, 0], *([10 + n, 30, 40, 50] for n in range(9))]
OURS = [*ORACLE[:9], [17, 31, 41, 51], [18, 30, 40, 52]]
FIRST_DIVERGENCES = [None] * 9 + [1, 3]


def padded(rows, padding):
    return np.array([row + [padding] * (4 - len(row)) for row in rows], "<i4")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model_greedy").mkdir()
    for number in range(len(ORACLE)):
        np.array([100 + number, 1, 2], "<i4").tofile(folder / f"p{number}_prompt.i32")
    np.save(folder / "greedy_ids.npy", padded(ORACLE, 0))
    np.save(folder / "greedy_dist.npy", np.stack([padded(ORACLE, -1)] * 3, axis=2))
    np.save(folder / "our_ids.npy", padded(OURS, -1))
    gaps = np.zeros((11, 4), "<i4")
    gaps[9, 1], gaps[10, 3] = 62, 99_999_000
    np.save(folder / "neartie_gap_mnats.npy", gaps)
    return folder


def take(project, folder, *flags, expect=0):
    return project.parity("import", "vllm-cpp", folder, "--row", ROW, *flags, expect=expect)


def run(project, target="our_ids", *, expect):
    return project.parity("run", ROW, "--target", target, "--no-record", "--json", expect=expect).result


def column(result, name):
    return [prompt[name] for prompt in result["prompts"]]


def test_the_oracle_is_read_in_order_and_without_its_padding(empty, folder):
    assert take(empty, folder, "--json").json["eos_ids"] == [EOS]
    assert empty.oracle_ids(ROW) == ORACLE
    assert [prompt["prompt_ids"][0] for prompt in empty.oracle(ROW)["prompts"]] == list(range(100, 111))
    assert "pins none" in empty.read(f"specs/{ROW}.md")


@pytest.mark.parametrize("padding", [-1, 0])
def test_a_run_lists_the_first_divergences_and_needs_the_folder_no_more(empty, folder, padding):
    np.save(folder / "our_ids.npy", padded(OURS, padding))
    take(empty, folder)
    folder.rename(folder.with_name("gone"))
    result = run(empty, expect=1)
    assert column(result, "first_divergence") == FIRST_DIVERGENCES
    assert {problem["code"] for problem in result["problems"]} == {"divergence"}
    assert {"imported golden", "IDs only", "weights unverified"} <= set(result["labels"])


def test_gaps_are_shown_as_imported_and_only_for_their_own_sequence(empty, folder):
    take(empty, folder)
    text = empty.parity("run", ROW, "--no-record", "--verbose", expect=1).out
    assert "0.062 nats as imported" in text and "outside the oracle's top 20, as imported" in text
    np.save(empty.root / f"dumps/{ROW}/our_ids.npy", padded([*OURS[:9], [17, 32, 41, 51], [18, 30, 41, 52]], -1))
    assert column(run(empty, expect=1), "margin_from") == [None] * 11


def test_each_lane_is_a_target_with_its_own_anchor(empty, folder):
    np.save(folder / "our_ids_rocm_gfx950.npy", padded(ORACLE, -1))
    assert take(empty, folder, "--anchor", "--json").json["anchors"] == ["our_ids", "our_ids_rocm_gfx950"]
    assert run(empty, expect=0)["against"] == "anchor"
    assert run(empty, "our_ids_rocm_gfx950", expect=0)["platform"] == "rocm_gfx950"
    assert 'backend = "rocm"' in empty.read(f"models/{ROW}.toml")
    np.save(empty.root / f"dumps/{ROW}/our_ids.npy", padded(ORACLE, -1))
    assert column(run(empty, expect=1), "first_divergence") == FIRST_DIVERGENCES


def test_a_raw_dump_is_a_target_unless_it_repeats_its_npy(empty, folder):
    padded(OURS, -1).tofile(folder / "our_ids.i32")
    padded(ORACLE, 0).tofile(folder / "our_ids_cpu.i32")
    padded(ORACLE, -1).tofile(folder / "our_ids_metal.i32")
    np.save(folder / "our_ids_metal.npy", padded(OURS, -1))
    assert take(empty, folder, "--json").json["targets"] == [
        "our_ids",
        "our_ids_metal",
        "our_ids_cpu",
        "our_ids_metal.i32",
    ]
    run(empty, "our_ids_cpu", expect=0)
    run(empty, "our_ids_metal.i32", expect=0)


def test_a_folder_without_a_dump_gives_an_oracle_for_ones_own_target(empty, folder):
    (folder / "our_ids.npy").unlink()
    assert "no anchor" in take(empty, folder, "--anchor").err
    assert empty.status(ROW) == "not-run"
    empty.write("ids.json", json.dumps(ORACLE))
    target = '\n[targets.mine]\nengine = "file"\npath = "ids.json"\nbackend = "cpu"\ndtype = "bfloat16"\n'
    empty.write(f"models/{ROW}.toml", empty.read(f"models/{ROW}.toml") + target)
    run(empty, "mine", expect=0)


def test_a_dump_inside_the_workspace_is_judged_where_it_lies(empty, folder):
    inside = folder.rename(empty.root / "theirs")
    take(empty, inside)
    np.save(inside / "our_ids.npy", padded(ORACLE, -1))
    run(empty, expect=0)


def test_without_the_repeats_the_end_token_tells_padding_from_tokens(empty, folder):
    (folder / "greedy_dist.npy").unlink()
    assert "trailing zeros count as tokens" in take(empty, folder, "--eos", EOS).err
    assert empty.oracle_ids(ROW) == ORACLE


def test_repeats_that_disagree_are_pointed_out(empty, folder):
    np.save(folder / "greedy_dist.npy", np.stack([padded(OURS, -1), padded(ORACLE, -1)], axis=2))
    done = take(empty, folder, "--json")
    assert done.json["unstable"] == [9, 10] and "disagree on prompt 9, 10" in done.err


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("greedy_ids.npy", None, "has no greedy_ids.npy"),
        ("greedy_ids.npy", b"version https://git-lfs", "not a readable .npy"),
        ("greedy_ids.npy", np.zeros((11, 4)), "token IDs are integers"),
        ("greedy_ids.npy", np.ones(4, int), "not [prompts, tokens]"),
        ("greedy_ids.npy", np.zeros((11, 4), int), "its length is unknown"),
        ("greedy_dist.npy", np.ones((11, 5, 2), int), "not [11, 4, repeats]"),
        ("p3_prompt.i32", None, "lacks p3_prompt.i32"),
        ("p11_prompt.i32", b"\1\0\0\0", "also has p11_prompt.i32"),
        ("p3_prompt.i32", b"\1\0\0", "no whole number"),
        ("p3_prompt.i32", b"", "empty sequence"),
        ("p3_prompt.i32", b"\xfe\xff\xff\xff", "-2, which is no token ID"),
        ("our_ids.npy", np.ones((10, 4), int), "has 10 outputs"),
        ("our_ids.npy", padded([[5], *OURS[1:]], -1), "cannot be an anchor"),
        ("our_ids copy.npy", padded(OURS, -1), "cannot name a target"),
        ("neartie_gap_mnats.npy", np.ones((11, 2), int), "does not fit"),
        ("neartie_gap_mnats.npy", -np.ones((11, 4), int), "negative gap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_folder_is_refused_and_nothing_is_written(empty, folder, name, content, words):
    (folder / name).unlink(missing_ok=True)
    if isinstance(content, bytes):
        (folder / name).write_bytes(content)
    elif content is not None:
        np.save(folder / name, content)
    before = empty.files("models", "goldens", "specs", "dumps")
    assert words in take(empty, folder, "--anchor", expect=2).err
    assert empty.files("models", "goldens", "specs", "dumps") == before


def test_nothing_is_overwritten(empty, folder):
    assert "such as model_greedy" in take(empty, folder.parent, expect=2).err
    assert "cannot be an end token" in take(empty, folder, "--eos", 30, expect=2).err
    mine = empty.write(f"dumps/{ROW}/our_ids.npy", "mine")
    assert "holds other IDs" in take(empty, folder, expect=2).err and mine.read_text() == "mine"
    mine.unlink()
    take(empty, folder)
    assert "already exists" in take(empty, folder, expect=2).err


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (f"specs/prompts/{ROW}/prompts.jsonl", "100", "200"),
        (f"goldens/{ROW}/oracle.json", "[5,", "[4,"),
        (f"goldens/{ROW}/anchors/our_ids/cuda.json", "[5,", "[4,"),
    ],
)
def test_what_a_deleted_row_left_is_never_overwritten(empty, folder, path, old, new):
    take(empty, folder, "--anchor")
    whole = empty.files("models", "goldens", "specs", "dumps")
    (empty.root / f"models/{ROW}.toml").unlink()
    empty.replace(path, old, new)
    (empty.root / f"dumps/{ROW}/our_ids.npy").unlink()
    before = empty.files("models", "goldens", "specs", "dumps")
    assert f"{path} exists" in take(empty, folder, "--anchor", expect=2).err
    assert empty.files("models", "goldens", "specs", "dumps") == before

    empty.write(path, whole[path])
    assert "a golden of an earlier row" in take(empty, folder, expect=2).err
    take(empty, folder, "--anchor")
    assert empty.files("models", "goldens", "specs", "dumps") == whole
