"""Setting up: `init`, `add`, `weights`, `pin` and `doctor`."""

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
    model: Annotated[
        str,
        typer.Option(metavar="REPO_OR_DIR", help="A hub name or a model's folder. With --tiny, also a config.json."),
    ],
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
    tiny: Annotated[
        bool, typer.Option("--tiny", help="Track a small model of the same architecture, with seeded weights.")
    ] = False,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=2**63 - 1, help="The seed for --tiny. Default: 0.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Pin a model, capture its oracle, and write its row and spec."""
    from parity.rows.add import NewRow, add_model
    from parity.rows.cases import CaseChoice

    if prompts and (only or max_length):
        raise BadInput("--case and --max-length choose built-in cases, so they do not go with --prompts.")
    if seed is not None and not tiny:
        raise BadInput("--seed goes with --tiny.")
    if tiny and trust_remote_code:
        raise BadInput("--tiny builds only the architectures of transformers, so it cannot take --trust-remote-code.")
    cases, folder = CaseChoice(only or (), max_length), None
    new = NewRow(row, owner, prompts, tokens, backend, accept_incomplete, not no_oracle, cases)
    if tiny:
        from parity.rows.tiny import add_tiny

        added, folder = add_tiny(find_workspace(), new, model, revision, seed or 0)
    else:
        added = add_model(find_workspace(), new, model, revision, trust_remote_code)
    if as_json:
        summary = {"row": row, "cases": list(added.cases), "targets": list(added.targets), "pin": added.model}
        return say_json(summary | ({"folder": str(folder)} if folder else {}))
    if folder:
        say(f"an engine can load the tiny model from {folder}. On any machine, `parity weights {row}` makes it again")
    if no_oracle:
        say(f"added {row}: models/{row}.toml and specs/{row}.md, but no oracle yet")
        return say(f"next: add a target that you trust, then `parity golden capture {row} --from-target T`")
    say(f"added {row}: models/{row}.toml, goldens/{row}/ and specs/{row}.md, which is yours to fill in")
    say(f"next: parity run {row} --backend cpu")


@app.command()
def weights(row: Row, as_json: Json = False) -> None:
    """Print the folder of a row's model, after downloading or generating it and checking its hashes."""
    from parity.rows.edit import model_folder

    folder = str(model_folder(find_workspace(), row))
    return say_json({"row": row, "folder": folder}) if as_json else say(folder)


@app.command()
def pin(
    row: Row, model: Annotated[str | None, Model] = None, revision: HubRevision = None, as_json: Json = False
) -> None:
    """Pin a row to its model's files as they are now, or to another model. The edit then needs review."""
    from parity.rows.edit import repin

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
