"""A finding closes only with its fix committed, and a failure that returns is not a known one."""

import pytest

from parity.review.log.working_log import WorkingEventLog
from parity.store.records.review import Closing
from parity.store.workspace.root import Workspace
from tests.support.breakages import (
    BROKEN,
    CANDIDATE,
    ENGINE,
    FIXED,
    PADDING,
    break_kernel,
    broken_on_main,
    commit_only,
    kernel_run,
    run,
)
from tests.support.kernels import add_tasks


def test_a_failure_that_comes_back_after_an_unclosed_fix_is_not_known(engine, tmp_path):
    finding = broken_on_main(engine)
    engine.write("other.c", "unrelated")
    engine.replace("fault.py", "line 0", "a comment")
    engine.land()
    run(engine.clone(tmp_path / "unrelated"), "--allow-known", expect=0)

    engine.replace("fault.py", BROKEN, FIXED)
    engine.land()
    engine.replace("fault.py", FIXED, BROKEN)
    engine.write("other.c", "unrelated again")
    run(engine, "--allow-known", expect=1)
    engine.commit()
    run(engine.clone(tmp_path / "returned"), "--allow-known", expect=1)

    engine.approve(engine.diagnose(finding, "product"))
    engine.commit()
    run(engine.clone(tmp_path / "reviewed"), "--allow-known", "--no-record", expect=0)


def test_a_failure_that_comes_back_in_other_words_after_a_pass_is_not_known(engine, tmp_path):
    finding = broken_on_main(engine, approved=False)
    engine.replace("fault.py", BROKEN, FIXED)
    engine.commit()
    assert "is not committed" in engine.parity("run", "tiny", "--target", "engine", "--allow-known", expect=1).out
    engine.land()
    run(engine.clone(tmp_path / "fixed"), "--allow-known", expect=0)

    engine.write("fault.py", BROKEN)
    engine.commit()
    assert run(engine.clone(tmp_path / "returned"), "--allow-known", expect=1)["finding"] == finding
    engine.approve(engine.diagnose(finding, "product"))
    engine.commit()
    run(engine, "--allow-known", expect=0)


def test_a_shallow_clone_cannot_call_a_failure_known(engine, tmp_path):
    broken_on_main(engine)
    run(engine.clone(tmp_path / "whole"), "--allow-known", expect=0)
    shallow = engine.clone(tmp_path / "shallow", "--depth=1")
    assert "fetch-depth: 0" in shallow.parity("run", "tiny", "--target", "engine", "--allow-known", expect=1).out


def test_a_fix_that_is_never_committed_closes_nothing(engine, tmp_path):
    finding = broken_on_main(engine)
    engine.replace("fault.py", BROKEN, FIXED)
    assert run(engine, expect=0)["closed"] == [finding] and engine.guard() == []
    engine.write("other.c", "unrelated")
    commit_only(engine, "findings", "other.c")
    assert engine.guard() == ["uncommitted-fix"]
    assert engine.clone(tmp_path / "clone").findings("tiny") == [finding]
    run(engine.clone(tmp_path / "shallow", "--depth=1"), "--allow-known", expect=1)
    engine.git("checkout", "fault.py")
    assert engine.findings("tiny") == [finding]

    engine.replace("fault.py", BROKEN, "size = 2\n")
    engine.land()
    assert engine.findings("tiny") == []


def test_a_fix_whose_commit_is_dropped_closes_nothing(engine):
    finding = broken_on_main(engine)
    engine.replace("fault.py", BROKEN, FIXED)
    engine.commit()
    assert run(engine, expect=0)["closed"] == [finding]
    engine.git("reset", "-q", "--hard", "main")
    assert engine.findings("tiny") == [finding] and engine.guard() == ["uncommitted-fix"]


@pytest.mark.parametrize("how", ["rebase", "squash", "merge"])
def test_a_committed_fix_stays_closed_however_it_lands(engine, tmp_path, how):
    finding = broken_on_main(engine)
    engine.replace("fault.py", BROKEN, FIXED)
    engine.write("stray.log", "text")
    run(engine, expect=0)
    commit_only(engine, "findings", "fault.py")
    assert engine.guard() == []
    engine.git("checkout", "-q", "main")
    engine.replace("fault.py", "line 0", "a comment")
    commit_only(engine, "fault.py")
    engine.git("branch", "before")
    if how == "rebase":
        engine.git("rebase", "-q", "main", "change")
    else:
        engine.git("merge", "--squash" if how == "squash" else "--no-commit", "change")
        engine.git("commit", "-qm", "Land the fix")
    clone = engine.clone(tmp_path / "clone")
    assert clone.findings("tiny") == [] and clone.guard("origin/before") == []

    clone.write("fault.py", PADDING + BROKEN)
    clone.commit()
    again = run(clone, "--allow-known", expect=1)
    assert again["failure"] == "new" and again["finding"] != finding


def test_a_local_edit_that_is_no_part_of_the_fix_is_no_dead_end(engine):
    broken_on_main(engine)
    engine.replace("fault.py", BROKEN, FIXED)
    engine.write("engine.py", ENGINE + "# debugging\n")
    run(engine, expect=0)
    commit_only(engine, "findings", "fault.py")
    assert engine.guard() == ["uncommitted-fix"]
    engine.git("checkout", "engine.py")
    assert run(engine, expect=0)["closed"]
    engine.land()


def test_a_kernel_s_fix_must_be_committed_too(team, monkeypatch):
    add_tasks(team, monkeypatch, "hgemm")
    fixed = team.read(CANDIDATE)
    break_kernel(team)
    team.land()
    team.approve(team.diagnose(finding := kernel_run(team)["finding"], "product"))
    team.land()
    team.write(CANDIDATE, fixed)
    assert kernel_run(team, expect=0)["closed"] == [finding]
    commit_only(team, "findings")
    assert team.guard() == ["uncommitted-fix"]
    break_kernel(team)
    assert team.findings("hgemm") == [finding]
    team.write(CANDIDATE, fixed)
    team.land()
    assert team.findings("hgemm") == []


def test_a_kernel_s_failure_that_comes_back_is_not_known(team, monkeypatch):
    add_tasks(team, monkeypatch, "hgemm")
    fixed = team.read(CANDIDATE)
    break_kernel(team)
    team.land()
    team.approve(team.diagnose(finding := kernel_run(team)["finding"], "product"))
    team.land()
    assert kernel_run(team, "--allow-known", "--no-record", expect=0)["failure"] == "known"

    team.write(CANDIDATE, fixed)
    team.land()
    break_kernel(team)
    returned = kernel_run(team, "--allow-known", "--no-record")
    assert (returned["finding"], returned["failure"]) == (finding, "changed")
    team.commit()
    done = team.parity("run", "hgemm", "--backend", "cpu", "--allow-known", "--no-record", expect=1)
    assert f"{CANDIDATE} was changed and then changed back" in " ".join(done.text.split())


def name_sources(team, sources):
    """Land a file that the engine does not use and, if given, the list of those that it does."""
    team.write("other.c", "first")
    if sources:
        team.set_target("tiny", "engine", sources=sources)
        team.approve(team.revise())
    team.land()


@pytest.mark.parametrize(("sources", "fix"), [(["fault.py"], ["fault.py"]), (None, ["fault.py", "other.c"])])
def test_only_a_target_s_sources_are_part_of_its_fix(engine, sources, fix):
    name_sources(engine, sources)
    finding = broken_on_main(engine)
    engine.replace("fault.py", BROKEN, FIXED)
    engine.write("other.c", "second")
    assert run(engine, expect=0)["closed"] == [finding]
    [closing] = WorkingEventLog(Workspace(engine.root)).of(finding, Closing)
    assert [each.path for each in closing.event.fix] == fix

    commit_only(engine, "findings")
    assert engine.guard() == ["uncommitted-fix"]
    commit_only(engine, "fault.py")
    assert engine.guard() == ([] if sources else ["uncommitted-fix"])


@pytest.mark.parametrize(
    ("sources", "path", "failure"),
    [(["fault.py"], "other.c", "known"), (["fault.py"], "fault.py", "changed"), (None, "other.c", "changed")],
)
def test_only_a_target_s_sources_show_that_a_failure_came_back(engine, sources, path, failure):
    name_sources(engine, sources)
    broken_on_main(engine)
    for text in (FIXED, engine.read(path)):
        engine.write(path, text)
        engine.commit()
    assert run(engine, "--allow-known", expect=0 if failure == "known" else 1)["failure"] == failure
