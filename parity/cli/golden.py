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
from parity.cli.rows import AcceptIncomplete
from parity.errors import BadInput

app = group("Capture a row's first oracle, or propose a golden for review.")

FromTarget = Annotated[
    str | None, typer.Option(metavar="T", help="Capture the oracle from this trusted target, not from the reference.")
]


@app.command()
def capture(
    row: Row,
    weights: WeightsFolder = None,
    backend: ReferenceBackend = "cpu",
    from_target: FromTarget = None,
    accept_incomplete: AcceptIncomplete = False,
    as_json: Json = False,
) -> None:
    """Capture a row's first oracle. It never overwrites one."""
    from parity.rows.oracle import CaptureOptions, capture_first

    path = capture_first(find_workspace(), row, CaptureOptions(weights, backend, from_target, accept_incomplete))
    return say_json({"path": path}) if as_json else say(f"wrote {path}")


@app.command()
def propose(
    context: typer.Context,
    reason: Reason,
    rows: Annotated[list[str] | None, typer.Argument(metavar="ROW...", help="The row, or rows for anchors.")] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="T",
            help="Propose this target's anchor, as T or ROW/T. Repeatable. Default: the row's oracle.",
        ),
    ] = None,
    rounding: Annotated[
        bool, typer.Option("--rounding", help="Diagnose and propose every moved anchor that explain calls rounding.")
    ] = False,
    findings: Findings = None,
    supersede: Supersede = False,
    base: Base = None,
    weights: WeightsFolder = None,
    backend: ReferenceBackend = "cpu",
    from_target: FromTarget = None,
    accept_incomplete: AcceptIncomplete = False,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Stage goldens beside the real ones. A second signer's approval installs them."""
    from parity.explain.groups import cause_beyond_rounding
    from parity.review.actions.revise import RevisionRequest
    from parity.rows.oracle import CaptureOptions
    from parity.rows.propose import propose_oracle
    from parity.rows.propose_anchors import AnchorProposer
    from parity.schema.job import RunOptions

    rows = rows or []
    workspace, request = find_workspace(), RevisionRequest(reason, key, findings or [], supersede, base)
    proposer = AnchorProposer(workspace, request, RunOptions(command_line(context), weights), cause_beyond_rounding)
    if rounding and (targets or findings):
        raise BadInput("--rounding chooses the targets and the findings itself. Give it rows, or nothing.")
    if from_target and (rounding or targets):
        raise BadInput("--from-target proposes an oracle, so it does not go with --target or --rounding.")
    if rounding:
        revision = proposer.for_rounding(rows)
    elif targets:
        revision = proposer.for_targets([each for target in targets for each in _in_rows(target, rows)])
    elif len(rows) == 1:
        options = CaptureOptions(weights, backend, from_target, accept_incomplete)
        revision = propose_oracle(workspace, rows[0], request, options)
    else:
        raise BadInput("name one row for its oracle, or pass --target T or --rounding for anchors.")
    show_revision(workspace, revision, as_json)


def _in_rows(target: str, rows: list[str]) -> list[tuple[str, str]]:
    """Return the rows and the target that a `--target` stands for."""
    row, slash, name = target.rpartition("/")
    if not (slash or rows):
        raise BadInput(f"which row is the target '{target}' in? Name the row, or pass --target ROW/{target}.")
    return [(row, name)] if slash else [(each, name) for each in rows]
