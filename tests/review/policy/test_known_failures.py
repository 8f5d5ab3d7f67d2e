"""Which failing runs belong to a finding that is already open."""

from msgspec.structs import replace

from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.store.ledger import receipts
from parity.store.records.judgement import Check, Problem
from parity.store.records.review import StoredEvent
from parity.store.workspace.root import Workspace
from tests.support.breakages import BROKEN, CANDIDATE, kernel_run, run
from tests.support.engines import scripted
from tests.support.kernels import add_tasks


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
    [stored] = WorkingEventLog(workspace).events.values()
    workspace.remove(stored.path)
    symptoms = [replace(each, detail=None) for each in stored.event.symptoms]
    write_event(workspace, StoredEvent.of(finding, replace(stored.event, symptoms=symptoms, unlanded={})))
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
        edited = receipts.to_stored(replace(receipt, judgement=replace(receipt.judgement, problems=problems)))
        return team.parity("ingest", team.write(".parity/r.json", edited.data), "--json", expect=1).result["failure"]

    assert failure_with("candidate: out of memory at line 3 (random)") == "changed"
    assert failure_with("candidate: out of memory at line 7 (exact; random)") == "known"
    assert failure_with("baseline: out of memory at line 3 (random)") == "changed"
    assert failure_with("candidate: invalid syntax (random)") == "changed"


def test_a_numerical_failure_is_known_whichever_check_fires_until_it_grows(team):
    def drifting(nats):
        shift = f"[pair.__setitem__(1, pair[1] - {nats}) for step in first['logprobs'] for pair in step[1:]]"
        team.write("shift.py", shift)
        team.set_target("tiny", "mine", **scripted(team, "exec(Path('shift.py').read_text())"))
        return team.run(target="mine", expect=1)

    first = drifting(0.02)
    receipt = receipts.find(Workspace(team.root), first["receipt"]).receipt
    problems = [Problem("another-check", "the error is over its limit")]
    checks = [*receipt.judgement.checks, Check("another-check", 900, 1)]
    judgement = replace(receipt.judgement, problems=problems, checks=checks)
    renamed = team.write(".parity/r.json", receipts.to_stored(replace(receipt, judgement=judgement)).data)
    assert team.parity("ingest", renamed, "--json", expect=1).result["failure"] == "known"
    assert [drifting(nats)["failure"] for nats in (0.03, 0.05)] == ["known", "changed"]
