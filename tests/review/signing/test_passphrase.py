"""Signing with a key that has a passphrase, on a desktop with no askpass program."""

import os
import select
import subprocess
import sys

import pytest

# A process that leads a new session takes the first terminal that it opens as its own.
ON_TERMINAL = "import os, sys; os.open(sys.argv.pop(1), os.O_RDWR); from parity.cli import main; main()"


@pytest.fixture
def revise(team, tmp_path, monkeypatch):
    """The arguments that sign a revision with the owner's key, once that has a passphrase."""
    (key := tmp_path / "key").write_bytes(team.keys["owner"].read_bytes())
    key.chmod(0o600)
    subprocess.run(["ssh-keygen", "-qp", "-P", "", "-N", "open sesame", "-a", "1", "-f", key], check=True)
    monkeypatch.setenv("DISPLAY", ":99")
    monkeypatch.setenv("SSH_ASKPASS", str(tmp_path / "absent"))
    for name in ("SSH_ASKPASS_REQUIRE", "SSH_AUTH_SOCK"):
        monkeypatch.delenv(name, raising=False)
    team.set_target("tiny", "cpu", limits={"drift": 1.0})
    return ["revise", "--reason", "Why", "--key", key]


def test_the_passphrase_is_asked_for_on_the_terminal(team, revise):
    keyboard, terminal = os.openpty()
    argv = [sys.executable, "-c", ON_TERMINAL, os.ttyname(terminal), "-C", team.root, *revise]
    with subprocess.Popen(argv, start_new_session=True, stdout=subprocess.PIPE, text=True) as parity:
        assert keyboard in select.select([keyboard, parity.stdout], [], [], 120)[0], "it did not ask"
        assert b"passphrase" in os.read(keyboard, 1000)
        os.write(keyboard, b"open sesame\n")
        assert "signed revision" in parity.communicate(timeout=120)[0]
    os.close(keyboard)
    os.close(terminal)


def test_without_a_terminal_it_says_what_to_do(team, revise):
    parity = team.spawn(*revise, start_new_session=True)
    assert "ssh-add" in parity.communicate(timeout=120)[1] and parity.returncode == 2
