"""What `status` keeps to save time never keeps a pass green."""

import errno
import json
import os
import shlex
import subprocess
import sys
import time

import pytest

from parity.run.status import caches
from tests.support.engines import run, scripted


def changed(project, target):
    [row] = project.parity("status", "--json").json["rows"]
    return row["error"] or next(each["changed"] for each in row["targets"] if each["target"] == target)


def edit_in_disguise(path, old, new):
    """Change a file in place, keeping its size and its modification time."""
    before, data = path.stat(), path.read_bytes()
    assert old in data and len(old) == len(new)
    path.write_bytes(data.replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def cached(team, monkeypatch):
    """A passing dump, whose row comes from the cache."""
    monkeypatch.setattr(caches, "MIN_AGE_NS", 0)
    monkeypatch.setattr("parity.store.ledger.index.MIN_AGE_NS", 0)
    team.git("rm", "-q", "--cached", "out/ids.json")
    team.write(".gitignore", "out/\nbuild/\npids\n")
    os.utime(team.write("src/engine.c", "right"), (1, 1))  # git itself reads a file that is as new as its index
    team.commit()
    team.run(expect=0)
    with monkeypatch.context() as patch:
        patch.setattr(caches, "read_row", None)
        assert changed(team, "dump") == []
    return team


@pytest.mark.parametrize(
    ("pattern", "old", "new", "what"),
    [
        ("goldens/tiny/oracle.json", b"[256]", b"[255]", "oracle"),
        ("goldens/tiny/*.safetensors", b"top_ids", b"top_idz", "oracle"),
        ("specs/prompts/tiny/*", b"France", b"Greece", "prompts"),
        ("models/tiny.toml", b"tokens = 8", b"tokens = 7", "prompts"),
        ("out/ids.json", b"], [", b"],[ ", "dump"),
    ],
)
def test_an_edit_that_keeps_size_and_time_makes_a_pass_stale(cached, pattern, old, new, what):
    edit_in_disguise(next(cached.root.glob(pattern)), old, new)
    assert changed(cached, "dump") == [what]


def test_so_does_one_of_a_program(cached):
    program = cached.write("build/engine", f"#!/bin/sh\n# right\nexec {shlex.join(scripted(cached)['command'])}\n")
    program.chmod(0o755)
    run(cached, expect=0, engine="command", command=["./build/engine"])
    assert changed(cached, "mine") == []
    edit_in_disguise(program, b"right", b"wrong")
    assert changed(cached, "mine") == ["engine"]


@pytest.mark.parametrize(
    "setting",
    [
        ("config", "core.trustctime", "false"),
        ("config", "core.checkStat", "minimal"),
        ("update-index", "--assume-unchanged", "src/engine.c"),
        ("update-index", "--skip-worktree", "src/engine.c"),
    ],
)
def test_so_does_one_of_a_source_that_git_is_told_to_overlook(cached, setting):
    cached.git(*setting)
    assert changed(cached, "dump") == []
    time.sleep(1.1)  # git may compare whole seconds
    edit_in_disguise(cached.root / "src/engine.c", b"right", b"wrong")
    assert changed(cached, "dump") == ["sources"]


def test_a_new_anchor_or_a_missing_golden_is_seen(cached):
    (cached.root / "goldens/tiny/anchors/dump").mkdir(parents=True)
    assert changed(cached, "dump") == []
    anchor = cached.write("goldens/tiny/anchors/dump/cpu.json", cached.read("goldens/tiny/oracle.json"))
    assert changed(cached, "dump") == ["anchor"]
    anchor.unlink()
    next(cached.root.glob("goldens/tiny/*.safetensors")).unlink()
    assert changed(cached, "dump") == ["oracle"]


def test_a_file_that_was_just_written_is_not_trusted_to_keep_its_times(team):
    team.write("models/tiny.toml", team.read("models/tiny.toml"))
    (team.root / ".parity/cache/rows").unlink(missing_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(caches, "MIN_AGE_NS", 3600 * 10**9)
        team.run(expect=0)
    assert not (team.root / ".parity/cache/rows").exists()


def test_a_receipt_that_is_copied_in_or_deleted_is_seen(cached, tmp_path):
    other = cached.at(cached.copy(tmp_path / "other").root)
    other.dump(wrong_at=1)
    path = f".parity/receipts/{other.run('--no-record', expect=1)['receipt']}.json"
    copied = cached.write(path, other.read(path))
    assert cached.status("tiny") == "failing"
    copied.unlink()
    assert cached.status("tiny") == "passing"


def test_a_finding_s_receipt_that_is_edited_is_no_longer_shown(cached, monkeypatch):
    monkeypatch.setattr("parity.run.status.caches.MIN_AGE_NS", 0)
    cached.fail()
    for _ in range(2):
        assert "first seen just now; IDs only" in cached.parity("status", expect=1).out
    assert (cached.root / ".parity/cache/findings").exists()
    edit_in_disguise(next(cached.root.glob("findings/*/receipts/*")), b"IDs only", b"IDs also")
    assert "first seen just now; IDs" not in cached.parity("status", expect=1).out


@pytest.mark.parametrize("name", ["rows", "latest"])
def test_a_damaged_cache_is_not_read(cached, name):
    edit_in_disguise(cached.root / ".parity/cache" / name, b"oracle:tiny", b"oracle:tinx")
    assert changed(cached, "dump") == []


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_cache_that_cannot_be_written_changes_no_answer(cached, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("parity.store.workspace.cache.write_atomic", refuse)
    (cached.root / ".parity/cache/latest").unlink()
    edit_in_disguise(cached.root / "goldens/tiny/oracle.json", b"[256]", b"[255]")
    assert changed(cached, "dump") == changed(cached, "dump") == ["oracle"]


def test_status_loads_neither_numpy_nor_the_database(cached):
    script = "import sys; from parity.cli import execute; execute(['status']); print(json.dumps(list(sys.modules)))"
    out = subprocess.check_output([sys.executable, "-c", f"import json; {script}"], cwd=cached.root, text=True)
    assert "passing" in out and not {"numpy", "sqlite_utils"} & set(json.loads(out.splitlines()[-1]))
