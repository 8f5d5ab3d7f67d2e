import json

import pytest

from tests.support.project import Project

WORKSPACE = ("models", "goldens", "specs", "findings")


def add(project, model, prompts, *flags, name="prompts.txt", row="new", expect=0):
    file = project.write(f"../{name}", prompts)
    return project.parity("add", row, "--model", model, "--prompts", file, "--tokens", 2, *flags, expect=expect)


def test_a_row_has_six_targets_a_spec_and_a_readable_golden(project):
    [row] = project.parity("status", "--json", expect=0).json["rows"]
    targets = {backend + suffix for backend in ("cpu", "cuda", "rocm") for suffix in ("", "-bf16")}
    assert {target["target"] for target in row["targets"]} == targets
    assert "owner@example.org" in project.read("specs/tiny.md")
    assert [prompt["text"] for prompt in project.oracle("tiny")["prompts"]][2] == "  indented "
    token, text = project.oracle("tiny")["prompts"][0]["output"][0]
    assert f"\n        [{token}, {json.dumps(text, ensure_ascii=False)}],\n" in project.read("goldens/tiny/oracle.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_are_read_as_people_save_them(empty, tiny_model, encoding):
    add(empty, tiny_model, " é one \r\n\r\ntwo\u2028half\r\n".encode(encoding))
    assert [prompt["text"] for prompt in empty.oracle("new")["prompts"]] == [" é one ", "two\u2028half"]


def test_json_lines_take_text_and_ids(empty, tiny_model):
    add(empty, tiny_model, '{"text": "a\\nb"}\n{"ids": [5, 6], "tokens": 3}\n', name="prompts.jsonl")
    first, second = empty.oracle("new")["prompts"]
    assert (first["text"], second["prompt_ids"], len(second["output"])) == ("a\nb", [5, 6], 3)


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ("\n \n", "is empty"),
        ("fine\n" + "x" * 127, "prompt 2: the prompt is too long"),
        ('{"text": "a"}\n{"txet": "b"}', "line 2: unknown key 'txet'. Did you mean 'text'?"),
        ('{"ids": [9999]}', "outside the model's vocabulary"),
        ('{"text": "a", "ids": [1]}', "exactly one of"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no chat template"),
        (b"caf\xe9", "not valid UTF-8"),
    ],
)
def test_bad_prompts_are_named_and_nothing_is_written(project, tiny_model, prompts, cause):
    before = project.files(*WORKSPACE)
    assert cause in add(project, tiny_model, prompts, expect=2).err
    assert project.files(*WORKSPACE) == before


@pytest.mark.parametrize(
    ("row", "cause"), [("tiny", "already exists"), ("TINY", "already exists"), ("../up", "cannot name")]
)
def test_a_name_must_be_free_and_safe(project, tiny_model, row, cause):
    assert cause in add(project, tiny_model, "a", row=row, expect=2).err
    assert project.git("status", "--porcelain") == ""


def test_a_folder_that_is_no_model_is_named(project, tmp_path):
    assert "has no config.json" in add(project, tmp_path, "a", expect=2).err
    assert "neither a model's folder" in add(project, tmp_path / "absent", "a", expect=2).err


def test_capture_writes_a_first_oracle_and_never_another(project):
    before = project.files("goldens")
    assert "never overwrites" in project.parity("golden", "capture", "tiny", expect=2).err
    project.git("rm", "-rq", "goldens/tiny")
    assert "parity golden capture tiny" in project.parity("run", "tiny", "--backend", "cpu", expect=2).err
    project.parity("golden", "capture", "tiny", expect=0)
    assert project.files("goldens") == before


def test_init_keeps_a_workspace_in_git_despite_the_repository_s_rules(tmp_path, tiny_model):
    top = Project(tmp_path / "engine")
    top.write(".gitignore", "models/\n*.safetensors\n*.json\n*.jsonl\n")
    top.write(".gitattributes", "*.safetensors filter=lfs diff=lfs merge=lfs -text\n")
    project = Project.new(top.root, "checks/parity")
    add(project, tiny_model, "a")
    project.write("models/big/model.safetensors", "weights")
    project.commit()

    tracked = project.git("ls-files").split("\n")
    assert set(project.files(*WORKSPACE)) - set(tracked) == {"models/big/model.safetensors"}
    floats = next(path for path in tracked if path.endswith(".safetensors"))
    assert project.git("check-attr", "filter", floats).endswith("unset")
    assert project.parity("init", "--json", expect=0).json["written"] == []


def test_commands_find_the_workspace_from_below_or_with_dash_c(project, tmp_path):
    assert Project(project.root / "goldens/tiny").status("tiny") == "not-run"
    assert "parity init" in Project(tmp_path).parity("status", expect=2).err
    assert "tiny" in Project(tmp_path).parity("-C", "project", "status", expect=0).out
    assert "cannot change to" in Project(tmp_path).parity("-C", "absent", "status", expect=2).err
