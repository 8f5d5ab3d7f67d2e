"""Write docs/reference/commands.md from the commands' own help. With --check, exit 1 if the page is out of date."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

from parity.cli import app
from parity.cli.help import TASKS

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/commands.md"
INTRODUCTION = """# Commands

`parity COMMAND --help` lists a command's options. Every command takes `--json`, and `parity -C DIR ...` runs as if it
were started in DIR. `python scripts/command_reference.py` generates this page.
"""


def items(command: Any, name: str) -> Iterator[str]:
    """Yield the list item of a command, or those of a group's commands."""
    if not hasattr(command, "commands"):
        yield item(command, name)
    for word, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from items(child, f"{name} {word}")


def item(command: Any, name: str) -> str:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    usage = " ".join([name, *(each.metavar or each.name.upper() for each in arguments)])
    summary = " ".join(command.help.split("\n\n")[0].split())
    return f"- `{usage}`: {summary}\n"


def reference() -> str:
    root: Any = get_command(app)
    parts = [INTRODUCTION]
    for task, names in TASKS.items():
        listed = "".join(text for name in names for text in items(root.commands[name], f"parity {name}"))
        parts += [f"## {task}\n", listed]
    return "\n".join(parts)


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(reference())
    elif PAGE.read_text() != reference():
        sys.exit(f"{PAGE.name} is out of date. Run `python scripts/command_reference.py`.")
