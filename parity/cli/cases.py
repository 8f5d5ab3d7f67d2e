"""`parity cases`: see how far a row's prompts reach, and adopt built-in cases."""

from typing import Annotated

import typer

from parity.cli.common import (
    Json,
    ReferenceBackend,
    Row,
    WeightsFolder,
    find_workspace,
    group,
    say,
    say_json,
    say_lines,
)
from parity.errors import BadInput

app = group()

BuiltInCases = Annotated[
    list[str] | None, typer.Option("--case", metavar="NAME", help="Take only this built-in case. Repeatable.")
]
MaxLength = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Cross every edge and prefill chunk within N tokens. Default: 8,704."),
]


@app.command()
def cases(
    row: Row,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Add the built-in cases that the row lacks. The edit then needs review.")
    ] = False,
    only: BuiltInCases = None,
    max_length: MaxLength = None,
    weights: WeightsFolder = None,
    backend: ReferenceBackend = "cpu",
    as_json: Json = False,
) -> None:
    """Say which of its model's windows, chunks and RoPE lengths a row's prompts reach."""
    from parity.host.words import table
    from parity.rows.cases import CaseChoice
    from parity.rows.edge_cases import how_to_reach
    from parity.rows.edit import adopt_cases, reach_of

    if only and not adopt:
        raise BadInput("--case chooses what to adopt, so it needs --adopt.")
    workspace = find_workspace()
    adopted = adopt_cases(workspace, row, CaseChoice(only or (), max_length), weights, backend) if adopt else []
    reach = reach_of(workspace, row, max_length, weights)
    if as_json:
        edges = [{"kind": edge.kind, "length": edge.length, "cases": reach.cases_across(edge)} for edge in reach.edges]
        found = {"lengths": reach.lengths, "edges": edges, "missing": reach.missing, "adopted": adopted}
        return say_json({"row": row, **found})
    say_lines(table([["case", "longest"], *([case, f"{length:,}"] for case, length in reach.lengths.items())]))
    for edge in reach.edges:
        if across := reach.cases_across(edge):
            say(f"reached: {edge}, by {edge.case if edge.case in across else across[0]}")
        else:
            remedy = "" if edge.case in reach.missing else f". To reach it: {how_to_reach(row, edge)}"
            say(f"NOT reached: {edge}{remedy}")
    if not reach.edges:
        say("the model's config has no window, chunk or RoPE length to cross")
    if reach.missing:
        bound = f" --max-length {max_length}" if max_length else ""
        say(f"the row lacks {', '.join(reach.missing)}. To add them: parity cases {row} --adopt{bound}")
    if adopted:
        say(f"added {', '.join(adopted)}. Next: parity golden propose {row} --reason TEXT")
    elif adopt:
        say("there was nothing to add")
