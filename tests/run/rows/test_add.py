import json

import pytest

from testkit.project import Project
from tests.conftest import PROMPTS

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


@pytest.fixture
def no_capture(monkeypatch):
    monkeypatch.setattr("parity.reference.builder.capture", lambda *_: pytest.fail("the oracle was captured"))


@pytest.mark.parametrize(
    ("gone", "prompts", "flags", "cause"),
    [
        ([], "other", [], "prompts.jsonl exists and holds other prompts"),
        (["goldens/tiny"], "other", [], "prompts.jsonl exists and holds other prompts"),
        (["specs/prompts/tiny"], "other", [], "oracle.json exists and holds the oracle of another"),
        ([], PROMPTS, ["--tokens", 7], "oracle.json exists and holds the oracle of another"),
    ],
)
def test_what_a_deleted_row_left_is_never_overwritten(project, tiny_model, no_capture, gone, prompts, flags, cause):
    project.git("rm", "-rq", "models/tiny.toml", *gone)
    before = project.files(*WORKSPACE)
    assert cause in add(project, tiny_model, prompts, *flags, row="tiny", expect=2).err
    assert project.files(*WORKSPACE) == before


def test_a_new_row_does_not_inherit_an_anchor(empty, project, tiny_model, no_capture):
    empty.write("goldens/new/anchors/cpu/x86_64.json", project.read("goldens/tiny/oracle.json"))
    assert "a golden of an earlier row" in add(empty, tiny_model, "a", expect=2).err


def test_the_same_add_keeps_the_oracle_that_it_captured_before(project, tiny_model, no_capture):
    before = project.files(*WORKSPACE)
    (project.root / "models/tiny.toml").unlink()
    done = add(project, tiny_model, PROMPTS, "--tokens", 8, "--owner", "owner@example.org", row="tiny")
    assert "keeping goldens/tiny/oracle.json" in done.err and project.files(*WORKSPACE) == before


def test_prompts_that_already_lie_in_their_place_stay_as_they_were_written(empty, tiny_model):
    file = empty.write("specs/prompts/new/prompts.jsonl", written := '{"text":   "\\u00e9"}\n\n')
    empty.parity("add", "new", "--model", tiny_model, "--prompts", file, "--tokens", 2, expect=0)
    assert file.read_text() == written and empty.oracle("new")["prompts"][0]["text"] == "é"


def test_a_new_kernel_task_keeps_the_files_that_are_there(empty):
    mine = [empty.write(path, "mine") for path in ("specs/kernels/new/reference.py", "specs/new.md")]
    mine.append(empty.write("specs/kernels/hgemm/reference.py", "mine"))
    empty.parity("kernel", "new", "new", expect=0)
    assert "nothing was copied" in empty.parity("kernel", "copy", "hgemm", expect=2).err
    assert [file.read_text() for file in mine] == ["mine"] * 3
