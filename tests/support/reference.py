"""The command reference, made from the commands themselves. Run this module to rewrite docs/commands.md."""

from typer.main import get_command

from parity.cli import app
from testkit.project import CHECKOUT

PAGE = CHECKOUT / "docs/commands.md"
HEAD = """# Commands

`parity -C DIR ...` runs as if it were started in DIR. [Exit statuses](rows.md#run) are the same everywhere.
This page is generated from `--help`.
"""


def sections(command, name):
    if not hasattr(command, "commands"):
        yield section(command, name)
    for word, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from sections(child, f"{name} {word}")


def section(command, name):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    usage = " ".join([name, *(each.metavar or each.name.upper() for each in arguments)])
    lines = [f"## `{usage}`", "", " ".join((command.help or "").split())]
    if options := [each for each in command.params if each not in arguments and not each.hidden]:
        lines += ["", "| Option | Meaning |", "|---|---|", *map(option_line, options)]
    return "\n".join(lines) + "\n"


def option_line(option):
    value = "" if option.is_flag else option.metavar or option.name.upper()
    default = f" Default: {option.default}." if option.default and not option.is_flag else ""
    return f"| `{f'{option.opts[0]} {value}'.strip()}` | {option.help or ''}{' Required.' * option.required}{default} |"


def reference():
    return "\n".join([HEAD, *sections(get_command(app), "parity")])


if __name__ == "__main__":
    PAGE.write_text(reference())
