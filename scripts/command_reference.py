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

[Concepts](../concepts.md) defines the terms that are used here, and the [exit statuses](exit-statuses.md) are the same
for every command. `parity -C DIR ...` runs as if it were started in DIR.

`python scripts/command_reference.py` generates this page from `--help`.
"""


def sections(command: Any, name: str) -> Iterator[str]:
    """Yield the section of a command, or those of a group's commands."""
    if not hasattr(command, "commands"):
        yield section(command, name)
    for word, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from sections(child, f"{name} {word}")


def section(command: Any, name: str) -> str:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    usage = " ".join([name, *(each.metavar or each.name.upper() for each in arguments)])
    lines = [f"### `{usage}`", "", " ".join((command.help or "").split())]
    if options := [each for each in command.params if each not in arguments and not each.hidden]:
        lines += ["", "| Option | Meaning |", "|---|---|", *map(option_line, options)]
    return "\n".join(lines) + "\n"


def option_line(option: Any) -> str:
    value = "" if option.is_flag else option.metavar or option.name.upper()
    default = f" Default: {option.default}." if option.default and not option.is_flag else ""
    return f"| `{f'{option.opts[0]} {value}'.strip()}` | {option.help or ''}{' Required.' * option.required}{default} |"


def reference() -> str:
    root: Any = get_command(app)
    parts = [INTRODUCTION]
    for task, names in TASKS.items():
        parts += [f"## {task}\n", *(text for name in names for text in sections(root.commands[name], f"parity {name}"))]
    return "\n".join(parts)


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(reference())
    elif PAGE.read_text() != reference():
        sys.exit(f"{PAGE.name} is out of date. Run `python scripts/command_reference.py`.")
