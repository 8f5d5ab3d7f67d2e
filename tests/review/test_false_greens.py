"""Ways in which a finding could excuse a broken engine, or end without a fix, each beside the honest case."""

import sys

import pytest
from msgspec.structs import replace

from parity.ledger import receipts
from parity.review.log.events import StoredEvent, write_event
from parity.review.working_log import WorkingEventLog
from parity.workspace.root import Workspace
from testkit.models import save_tiny
from tests.support.kernels import add_tasks

DUMP, ROW, PROMPTS = "out/ids.json", "models/tiny.toml", "specs/prompts/tiny/prompts.jsonl"
CANDIDATE = "specs/kernels/hgemm/candidate.py"
ENGINE = """import json, sys
import fault
answers = json.load(open("out/ids.json"))
for line in sys.stdin:
    print(json.dumps({"outputs": [{"ids": ids} for ids in answers]}), flush=True)
"""
BROKEN, FIXED = "raise MemoryError('CUDA out of memory')\n", "size = 1\n"
PADDING = "".join(f"# line {number}\n" for number in range(9))


@pytest.fixture(scope="module")
def engine_template(team_template, tmp_path_factory):
    team = team_template.at(team_template.copy(tmp_path_factory.mktemp("engine") / "team").root)
    team.write("engine.py", ENGINE)
    team.write("fault.py", PADDING + FIXED)
    command = [sys.executable, "-B", "engine.py"]
    team.set_target("tiny", "engine", engine="command", command=command, logprobs=False)
    team.land()
    return team


@pytest.fixture
def engine(engine_template, tmp_path):
    """`team` with the target `engine`: a program that works until fault.py is broken."""
    return engine_template.at(engine_template.copy(tmp_path / "team").root)


def run(team, *flags, expect=None):
    return team.run(*flags, target="engine", expect=expect)


def broken_on_main(team, *, approved=True):
    team.write("fault.py", PADDING + BROKEN)
    team.land()
    finding = run(team, expect=1)["finding"]
    if approved:
        team.approve(team.diagnose(finding, "product"))
    team.land()
    return finding


def commit_only(team, *paths):
    team.git("add", *paths)
    team.git("commit", "-qm", "Commit some files")


def kernel_run(team, *flags, expect=1):
    return team.parity("run", "hgemm", "--backend", "cpu", "--json", *flags, expect=expect).result


def break_kernel(team, error="RuntimeError('CUDA out of memory')"):
    team.write(CANDIDATE, f"def run(out, a, b):\n    raise {error}\n")


def test_a_break_cannot_bring_its_own_finding(engine):
    engine.write("fault.py", BROKEN)
    finding = run(engine, expect=1)["finding"]
    engine.commit()
    assert engine.guard() == ["new-finding"]
    diagnosis = engine.diagnose(finding, "product")
    assert engine.guard() == ["new-finding"]
    engine.approve(diagnosis)
    assert engine.guard() == []


def test_a_finding_lands_alone_or_with_its_new_target(engine):
    engine.write("fault.py", BROKEN)
    engine.land()
    run(engine, expect=1)
    engine.commit()
    engine.write("stray.log", "text")
    assert engine.guard() == []
    engine.git("branch", "-f", "main", "HEAD")
    engine.write("wrong.json", "[[1], [2], [3]]")
    engine.set_target("tiny", "new", engine="file", path="wrong.json")
    engine.run(target="new", expect=1)
    assert engine.guard() == []


def test_a_break_cannot_bring_a_second_finding(engine):
    broken_on_main(engine)
    engine.write("fault.py", "def (")
    assert run(engine, expect=1)["failure"] == "changed"
    assert engine.guard() == ["new-finding"]


def test_a_break_cannot_reopen_a_closed_finding(engine):
    finding = broken_on_main(engine)
    engine.git("checkout", "-qb", "attempt")
    engine.write("attempt.c", "still wrong")
    run(engine, expect=1)
    engine.commit()
    engine.git("checkout", "-q", "change")
    engine.write("fault.py", FIXED)
    assert run(engine, expect=0)["closed"] == [finding]
    engine.land()
    engine.write("fault.py", BROKEN)
    engine.git("checkout", "attempt", "--", "findings")
    assert engine.findings("tiny") == [finding] and engine.guard() == ["new-finding"]


@pytest.mark.parametrize("committed", [False, True])
def test_a_finding_that_landed_first_does_not_excuse_its_cause(engine, committed):
    engine.write("fault.py", BROKEN)
    if committed:
        engine.commit()
    run(engine, expect=1)
    engine.git("reset", "-q", "--hard", "main")
    engine.land()
    engine.write("other.c", "unrelated")
    assert engine.guard() == []
    engine.write("fault.py", "# later\n" + BROKEN)
    assert engine.guard() == ["new-finding"]


def test_a_crash_is_known_only_with_the_same_message(engine):
    def crash(log):
        engine.write("fault.py", f"raise SystemExit({log!r})")
        return run(engine, expect=1)

    first = crash("Mon 10:02:11 loading\nCUDA out of memory: 2.00 GiB at 0x7f3a in /tmp/a/x.cu:12\nerror: exiting")
    again = crash("warming up\nCUDA out of memory: 512 MiB at 0xc0de in /home/b/y.cu:99\nerror: exiting")
    other = crash("SyntaxError: invalid syntax\nerror: exiting")
    assert [each["failure"] for each in (first, again, other)] == ["new", "known", "changed"]
    for each in (first, other):
        engine.parity("discard", each["finding"], expect=0)
    assert crash("SyntaxError: invalid syntax\nerror: exiting")["finding"] == other["finding"] != first["finding"]


def test_a_finding_that_was_stored_without_details_is_still_recognised(engine):
    engine.write("fault.py", BROKEN)
    finding = run(engine, expect=1)["finding"]
    workspace = Workspace(engine.root)
    [filed] = WorkingEventLog(workspace).events.values()
    workspace.remove(filed.path)
    symptoms = [replace(each, detail=None) for each in filed.event.symptoms]
    write_event(workspace, StoredEvent.of(finding, replace(filed.event, symptoms=symptoms, unlanded={})))
    assert run(engine, "--allow-known", expect=0)["finding"] == finding
    engine.write("fault.py", "def (")
    run(engine, "--allow-known", expect=1)


def test_a_kernel_s_fault_is_known_only_for_the_same_role_and_message(team, monkeypatch):
    add_tasks(team, monkeypatch, "hgemm")
    team.land()
    team.write(CANDIDATE, "def run(out, a, b):\n    out.fill_(1)\n")
    result = kernel_run(team)
    assert team.guard() == ["new-finding"]
    receipt = receipts.find(Workspace(team.root), result["receipt"]).receipt

    def failure_with(message):
        problems = [replace(each, code="crash", message=message) for each in receipt.judgement.problems]
        edited = receipts.seal(replace(receipt, judgement=replace(receipt.judgement, problems=problems)))
        return team.parity("ingest", team.write(".parity/r.json", edited.data), "--json", expect=1).result["failure"]

    assert failure_with("candidate: out of memory at line 3 (random)") == "changed"
    assert failure_with("candidate: out of memory at line 7 (exact; random)") == "known"
    assert failure_with("baseline: out of memory at line 3 (random)") == "changed"
    assert failure_with("candidate: invalid syntax (random)") == "changed"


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


def copy_then_remove(team):
    team.set_target("tiny", "copy", engine="file", path=DUMP, timeout=5.0)
    team.land()
    team.remove_target("tiny", "dump")


def rename_row(team):
    team.git("mv", ROW, "models/other.toml")
    team.git("mv", "goldens/tiny", "goldens/other")


SAME_TARGET_AND_WEIGHTS = {
    "timeout": lambda t: t.set_target("tiny", "dump", timeout=601.0),
    "cases": lambda t: t.set_target("tiny", "dump", cases=["prompts"]),
    "a prompt": lambda t: t.replace(PROMPTS, "France", "Spain"),
    "the pin's place": lambda t: t.replace(ROW, "[model]", "[model]\ntrust_remote_code = true"),
    "one more pinned file": lambda t: t.replace(ROW, "[model.files]", f'[model.files]\n"notes" = "{"a" * 64}"'),
    "the target's name": lambda t: t.replace(ROW, "[targets.dump]", "[targets.renamed]\nbatch_size = 2"),
    "a copy of the target": copy_then_remove,
    "the row's name": rename_row,
}


@pytest.mark.parametrize("edit", SAME_TARGET_AND_WEIGHTS)
def test_no_edit_ends_a_finding_without_a_diagnosis(team, edit):
    finding = team.fail()
    team.land()
    SAME_TARGET_AND_WEIGHTS[edit](team)
    team.approve(team.revise("--finding", finding, "--supersede"))
    assert team.findings("tiny") == [finding]
    assert f"parity diagnose {finding}" in team.parity("guard", "--base", "main", expect=1).out


@pytest.mark.parametrize("edit", ["timeout", "the pin's place", "the target's name", "the row's name"])
def test_the_next_steps_then_end_it(team, edit):
    finding = team.fail()
    team.land()
    SAME_TARGET_AND_WEIGHTS[edit](team)
    team.approve(team.revise("--finding", finding, "--supersede"))
    if f"parity reproduce {finding}" in team.parity("status", "tiny").out:
        team.parity("reproduce", finding, expect=1)
    assert f"parity diagnose {finding}" in team.parity("status", "tiny").out
    team.approve(team.diagnose(finding, "contract"))
    assert team.findings("tiny") == [] and team.guard() == []


def test_a_kernel_s_contract_does_not_end_a_finding_without_a_diagnosis(team, monkeypatch):
    add_tasks(team, monkeypatch, "hgemm")
    break_kernel(team)
    team.land()
    finding = kernel_run(team)["finding"]
    team.land()
    team.replace("specs/kernels/hgemm/contract.toml", "version = 1", "version = 2")
    team.approve(team.revise("--finding", finding, "--supersede"))
    assert team.findings("hgemm") == [finding] and team.guard() == ["open-finding"]


def test_a_finding_comes_back_with_its_weights_in_another_place(team, tiny_model, tmp_path):
    finding = team.fail()
    team.land()
    team.parity("pin", "tiny", "--model", save_tiny(tmp_path / "next", seed=1), expect=0)
    team.approve(team.propose("--finding", finding))
    assert team.findings("tiny") == []
    team.parity("pin", "tiny", "--model", tiny_model, expect=0)
    team.replace(ROW, "[model]", "[model]\ntrust_remote_code = true")
    assert team.findings("tiny") == [finding]


def test_a_revision_from_before_the_rule_keeps_its_effect_only_if_it_has_landed(team):
    finding = team.fail()
    team.land()
    team.set_target("tiny", "dump", timeout=601.0)
    signed = team.revise("--finding", finding, "--supersede")
    desk = WorkingEventLog(Workspace(team.root))
    filed = desk.events[signed]
    desk.workspace.remove(filed.path)
    old = desk.sign(filed.folder, replace(filed.event, strict=False, signature=None), team.keys["owner"])
    write_event(desk.workspace, old)
    team.approve(old.id)
    assert team.guard() == ["open-finding"]
    team.git("branch", "-f", "main", team.commit())
    assert team.findings("tiny") == [] and team.guard() == []
