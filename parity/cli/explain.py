"""Naming the cause of a failure: `explain`."""

from typing import Annotated

import typer

from parity.cli.common import Json, Row, WeightsFolder, find_workspace, group, say_json, say_lines

app = group()


@app.command()
def explain(
    row: Row,
    target: Annotated[
        str | None, typer.Option("--target", "--backend", metavar="T", help="Default: the row's one failing target.")
    ] = None,
    receipt: Annotated[str | None, typer.Option(metavar="ID", help="Explain this run, not the latest failure.")] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Run neither the reference nor the engine.")] = False,
    weights: WeightsFolder = None,
    as_json: Json = False,
) -> None:
    """Name the likely cause of a target's latest failure."""
    from parity.explain import entry
    from parity.report.explain import explanation_json, explanation_lines

    found = entry.explain(
        find_workspace(), row, target, entry.ExplainOptions(not offline, not offline, weights), receipt
    )
    if as_json:
        say_json(explanation_json(found))
    else:
        say_lines(explanation_lines(found))
