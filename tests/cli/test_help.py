"""`--help`, and the page that is generated from it."""

import runpy
import subprocess
import sys

from typer.main import get_command

from parity.cli import app
from parity.cli.help import TASKS
from testkit.project import CHECKOUT


def test_the_command_reference_is_current():
    script = runpy.run_path(CHECKOUT / "scripts/command_reference.py")
    assert script["PAGE"].read_text() == script["reference"](), "run `python scripts/command_reference.py`"


def test_every_command_is_listed_once_under_a_task(empty):
    visible = [name for name, command in get_command(app).commands.items() if not command.hidden]
    assert sorted(name for names in TASKS.values() for name in names) == sorted(visible)
    text = empty.parity("--help", expect=0).text
    assert text.index("Set up:") < text.index("\n  init ") < text.index("Run:") < text.index("\n  run ")


def test_help_imports_nothing_slow():
    code = "import sys, parity.cli as c; c.execute(['--help']); sys.exit(bool({'rich', 'numpy'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
