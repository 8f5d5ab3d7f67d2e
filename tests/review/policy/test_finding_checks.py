"""A change cannot bring the finding that would excuse it."""

import pytest

from tests.support.breakages import (
    BROKEN,
    FIXED,
    broken_on_main,
    run,
)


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
