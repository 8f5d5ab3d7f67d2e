import ctypes
import sys

import psutil
import pytest

from parity.errors import CannotRun
from parity.store.host import descendants, process
from parity.store.host.process import Child


@pytest.fixture
def start(tmp_path):
    children = []

    def start(source):
        children.append(Child([sys.executable, "-S", "-u", "-c", source], tmp_path, talks=True))
        return children[-1]

    yield start
    for child in children:
        child.stop()


def test_a_child_that_writes_before_it_has_read_everything_does_not_deadlock(start):
    child = start("import sys\nwhile data := sys.stdin.buffer.read1(4096): sys.stdout.buffer.write(data)")
    line = b"x" * 3_000_000
    assert child.exchange(line, 60, 2 * len(line)) == line
    assert child.close_and_read(60, 100) is None and child.wait(60) == 0


def test_a_child_that_never_reads_times_out(start):
    with pytest.raises(TimeoutError):
        start("import time; time.sleep(600)").exchange(b"x" * 3_000_000, 0.2, 100)


def test_lines_that_arrive_together_are_given_one_at_a_time(start):
    child = start("import os; input(); os.write(1, b'one\\n\\ntwo\\nthree'); input()")
    assert [child.exchange(b"", 60, 100), child.exchange(b"", 60, 100)] == [b"one", b"two"]
    assert child.close_and_read(60, 100) == b"three"


@pytest.mark.parametrize(("handler", "status"), [("lambda *_: exit(7)", 7), ("signal.SIG_IGN", -9)])
def test_a_child_may_answer_sigterm_but_not_outstay_its_grace(start, handler, status):
    child = start(f"import signal, time; from sys import exit; signal.signal(15, {handler}); print(1); time.sleep(600)")
    child.exchange(b"", 60, 100)
    child.stop(grace=30 if status == 7 else 0.1)
    assert child.wait(0) == status


def is_subreaper():
    value = ctypes.c_int()
    assert ctypes.CDLL(None).prctl(37, ctypes.byref(value), 0, 0, 0) == 0
    return bool(value.value)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
@pytest.mark.parametrize("before", [False, True])
def test_the_caller_is_a_subreaper_only_while_it_has_children(start, tmp_path, monkeypatch, before):
    monkeypatch.setattr(process, "SUBREAPER", descendants.Subreaper())  # A server of another test may still run.
    original = descendants._set_subreaper(before)
    try:
        first, second = start("input()"), start("input()")
        first.stop()
        first.stop()
        assert is_subreaper()
        second.stop()
        assert is_subreaper() == before
        with pytest.raises(CannotRun):
            Child(["no-such-program"], tmp_path)
        assert is_subreaper() == before
    finally:
        descendants._set_subreaper(original)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
def test_a_grandchild_in_a_session_of_its_own_is_found_and_reaped(start):
    sleeper = "subprocess.Popen(['sleep', '600'], start_new_session=True, stderr=subprocess.DEVNULL)"
    child = start(f"import os, subprocess; input(); print(os.getpid(), {sleeper}.pid); input()")
    leader, grandchild = map(int, child.exchange(b"", 60, 100).split())
    with descendants.SUBREAPER:
        found = descendants.descendants(leader)
        child.stop()
        running = descendants.still_running(found)
        descendants.kill_and_reap([grandchild])
    assert found == running == {grandchild}
    assert not psutil.pid_exists(grandchild)
