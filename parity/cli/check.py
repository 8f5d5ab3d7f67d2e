"""From an engine to a verdict and its cause in one command: `check`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from parity.cli.common import Json, command_line, group, say_json, say_lines
from parity.cli.job_options import Verbose
from parity.cli.report.styles import RUN_STYLES
from parity.cli.rows import AcceptIncomplete
from parity.errors import BadInput
from parity.store.host.console import note

app = group()

_Backend = Literal["cpu", "cuda", "rocm"]


@app.command()
def check(
    context: typer.Context,
    model: Annotated[
        str, typer.Option(metavar="REPO_OR_DIR", help="The original model: a hub name, or a folder with safetensors.")
    ],
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="Check the server at this address.")] = None,
    command: Annotated[
        str | None, typer.Option(metavar="'PROGRAM ARG...'", help="Check a program that speaks the command protocol.")
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check the IDs in this file. Needs --prompts.")
    ] = None,
    engine: Annotated[
        Literal["llama-cpp", "vllm", "sglang", "ollama", "openai"] | None,
        typer.Option(help="The kind of server. Default: detected."),
    ] = None,
    served_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The server's own name for the model. Default: detected.")
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="VAR", help="The variable with the server's key. Default: PARITY_API_KEY.")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=4096, help="The most requests in flight. Default: 16.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="D", help="float32, bfloat16 or float16. Default: what the engine shows.")
    ] = None,
    quantized: Annotated[
        str | None, typer.Option(metavar="FILE", help="Its quantized weights: a file, folder or hub name, or fp8.")
    ] = None,
    kv_cache: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The type of its KV cache, if that is quantized, as q8_0 or fp8.")
    ] = None,
    attention_sums: Annotated[
        Literal["float16", "float32"] | None,
        typer.Option(help="What a float16 engine sums attention in. Default: float32, but for llama.cpp."),
    ] = None,
    backend: Annotated[
        _Backend | None, typer.Option(help="Where the engine runs. Default: as it says, or cpu.")
    ] = None,
    no_logprobs: Annotated[
        bool, typer.Option("--no-logprobs", help="Judge the engine by its token IDs alone.")
    ] = False,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="One prompt on each line, or JSON Lines. Default: built in.")
    ] = None,
    prompt_count: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=4096, help="Use N varied built-in prompts.")
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="N", min=1, max=65536, help="Tokens to generate per prompt.")] = 32,
    reference_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Compare with this trusted server, and not with transformers.")
    ] = None,
    reference_backend: Annotated[_Backend, typer.Option(help="Where transformers runs.")] = "cpu",
    revision: Annotated[str | None, typer.Option(metavar="REV", help="The model's hub revision.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own Python code.")
    ] = False,
    accept_incomplete: AcceptIncomplete = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the result as one web page.")] = None,
    save: Annotated[
        str | None, typer.Option(metavar="ROW", help="Then track the model and this engine as a new row.")
    ] = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Check an engine against a model, and explain a failure. It needs no workspace."""
    from parity.cli.report.check import check_json, check_lines, check_page, saved_lines
    from parity.run.check.entry import checked
    from parity.run.check.request import CheckRequest
    from parity.run.check.save import save_row, workspace_to_save_in
    from parity.store.host.files import write_atomic

    request = CheckRequest(
        model=model,
        revision=revision,
        trust_remote_code=trust_remote_code,
        url=url,
        engine=engine,
        served_model=served_model,
        api_key_env=api_key_env,
        concurrency=concurrency,
        command=command,
        dump=dump,
        dtype=dtype,
        quantized=quantized,
        kv_cache=kv_cache,
        attention_sums=attention_sums,
        backend=backend,
        logprobs=not no_logprobs,
        prompts=prompts,
        prompt_count=prompt_count,
        tokens=tokens,
        reference_url=reference_url,
        reference_backend=reference_backend,
        accept_incomplete=accept_incomplete,
        command_line=command_line(context),
    )
    if html and html.exists() and not html.is_file():
        raise BadInput(f"{html} is not a plain file. Give --html the file to write.")
    if html and any(path and path.resolve() == html.resolve() for path in (prompts, dump)):
        raise BadInput(f"--html would overwrite {html}, which this check reads. Name another file.")
    workspace = None if save is None else workspace_to_save_in(request, save)
    with checked(request) as result:
        say_lines(() if as_json else check_lines(result, verbose=verbose), RUN_STYLES)
        if html:
            write_atomic(html.resolve(), check_page(result).encode())
            note(f"wrote {html}")
    saved = save_row(workspace, save, request, result.job.target, result.server) if workspace and save else None
    if as_json:
        say_json(check_json(result, saved))
    elif saved:
        say_lines(saved_lines(result, saved))
    raise typer.Exit(result.exit_status)
