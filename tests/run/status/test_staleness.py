"""A pass speaks only for the engine and the sources that it tested."""

import json
import shlex

import pytest

from tests.support.engines import run, scripted


def changed(project, target="mine"):
    [row] = project.parity("status", "tiny", "--json").json["rows"]
    [found] = [each for each in row["targets"] if each["target"] == target]
    assert found["status"] == ("stale" if found["changed"] else "passing")
    return found["changed"]


@pytest.fixture
def built(project):
    """A passing target whose program git ignores, with committed sources."""
    project.write(".gitignore", "build/\n")
    project.write("src/engine.c", "right")
    project.write("build/engine", f"#!/bin/sh\nexec {shlex.join(scripted(project)['command'])}\n").chmod(0o755)
    project.set_target("tiny", "mine", engine="command", command=["./build/engine"])
    project.commit()
    run(project, expect=0)
    return project


@pytest.mark.parametrize(
    ("edit", "what"),
    [
        (lambda project: project.write("build/engine", "#!/bin/sh\nexit 1\n"), "engine"),
        (lambda project: (project.root / "build/engine").unlink(), "engine"),
        (lambda project: project.write("build/libkernels.so", "new"), "engine"),
        (lambda project: project.write("src/engine.c", "wrong"), "sources"),
        (lambda project: (project.write("src/engine.c", "wrong"), project.commit()), "sources"),
        (lambda project: project.write("src/new.c", "wrong"), "sources"),
        (lambda project: (project.root / "src/engine.c").unlink(), "sources"),
    ],
)
def test_a_pass_goes_stale_with_its_engine_or_its_sources(built, tmp_path, edit, what):
    assert changed(built) == []
    edit(built)
    assert changed(built) == [what]
    built.parity("report", "--junit", tmp_path / "junit.xml", expect=0)
    assert '<skipped message="stale' in (tmp_path / "junit.xml").read_text()


def test_status_names_the_commit_that_was_tested_and_the_edited_file(built):
    commit = built.git("rev-parse", "HEAD")
    built.write("src/engine.c", "wrong")
    shown = built.parity("status").out
    assert f"commit {commit[:10]};" in shown and "changed since: sources (src/engine.c)" in shown
    built.git("checkout", "src")
    assert changed(built) == []


def test_logs_reports_and_exports_are_no_sources(built):
    run(built, "--export", "receipts", expect=0)
    built.write("engine.log", "text")
    built.parity("report", "--html", "report.html", expect=0)
    assert changed(built) == []


def test_committing_what_was_tested_leaves_a_pass_fresh(built):
    built.write("src/engine.c", "also right")
    run(built, expect=0)
    built.git("commit", "-qam", "Change the engine")
    assert changed(built) == []


@pytest.mark.parametrize(
    ("pattern", "file"), [("src/**", "src/a/new.h"), ("src", "src/engine.c"), ("build", "build/x")]
)
def test_sources_says_which_files_count(built, pattern, file):
    run(built, expect=0, sources=[pattern])
    built.write("README.md", "prose")
    built.commit()
    assert changed(built) == []
    built.write(file, "wrong")
    assert changed(built) == ["sources"]


def test_a_pattern_that_matches_nothing_is_refused(built):
    assert "no file matches 'scr/**'" in run(built, expect=2, sources=["src/**", "scr/**"])["reason"]


def test_an_ignored_dump_that_changes_or_goes_makes_its_pass_stale(project):
    project.write(".gitignore", "ids.json\n")
    dump = project.write("ids.json", json.dumps(project.oracle_ids("tiny")))
    run(project, expect=0, engine="file", path="ids.json")
    assert changed(project) == []
    dump.write_text("[]")
    assert changed(project) == ["dump"]
    dump.unlink()
    assert changed(project) == ["dump"]


def test_another_release_of_the_engine_s_library_makes_a_pass_stale(project, monkeypatch):
    project.parity("run", "tiny", "--backend", "cpu", expect=0)
    assert changed(project, "cpu") == []
    monkeypatch.setattr("parity.run.status.staleness.installed_version", lambda name: "99.0")
    assert changed(project, "cpu") == ["torch", "transformers"]


def test_a_model_file_that_is_replaced_makes_a_pass_stale(built):
    import hashlib

    built.write("build/model.gguf", "weights")
    shown = {"model.gguf": hashlib.sha256(b"weights").hexdigest()}
    command = scripted(built, f"reply['artifacts'] = {shown}")["command"]
    built.write("build/engine", f"#!/bin/sh\nexec {shlex.join(command)}\n")
    run(built, expect=0, command=["./build/engine", "--model=build/model.gguf"], artifacts=shown)
    assert changed(built) == []
    built.write("build/model.gguf", "other weights")
    assert changed(built) == ["weights"]


@pytest.fixture
def clone(built, tmp_path):
    """A clone without the program, and the receipt of a run in the original."""
    run(built, "--export", tmp_path / "receipts", expect=0)
    built.git("clone", "-q", built.root, tmp_path / "clone")
    return type(built)(tmp_path / "clone"), next((tmp_path / "receipts/pass").iterdir())


def test_a_pass_from_another_machine_counts_for_the_same_sources_only(clone):
    project, receipt = clone
    assert project.parity("ingest", receipt, expect=0).out.startswith("PASS") and changed(project) == []
    project.write("src/engine.c", "wrong")
    assert project.parity("ingest", receipt, expect=3).out.startswith("STALE") and changed(project) == ["sources"]


def test_a_pass_for_other_goldens_is_stale_until_it_is_judged_again(clone):
    project, receipt = clone
    project.replace("goldens/tiny/oracle.json", '"eos_ids": [256]', '"eos_ids": []')
    done = project.parity("ingest", receipt, expect=3)
    assert "PASS" not in done.out and "changed since: oracle" in done.out
    assert project.parity("ingest", receipt, "--json", expect=3).result["verdict"] == "not-run"
    project.git("checkout", "goldens")
    assert project.status("tiny", "mine") == "stale"
    project.parity("ingest", receipt, expect=0)
    assert changed(project) == []


@pytest.mark.parametrize(
    "edit",
    [
        lambda receipt: receipt.update(labels=[]),
        lambda receipt: receipt["labels"].append("image sha256:0123456789abcdef, verified"),
        lambda receipt: (receipt.update(labels=[]), receipt["identity"].update(weights="verified")),
    ],
)
def test_edited_labels_are_refused(clone, tmp_path, edit):
    project, path = clone
    edit(receipt := json.loads(path.read_text()))
    (tmp_path / "edited.json").write_text(json.dumps(receipt))
    assert "Nothing was taken in" in project.parity("ingest", tmp_path / "edited.json", expect=2).err
    assert project.status("tiny", "mine") == "not-run"
