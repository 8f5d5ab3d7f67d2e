"""Faults that only a process of its own can show or survive."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from parity.errors import CannotRun
from parity.kernels.harness.worker import open_device
from parity.kernels.workers import GpuLock
from tests.support.gpu import pretend_gpu
from tests.support.kernels import FAULTY


def run(project, function, *flags, expect):
    project.write("apart.py", FAULTY.read_text().replace("Path(__file__).parents[2]", "Path()"))
    arguments = ("hgemm", "--backend", "cpu", "--case", "70x40x208", "--candidate", f"apart.py:{function}", "--json")
    return project.parity("kernel", "run", *arguments, *flags, expect=expect).result


@pytest.mark.parametrize(
    ("function", "code", "words"),
    [
        ("segfaults", "crash", "signal 11"),
        ("exits_cleanly", "crash", "SystemExit"),
        ("edits_the_reference", "sources-changed", "reference"),
        ("patches_the_harness", "tampered", "outputs.measure"),
    ],
)
def test_a_fault_of_the_process_fails_the_run(hgemm, function, code, words):
    problem = run(hgemm, function, expect=1)["problems"][0]
    assert problem["code"] == code
    assert words in problem["message"]


@pytest.mark.parametrize(("function", "seconds", "code"), [("hangs", 4, "timeout"), ("leaves_a_child", 60, "children")])
def test_nothing_outlives_a_role(hgemm, function, seconds, code):
    [problem] = run(hgemm, function, "--timeout", seconds, expect=1)["problems"]
    assert problem["code"] == code
    assert not Path("/proc", hgemm.read("child.pid")).exists()


def test_a_missing_library_is_no_verdict(hgemm):
    result = run(hgemm, "needs_a_library", expect=3)
    assert (result["verdict"], result["receipt"]) == ("not-run", None)
    assert "flydsl_that_is_not_installed" in result["reason"]


def test_a_kernel_may_print_and_is_bound_to_the_files_that_it_imports(hgemm):
    hgemm.write("helper.py", "def product(a, b):\n    print('{}')\n    return (a.float() @ b.float().T).bfloat16()\n")
    hgemm.write("apart.py", "from helper import product\n\ndef run(out, a, b):\n    return product(a, b)\n")
    done = hgemm.parity("kernel", "run", "hgemm", "--backend", "cpu", "--candidate", "apart.py", "--json", expect=0)
    hgemm.parity("kernel", "verify", done.result["receipt"], expect=0)
    hgemm.replace("helper.py", "print('{}')", "pass")
    assert "helper.py has changed" in hgemm.parity("kernel", "verify", done.result["receipt"], expect=1).out


def test_a_role_knows_an_amd_card_and_does_not_take_it_for_cuda(monkeypatch):
    pretend_gpu(monkeypatch, hip="7.0")
    _, arch, machine = open_device("rocm")
    assert (arch, machine.platform, machine.runtime["rocm"]) == ("gfx950", "gfx950", "7.0")
    assert machine.device == {"name": "Card", "processors": 256}
    with pytest.raises(CannotRun, match="is a rocm build"):
        open_device("cuda")


def test_a_job_is_timed_only_once_the_others_have_left_the_card(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    timed = threading.Event()

    def wait_for_the_card():
        with GpuLock("cuda") as card:
            card.share()
            with card.alone():
                timed.set()

    with GpuLock("cuda") as checking:
        checking.share()
        (thread := threading.Thread(target=wait_for_the_card)).start()
        assert not timed.wait(0.2)
    assert timed.wait(30)
    thread.join()


def test_a_job_that_is_never_timed_lets_a_waiting_one_in_between_its_cases(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def wait_for_the_card():
        with GpuLock("cuda") as card, card.alone():
            pass

    with ThreadPoolExecutor() as pool, GpuLock("cuda") as checking:
        checking.share()
        timed, deadline = pool.submit(wait_for_the_card), time.monotonic() + 30
        while not timed.done() and time.monotonic() < deadline:
            checking.share()
            time.sleep(0.01)
        assert timed.done()


def test_many_jobs_all_get_their_turn_and_none_is_timed_beside_another(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    busy, company = set(), []

    def job(number):
        with GpuLock("cuda") as card:
            card.share()
            for _ in range(10):
                busy.add(number)
                time.sleep(0.001)
                busy.discard(number)
                with card.alone():
                    busy.add(number)
                    time.sleep(0.001)
                    company.append(busy - {number})
                    busy.discard(number)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(job, range(12), timeout=60))
    assert company == [set()] * 120
