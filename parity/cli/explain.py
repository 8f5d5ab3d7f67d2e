"""Naming the cause of a failure: `explain`, and `layers` for an engine's own hidden states."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from parity.cli.common import Json, ReferenceBackend, WeightsFolder, find_workspace, group, say, say_json, say_lines
from parity.errors import CANNOT_RUN, FAILED, OK, BadInput
from parity.store.host.console import note
from parity.store.host.files import write_atomic

app = group()
layers_app = group("Find the first wrong block of an engine from its hidden states.")

Model = Annotated[str | None, typer.Option(metavar="REPO_OR_DIR", help="A model to use in place of a row's.")]
Text = Annotated[str | None, typer.Option("--prompt", metavar="TEXT", help="The prompt, as text.")]
Ids = Annotated[str | None, typer.Option(metavar="1,2,3", help="The prompt, as token IDs.")]
Index = Annotated[int | None, typer.Option(metavar="N", min=0, help="The row's prompt N, as a failing run numbers it.")]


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
    from parity.cli.report.explain import explanation_json, explanation_lines, group_json, group_lines
    from parity.run.explaining import ExplainOptions, explain_findings
    from parity.run.explaining import explain as explain_row

    workspace, options = find_workspace(), ExplainOptions(offline, weights)
    if len(names) == 1 and not (workspace.root / "findings" / names[0] / "receipts").is_dir():
        found = explain_row(workspace, names[0], target, options, receipt)
        return say_json(explanation_json(found)) if as_json else say_lines(explanation_lines(found))
    if target or receipt:
        raise BadInput("--target and --receipt go with one row. A finding has its own target and receipt.")
    together = explain_findings(workspace, names, options)
    return say_json(group_json(together)) if as_json else say_lines(group_lines(together))


@layers_app.command()
def export(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .safetensors or .npz file to write.")],
    row: Annotated[str | None, typer.Argument(metavar="[ROW]", help="The row's name.")] = None,
    model: Model = None,
    text: Text = None,
    ids: Ids = None,
    index: Index = None,
    weights: WeightsFolder = None,
    backend: ReferenceBackend = "cpu",
    as_json: Json = False,
) -> None:
    """Write the reference's hidden states for one prompt."""
    from parity.explain.layers import entry

    tensors = entry.export(entry.LayersRequest(row, model, text, ids, index, weights, backend), out)
    prompt_ids = tensors["input_ids"].tolist()
    if as_json:
        shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        return say_json({"written": str(out), "prompt_ids": prompt_ids, "tensors": shapes})
    say(f"wrote {len(tensors)} tensors to {out}, among them the prompt's {len(prompt_ids):,} token IDs as input_ids")


@layers_app.command()
def compare(
    names: Annotated[
        list[str], typer.Argument(metavar="[ROW] FILE...", help="The row, and the engine's files or their folder.")
    ],
    model: Model = None,
    text: Text = None,
    ids: Ids = None,
    index: Index = None,
    maps: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="THEIRS=OURS", help="As in 'l_out-{n}=layers.{n}', or a JSON or TOML file."),
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="The coarsest type in which the engine computes. Default: what its tensors show."),
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the result as a page.")] = None,
    weights: WeightsFolder = None,
    backend: ReferenceBackend = "cpu",
    as_json: Json = False,
) -> None:
    """Name the first block of an engine that is wrong, from its hidden states for one prompt.

    The exit status is 1 if a tensor is wrong, and 3 if none could show that. No row's status changes.
    """
    row, files = (None, names) if model else (names[0], names[1:])
    if not files:
        raise BadInput("give a row and then the engine's files, or the files and --model REPO_OR_DIR.")
    if html and (html.resolve() in (Path(each).resolve() for each in files) or (html.exists() and not html.is_file())):
        raise BadInput(f"--html cannot replace {html}. Name another file to write.")
    from parity.cli.report.layers import comparison_json, comparison_lines
    from parity.cli.report.page import comparison_page
    from parity.explain.layers import entry
    from parity.store.workspace.outputs import remember

    request = entry.LayersRequest(row, model, text, ids, index, weights, backend)
    comparison = entry.compare(request, list(map(Path, files)), maps or [], dtype)
    if html:
        write_atomic(html.resolve(), comparison_page(comparison).encode())
        note(f"wrote {html}")
        if row:
            remember(find_workspace(), [html])
    if as_json:
        say_json(comparison_json(comparison))
    else:
        say_lines(comparison_lines(comparison))
    raise typer.Exit({"matches": OK, "wrong": FAILED, "inconclusive": CANNOT_RUN}[comparison.outcome])
