"""Colour, progress and the heartbeat."""

import io
import os
import pty
import subprocess
import sys
import threading
import time

import pytest

from parity.cli.report.styles import RUN_STYLES
from parity.store.host import console


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("LONGEST_SILENCE", "_SILENCE_BEFORE_BAR", "_REDRAW_SECONDS"):
        monkeypatch.setattr(console, name, 0.01)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)


def wait_for(stream, text):
    deadline = time.monotonic() + 30
    while text not in stream.getvalue():
        assert time.monotonic() < deadline, stream.getvalue()
        time.sleep(0.01)


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
def test_the_heartbeat_names_the_current_step_and_leaves_no_thread(kind, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stderr := kind())
    monkeypatch.setattr(sys, "stdout", stdout := io.StringIO())
    threads = threading.enumerate()
    with pytest.raises(KeyboardInterrupt), console.heartbeat("starting"):
        wait_for(stderr, "starting (")
        console.note("building [/bold]")
        console.note("warning: no step")
        wait_for(stderr, "building [/bold] (")
        for done, _ in enumerate(console.progress("ab", "asking")):
            wait_for(stderr, f"asking: {done} of 2 (")
        raise KeyboardInterrupt
    assert threading.enumerate() == threads and not stdout.getvalue() and "no step (" not in stderr.getvalue()
    assert ("\x1b[" in stderr.getvalue()) == (kind is Terminal)
    assert stderr.getvalue().count("\x1b[?25l") == stderr.getvalue().count("\x1b[?25h"), "the cursor stays hidden"


def test_nothing_is_drawn_over_a_prompt(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    with console.heartbeat("signing"), console.paused():
        before = stderr.getvalue()
        time.sleep(0.1)
        assert stderr.getvalue() == before


def test_progress_without_a_heartbeat_starts_no_thread(capsys):
    threads = threading.enumerate()
    assert all(threading.enumerate() == threads for _ in console.progress("ab", "asking", every=0))
    assert "asking: 1 of 2" in capsys.readouterr().err


def test_colour_is_for_terminals_and_other_people_s_text_stays_text(monkeypatch):
    def written(stream):
        console.write(text, stream, RUN_STYLES)
        return stream.getvalue()

    text = "FAIL    a b: [red]:smile:[/x] \x1b[2J" + " long" * 40 + "\n    PASS"
    plain = console.printable(text) + "\n"
    assert written(Terminal()) == plain.replace("FAIL", "\x1b[1;31mFAIL\x1b[0m")
    assert written(io.StringIO()) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert written(Terminal()) == plain


def test_a_terminal_without_rich_gets_plain_lines(project):
    code = "import sys; sys.modules['rich'] = None; import parity.cli; parity.cli.main()"
    reader, terminal = pty.openpty()
    done = subprocess.run([sys.executable, "-c", code, "status"], cwd=project.root, stdout=terminal, stderr=terminal)
    text = os.read(reader, 65536)
    os.close(reader), os.close(terminal)
    assert done.returncode == 0 and b"tiny: not-run" in text and b"\x1b" not in text


def test_a_slow_build_is_never_silent_and_stdout_stays_json(team):
    team.set_target("tiny", "dump", build=[sys.executable, "-c", "import time; time.sleep(0.5)"])
    code = "import parity.cli, parity.store.host.console as c; c.LONGEST_SILENCE = 0; parity.cli.main()"
    argv = [sys.executable, "-c", code, "run", "tiny", "--target", "dump", "--json"]
    done = subprocess.run(argv, cwd=team.root, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("{") and done.stdout.count("\n") == 1
    assert any(line.startswith("building") and line.endswith(" s)") for line in done.stderr.splitlines())
