"""`parity golden`: capture a first oracle, or propose another golden."""

from typing import Annotated

import typer

from parity.cli.common import (
    Json,
    Key,
    ReferenceBackend,
    Row,
    WeightsFolder,
    command_line,
    find_workspace,
    group,
    say,
    say_json,
)
from parity.cli.review import Base, Findings, Reason, Supersede, show_revision

app = group("Capture a row's first oracle, or propose a golden for review.")


@app.command()
def capture(row: Row, weights: WeightsFolder = None, backend: ReferenceBackend = "cpu", as_json: Json = False) -> None:
    """Capture a row's first oracle. It never overwrites one."""
    from parity.rows.oracle import capture_first

    path = capture_first(find_workspace(), row, weights, backend)
    return say_json({"path": path}) if as_json else say(f"wrote {path}")


@app.command()
def propose(
    context: typer.Context,
    row: Row,
    reason: Reason,
    target: Annotated[
        str | None, typer.Option(metavar="T", help="Propose this target's anchor. Default: the row's oracle.")
    ] = None,
    findings: Findings = None,
    supersede: Supersede = False,
    base: Base = None,
    weights: WeightsFolder = None,
    backend: ReferenceBackend = "cpu",
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Stage a golden beside the real one. A second signer's approval installs it."""
    from parity.review.actions.revise import RevisionRequest
    from parity.rows.propose import propose_anchor, propose_oracle
    from parity.schema.job import RunOptions

    workspace, request = find_workspace(), RevisionRequest(reason, key, findings or [], supersede, base)
    if target:
        revision = propose_anchor(workspace, row, target, request, RunOptions(command_line(context), weights))
    else:
        revision = propose_oracle(workspace, row, request, weights, backend)
    show_revision(workspace, revision, as_json)
