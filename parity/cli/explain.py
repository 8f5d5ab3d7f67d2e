"""Naming the cause of a failure: `explain`."""

from typing import Annotated

import typer

from parity.cli.common import Json, WeightsFolder, find_workspace, group, say_json, say_lines
from parity.errors import BadInput

app = group()


@app.command()
def explain(
    names: Annotated[list[str], typer.Argument(metavar="ROW | FINDING...", help="A row, or a group of findings.")],
    target: Annotated[
        str | None, typer.Option("--target", "--backend", metavar="T", help="Default: the row's one failing target.")
    ] = None,
    receipt: Annotated[str | None, typer.Option(metavar="ID", help="Explain this run, not the latest failure.")] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Run neither the reference nor the engine.")] = False,
    weights: WeightsFolder = None,
    as_json: Json = False,
) -> None:
    """Name the likely cause of a target's latest failure, or of a group of findings."""
    from parity.explain import entry
    from parity.explain.groups import explain_findings
    from parity.report.explain import explanation_json, explanation_lines, group_json, group_lines

    workspace, options = find_workspace(), entry.ExplainOptions(not offline, not offline, weights)
    if len(names) == 1 and not (workspace.root / "findings" / names[0] / "receipts").is_dir():
        found = entry.explain(workspace, names[0], target, options, receipt)
        return say_json(explanation_json(found)) if as_json else say_lines(explanation_lines(found))
    if target or receipt:
        raise BadInput("--target and --receipt go with one row. A finding has its own target and receipt.")
    group = explain_findings(workspace, names, options)
    return say_json(group_json(group)) if as_json else say_lines(group_lines(group))
