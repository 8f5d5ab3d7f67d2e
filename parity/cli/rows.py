"""Setting up: `init`, `add`, `pin` and `doctor`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from parity.cli.cases import BuiltInCases, MaxLength
from parity.cli.common import Json, Owner, ReferenceBackend, Row, find_workspace, group, say, say_json, say_lines
from parity.errors import BadInput

app = group()

Model = typer.Option(metavar="REPO_OR_DIR", help="A hub name, or a folder with safetensors.")
HubRevision = Annotated[str | None, typer.Option(metavar="REV", help="The hub revision. Default: its main branch.")]
AcceptIncomplete = Annotated[
    bool,
    typer.Option("--accept-incomplete", help="Keep a golden that lacks some noise or fingerprints, and record which."),
]


@app.command()
def init(
    ci: Annotated[
        Literal["github"] | None, typer.Option(help="With `github`, also write workflows and CODEOWNERS.")
    ] = None,
    hook: Annotated[bool, typer.Option("--hook", help="Also run the guard before each commit.")] = False,
    as_json: Json = False,
) -> None:
    """Make a workspace here. Files that exist are kept."""
    from parity.rows.init import initialize

    done = initialize(Path.cwd(), github=ci == "github", hook=hook)
    if as_json:
        return say_json({"written": done.written, "notes": done.notes})
    say_lines([*(f"wrote {path}" for path in done.written), *done.notes])
    say("the workspace is ready. Next: parity add ROW --model REPO_OR_DIR")


@app.command()
def add(
    row: Row,
    model: Annotated[str, Model],
    owner: Owner = "",
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="One prompt on each line, or JSON Lines. Default: the built-in cases."),
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="N", min=1, max=65536, help="Tokens to generate per prompt.")] = 32,
    only: BuiltInCases = None,
    max_length: MaxLength = None,
    revision: HubRevision = None,
    backend: ReferenceBackend = "cpu",
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Pin and run the model's own Python code.")
    ] = False,
    accept_incomplete: AcceptIncomplete = False,
    no_oracle: Annotated[
        bool, typer.Option("--no-oracle", help="Load no weights, and leave the oracle to `parity golden capture`.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Pin a model, capture its oracle, and write its row and spec."""
    from parity.rows.add import NewRow, add_model
    from parity.rows.cases import CaseChoice

    if prompts and (only or max_length):
        raise BadInput("--case and --max-length choose built-in cases, so they do not go with --prompts.")
    added = add_model(
        find_workspace(),
        NewRow(
            row, owner, prompts, tokens, backend, accept_incomplete, not no_oracle, CaseChoice(only or (), max_length)
        ),
        model,
        revision,
        trust_remote_code,
    )
    if as_json:
        return say_json({"row": row, "cases": list(added.cases), "targets": list(added.targets), "pin": added.model})
    if no_oracle:
        say(f"added {row}: models/{row}.toml and specs/{row}.md, but no oracle yet")
        return say(f"next: add a target that you trust, then `parity golden capture {row} --from-target T`")
    say(f"added {row}: models/{row}.toml, goldens/{row}/ and specs/{row}.md, which is yours to fill in")
    say(f"next: parity run {row} --backend cpu")


@app.command()
def pin(
    row: Row, model: Annotated[str | None, Model] = None, revision: HubRevision = None, as_json: Json = False
) -> None:
    """Pin a row to its model's files as they are now, or to another model. The edit then needs review."""
    from parity.rows.pin import repin

    changed = repin(find_workspace(), row, model, revision)
    if as_json:
        say_json({"row": row, "changed": changed})
    elif changed:
        say(f"pinned new hashes for {', '.join(changed)}. Next: parity golden propose {row} --reason TEXT")
    else:
        say("every file has the hash that was pinned, so the goldens still hold")


@app.command()
def doctor(as_json: Json = False) -> None:
    """Say what this machine can run, and what is missing."""
    from parity.host.words import table
    from parity.status.doctor import examine

    checks = examine(Path.cwd())
    if as_json:
        return say_json({"checks": checks})
    say_lines(table([[check.state, check.name, check.detail] for check in checks]))
