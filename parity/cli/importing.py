"""`parity import`: other tools' goldens."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from parity.cli.common import Json, Owner, find_workspace, group, say, say_json
from parity.host.console import note

app = group("Make a row of another tool's goldens.")


@app.command("vllm-cpp")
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
    from parity.rows.importing import Import, import_vllm_cpp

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
