"""`parity --help`, with the commands grouped by task."""

from typing import Any

from typer.core import TyperGroup

TASKS = {
    "Start here": ("check", "audit", "soak"),
    "Set up": ("init", "add", "cases", "import", "weights", "doctor"),
    "Run": ("run", "ingest"),
    "See results": ("status", "show", "history", "compare", "report"),
    "Work on a failure": ("explain", "layers", "reproduce", "diagnose", "forget", "discard"),
    "Change goldens, with review": ("golden", "pin", "revise", "review", "signer", "guard"),
    "Kernels and changelogs": ("kernel", "changelog"),
}
_LONGEST_SUMMARY = 200


class CommandsByTask(TyperGroup):
    """Lists the commands under the headings of `TASKS`. One that has no heading is listed last."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        listed = {name for names in TASKS.values() for name in names}
        others = [name for name, command in self.commands.items() if name not in listed and not command.hidden]
        width = max(map(len, self.commands))
        for task, names in {**TASKS, "Other commands": others}.items():
            if rows := [
                (name.ljust(width), self.commands[name].get_short_help_str(_LONGEST_SUMMARY)) for name in names
            ]:
                with formatter.section(task):
                    formatter.write_dl(rows)
