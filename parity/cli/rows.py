"""Setting up: `init`, `add`, `weights`, `pin`, `doctor`, `cases` and `import`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from parity.cli.common import (
    Json,
    Owner,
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
from parity.store.host.console import note

app = group()

Model = typer.Option(metavar="REPO_OR_DIR", help="A hub name, or a folder with safetensors.")
HubRevision = Annotated[str | None, typer.Option(metavar="REV", help="The hub revision. Default: its main branch.")]
AcceptIncomplete = Annotated[
    bool,
    typer.Option("--accept-incomplete", help="Keep a golden that lacks some noise or fingerprints, and record which."),
]
BuiltInCases = Annotated[
    list[str] | None, typer.Option("--case", metavar="NAME", help="Take only this built-in case. Repeatable.")
]
MaxLength = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Cross every edge and prefill chunk within N tokens. Default: 8,704."),
]
importing_app = group("Make a row of another tool's goldens.")


@app.command()
def init(
    ci: Annotated[
        Literal["github"] | None, typer.Option(help="With `github`, also write workflows and CODEOWNERS.")
    ] = None,
    hook: Annotated[bool, typer.Option("--hook", help="Also run the guard before each commit.")] = False,
    as_json: Json = False,
) -> None:
    """Make a workspace here. Files that exist are kept."""
    from parity.run.rows.init import initialize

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
    from parity.reference.cases.built_in import CaseChoice
    from parity.run.rows.add import NewRow, add_model, add_tiny

    if prompts and (only or max_length):
        raise BadInput("--case and --max-length choose built-in cases, so they do not go with --prompts.")
    if seed is not None and not tiny:
        raise BadInput("--seed goes with --tiny.")
    if tiny and trust_remote_code:
        raise BadInput("--tiny builds only the architectures of transformers, so it cannot take --trust-remote-code.")
    cases, folder = CaseChoice(only or (), max_length), None
    new = NewRow(row, owner, prompts, tokens, backend, accept_incomplete, not no_oracle, cases)
    if tiny:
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
    say(f"next: parity run {row} --backend {backend}")


@app.command()
def weights(row: Row, as_json: Json = False) -> None:
    """Print the folder of a row's model, after downloading or generating it and checking its hashes."""
    from parity.run.rows.edit import model_folder

    folder = str(model_folder(find_workspace(), row))
    return say_json({"row": row, "folder": folder}) if as_json else say(folder)


@app.command()
def pin(
    row: Row, model: Annotated[str | None, Model] = None, revision: HubRevision = None, as_json: Json = False
) -> None:
    """Pin a row to its model's files as they are now, or to another model. The edit then needs review."""
    from parity.run.rows.edit import repin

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
    from parity.run.status.doctor import examine
    from parity.store.host.words import table

    checks = examine(Path.cwd())
    if as_json:
        return say_json({"checks": checks})
    say_lines(table([[check.state, check.name, check.detail] for check in checks]))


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
    from parity.reference.cases.built_in import CaseChoice, how_to_reach
    from parity.run.rows.edit import adopt_cases, reach_of
    from parity.store.host.words import table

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


@importing_app.command("vllm-cpp")
def vllm_cpp(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A folder with greedy_ids.npy and its prompts.")],
    row: Annotated[str, typer.Option("--row", metavar="ROW", help="The new row's name.")],
    anchor: Annotated[bool, typer.Option("--anchor", help="Also make each our_ids file its target's anchor.")] = False,
    owner: Owner = "",
    backend: Annotated[
        Literal["cpu", "cuda", "rocm"], typer.Option(help="Where the dumps were made, unless their lane says.")
    ] = "cuda",
    dtype: Annotated[str, typer.Option("--dtype", metavar="DTYPE", help="The dumps' precision.")] = "bfloat16",
    eos_ids: Annotated[
        list[int] | None,
        typer.Option("--eos", metavar="ID", min=0, max=2**31 - 1, help="An end token that no output shows."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Import a golden folder of vllm.cpp: greedy_ids as the oracle, and a target for each our_ids file."""
    from parity.run.rows.importing import Import, import_vllm_cpp

    added, found = import_vllm_cpp(find_workspace(), Import(folder, row, owner, anchor, backend, dtype, eos_ids or []))
    if found.unstable:
        note(
            f"warning: vLLM's own {found.repeats} repeats disagree on prompt {', '.join(map(str, found.unstable))}, "
            "so a correct engine may diverge there too."
        )
    if as_json:
        anchors = list(added.targets) if anchor else []
        details = {"row": row, "prompts": len(found.prompts), "targets": list(added.targets), "anchors": anchors}
        return say_json(details | {"eos_ids": found.eos_ids, "unstable": found.unstable})
    say(f"imported {row}: {len(found.prompts)} prompts of up to {found.tokens} tokens. IDs only, weights unverified")
    for name, target in added.targets.items():
        say(f"  target {name} reads {target.dump}{', and is held to its anchor' if anchor else ''}")
    if added.targets:
        say(f"next: parity run {row}")
    else:
        say(f"the folder has no our_ids file. Next: add a target for your engine to models/{row}.toml")
