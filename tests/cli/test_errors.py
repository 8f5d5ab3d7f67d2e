"""The one error path."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from parity.engines.file import FileEngine

BROKEN = "import parity.cli, parity.run.status.overview as s; s.overview = lambda *_: 1 / 0; parity.cli.main()"


def test_a_fault_of_parity_s_own_is_no_failed_gate(project):
    done = subprocess.run([sys.executable, "-c", BROKEN, "status"], cwd=project.root, capture_output=True, text=True)
    assert done.returncode == 2 and "ZeroDivisionError" in done.stderr and "Traceback" not in done.stderr


def test_nothing_but_json_reaches_stdout(team, monkeypatch):
    monkeypatch.setattr(FileEngine, "finish", lambda self: print("a library's chatter"))
    done = team.parity("run", "tiny", "--target", "dump", "--json", expect=0)
    assert done.result["verdict"] == "pass" and "chatter" in done.err


def test_an_error_is_json_too(project):
    assert "unknown row" in project.parity("status", "absent", "--json", expect=2).json["error"]


@pytest.mark.parametrize(
    "plugin",
    ["atexit.register(print, 'cleaned up')", "threading.Timer(0.5, print, ['cleaned up']).start()"],
    ids=["exit handler", "thread"],
)
def test_the_quick_exit_lets_a_plug_in_finish(plugin):
    code = f"import atexit, sys, threading, parity.cli; sys.modules['torch'] = sys; {plugin}; parity.cli.main()"
    done = subprocess.run([sys.executable, "-c", code, "status", "--bad"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "cleaned up\n")


def test_a_full_disk_under_json_is_named(project):
    with Path("/dev/full").open("w") as full:
        argv = [sys.executable, "-m", "parity", "status", "--json"]
        done = subprocess.run(argv, cwd=project.root, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and done.stderr.endswith("parity: cannot go on: No space left on device.\n")


INTERRUPTED_IMPORT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
module = sys.argv.pop(1)

def watch(event, arguments):
    if event == "import" and arguments[0] == module:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("as an extension module reports it") from None

sys.addaudithook(watch)
from parity.__main__ import main
main()
"""


@pytest.mark.parametrize(("module", "status"), [("typer", -signal.SIGINT), ("parity.run.status.overview", 130)])
def test_ctrl_c_during_an_import_is_no_internal_error(project, module, status):
    argv = [sys.executable, "-c", INTERRUPTED_IMPORT, module, "status"]
    done = subprocess.run(argv, cwd=project.root, capture_output=True, text=True)
    assert done.returncode == status and "Error" not in done.stderr
