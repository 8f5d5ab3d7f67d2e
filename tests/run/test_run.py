import json
import shutil

import pytest

from testkit.models import save_tiny

CPU = ("run", "tiny", "--backend", "cpu")


def test_a_pass_writes_only_a_receipt_that_says_what_ran(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("MKL_CBWR", "AUTO")
    result = project.parity(*CPU, "--json", expect=0).result

    assert (result["verdict"], result["row_status"], result["finding"]) == ("pass", "passing", None)
    assert [(each["index"], each["first_divergence"]) for each in result["prompts"]] == [
        (0, None),
        (1, None),
        (2, None),
    ]
    assert project.git("status", "--porcelain") == ""
    receipt = project.receipt(result["receipt"])
    assert receipt["command"] == ["parity", *CPU, "--json"]
    assert (receipt["source"]["revision"], receipt["source"]["dirty"]) == (project.git("rev-parse", "HEAD"), False)
    assert receipt["identity"]["artifacts"]["model.safetensors"] in project.read("models/tiny.toml")
    assert receipt["identity"]["device"]["type"] == "cpu" and receipt["identity"]["executables"]
    assert {"tf32": False, "attention": "sdpa", "path": "loop"}.items() <= receipt["identity"]["runtime"].items()
    assert receipt["environment"]["MKL_CBWR"] == "AUTO" and "hf_secret" not in json.dumps(receipt)
    assert [output["ids"] for output in receipt["outputs"]] == project.oracle_ids("tiny")


def test_a_dirty_tree_is_recorded(team):
    team.write("notes.txt", "text")
    assert team.receipt(team.run(expect=0)["receipt"])["source"]["dirty"]


def test_every_prompt_is_judged_and_each_divergence_is_shown(team):
    ids = team.oracle_ids("tiny")
    expected = ids[0][5]
    ids[0][5], ids[2][0] = ids[0][5] ^ 1, ids[2][0] ^ 1
    team.dump(ids=ids)
    goldens = team.files("goldens")

    prompts = team.run(expect=1)["prompts"]

    assert [prompt["first_divergence"] for prompt in prompts] == [5, None, 0]
    assert (prompts[0]["expected"], prompts[0]["actual"]) == (expected, expected ^ 1)
    shown = team.parity("run", "tiny", "--target", "dump", expect=1).out
    assert 'position 5, after "The capital of France is' in shown and f'expected {expected} "' in shown
    assert "margin" in shown and "propose" not in shown
    assert team.files("goldens") == goldens


def test_drift_fails_although_the_ids_match(project, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    forward = LlamaRMSNorm.forward
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: forward(self, x) * 1.0005)
    result = project.parity(*CPU, "--json", expect=1).result
    assert all(prompt["first_divergence"] is None for prompt in result["prompts"])
    assert "drift" in {problem["code"] for problem in result["problems"]}


def test_weights_from_another_folder_are_held_to_the_pin(project, tiny_model, tmp_path):
    project.parity(*CPU, "--weights", shutil.copytree(tiny_model, tmp_path / "copy é"), expect=0)
    assert "lacks" in project.parity(*CPU, "--weights", tmp_path, expect=3).err
    done = project.parity(*CPU, "--weights", save_tiny(tmp_path / "other", seed=1), expect=1)
    assert "wrong weights: model.safetensors has SHA-256" in done.out


def floats(project):
    return next((project.root / "goldens/tiny").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda p: p.write("goldens/tiny/oracle.json", "{"), "corrupt golden"),
        (lambda p: p.write("goldens/tiny/oracle.json", "[]"), "corrupt golden"),
        (lambda p: floats(p).write_bytes(b"short"), "does not have the hash"),
        (lambda p: floats(p).unlink(), "is missing"),
        (lambda p: floats(p).write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
        (lambda p: p.replace("goldens/tiny/oracle.json", '"format": 1', '"format": 99'), "Upgrade parity"),
        (lambda p: p.replace("models/tiny.toml", "dtype", "dtpye"), "[targets.cpu]: unknown key 'dtpye'. Did you mean"),
        (lambda p: p.replace("models/tiny.toml", "owner", "onwer"), "Did you mean 'owner'?"),
        (lambda p: p.replace("models/tiny.toml", '"transformers"', '"transformer"'), "Did you mean 'transformers'?"),
        (lambda p: p.replace("models/tiny.toml", '"float32"', '"fp32"'), "write dtype = 'float32'"),
        (lambda p: p.replace("models/tiny.toml", "[model]", "[model"), "not valid TOML"),
        (lambda p: p.set_target("tiny", "cpu", url="http://127.0.0.1:1"), "has no setting 'url'"),
        (lambda p: p.set_target("tiny", "cpu", limits={"drift": float("nan")}), "limits.drift"),
        (lambda p: p.write("specs/prompts/tiny/prompts.jsonl", ""), "is empty"),
        (lambda p: p.replace("specs/prompts/tiny/prompts.jsonl", "France", "Spain"), "prompts of row 'tiny' changed"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(project, damage, cause):
    damage(project)
    before = project.files("findings", "goldens", ".parity/receipts")
    done = project.parity(*CPU, expect=2)
    assert cause in done.err and len(done.err.splitlines()) == 1
    assert project.files("findings", "goldens", ".parity/receipts") == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tinny"], "unknown row 'tinny'. Did you mean 'tiny'?"),
        (["tiny", "--target", "cpuu"], "Did you mean 'cpu'?"),
        (["tiny", "--backend", "cpu", "--case", "prompt"], "Did you mean 'prompts'?"),
        (["--all", "--backend", "tpu"], "unknown backend"),
        ([], "pass --all"),
    ],
)
def test_bad_usage_is_named(project, arguments, cause):
    done = project.parity("run", *arguments, "--json", expect=2)
    assert cause in done.err and done.json


def test_all_lists_what_cannot_run_without_counting_it(team):
    for name in ("cpu-bf16", "cuda", "cuda-bf16", "rocm", "rocm-bf16"):
        team.remove_target("tiny", name)
    team.set_target("tiny", "absent", engine="file", path="absent.json", backend="rocm")
    results = team.parity("run", "--all", "--json", expect=0).json["results"]
    assert {each["target"]: each["verdict"] for each in results} == {"cpu": "pass", "dump": "pass", "absent": "not-run"}
    team.parity("run", "--all", "--backend", "rocm", expect=3)
    team.parity("run", "--all", "--backend", "cuda", expect=3)


def test_a_bad_row_stops_no_other_and_two_beats_one(team):
    team.write("models/broken.toml", "[")
    team.dump(wrong_at=1)
    results = team.parity("run", "--all", "--target", "dump", "--json", expect=2).json["results"]
    assert [(each["row"], each["verdict"]) for each in results] == [("broken", "not-run"), ("tiny", "fail")]
    assert team.parity("status", "--json", expect=2).json["rows"][1]["status"] == "failing"


def test_a_failing_row_beats_a_target_that_cannot_run(team):
    team.fail()
    team.set_target("tiny", "absent", engine="file", path="absent.json")
    result = team.run(target="absent", expect=1)
    assert (result["verdict"], result["row_status"]) == ("not-run", "failing")
    team.run("--allow-known", target="absent", expect=3)


def test_a_model_s_text_cannot_drive_the_terminal(empty, tiny_model):
    prompts = empty.write("p.jsonl", json.dumps({"text": "\x1b[2J\u202e\n::error::x"}))
    empty.parity("add", "tiny", "--model", tiny_model, "--prompts", prompts, "--tokens", 1, expect=0)
    empty.set_target("tiny", "dump", engine="file", path="ids.json")
    empty.write("ids.json", json.dumps([[empty.oracle_ids("tiny")[0][0] ^ 1]]))
    shown = empty.parity("run", "tiny", "--target", "dump", expect=1).out
    assert "[2J" in shown and not {"\x1b", "\u202e"} & set(shown) and "\n::" not in shown
