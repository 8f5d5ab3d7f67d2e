"""From an engine or its transcripts to a verdict and its cause in one command: `check`, `audit` and `soak`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer

from parity.cli.common import Json, command_line, group, say_json, say_lines
from parity.cli.job_options import Verbose
from parity.cli.report.styles import RUN_STYLES
from parity.cli.rows import AcceptIncomplete
from parity.errors import BadInput, unknown
from parity.store.host.console import note

if TYPE_CHECKING:
    from parity.run.check.entry import CheckResult
    from parity.store.records.sampler import Sampler

app = group()

_SOAK_REQUESTS = 1000
_Backend = Literal["cpu", "cuda", "rocm"]
_Model = Annotated[
    str, typer.Option(metavar="REPO_OR_DIR", help="The original model: a hub name, or a folder with safetensors.")
]
_Engine = Annotated[
    Literal["llama-cpp", "vllm", "sglang", "ollama", "openai"] | None,
    typer.Option(help="The kind of server. Default: detected."),
]
_ServedModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="The server's own name for the model. Default: detected.")
]
_KeyVariable = Annotated[
    str | None, typer.Option(metavar="VAR", help="The variable with the server's key. Default: PARITY_API_KEY.")
]
_Concurrency = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=4096, help="The most requests in flight. Default: 16.")
]
_Dtype = Annotated[
    str | None, typer.Option(metavar="D", help="float32, bfloat16 or float16. Default: what the engine shows.")
]
_Quantized = Annotated[
    str | None, typer.Option(metavar="FILE", help="Its quantized weights: a file, folder or hub name, or fp8.")
]
_KvCache = Annotated[
    str | None, typer.Option(metavar="TYPE", help="The type of its KV cache, if that is quantized, as q8_0 or fp8.")
]
_AttentionSums = Annotated[
    Literal["float16", "float32"] | None,
    typer.Option(help="What a float16 engine sums attention in. Default: float32, but for llama.cpp."),
]
_Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--sampler", metavar="KEY=VALUE", help="A setting that applies where a request names none. Repeatable."
    ),
]
_Seed = Annotated[
    int | None, typer.Option(metavar="S", min=0, max=2**53, help="The seed of the requests. Default: a new one.")
]
_Reproducer = Annotated[
    Path | None, typer.Option(metavar="FILE", help="On a failure, write a script that shows it without parity.")
]
_ReferenceBackend = Annotated[_Backend, typer.Option(help="Where transformers runs.")]
_Revision = Annotated[str | None, typer.Option(metavar="REV", help="The model's hub revision.")]
_TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own Python code.")]
_Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the result as one web page.")]


@app.command()
def check(
    context: typer.Context,
    model: _Model,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="Check the server at this address.")] = None,
    command: Annotated[
        str | None, typer.Option(metavar="'PROGRAM ARG...'", help="Check a program that speaks the command protocol.")
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check the IDs in this file. Needs --prompts.")
    ] = None,
    stages: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Some of model,chat,sampling,load,images. Default: all that apply."),
    ] = None,
    long_prompt: Annotated[
        int | None,
        typer.Option(
            "--context", metavar="N", min=64, max=2**24, help="The tokens of the longest prompt. Default: 4250."
        ),
    ] = None,
    settings: _Settings = None,
    engine: _Engine = None,
    served_model: _ServedModel = None,
    api_key_env: _KeyVariable = None,
    concurrency: _Concurrency = None,
    dtype: _Dtype = None,
    quantized: _Quantized = None,
    kv_cache: _KvCache = None,
    attention_sums: _AttentionSums = None,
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
    seed: _Seed = None,
    reference_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Compare with this trusted server, and not with transformers.")
    ] = None,
    reference_backend: _ReferenceBackend = "cpu",
    revision: _Revision = None,
    trust_remote_code: _TrustRemoteCode = False,
    accept_incomplete: AcceptIncomplete = False,
    html: _Html = None,
    reproducer: _Reproducer = None,
    save: Annotated[
        str | None, typer.Option(metavar="ROW", help="Then track the model and this engine as a new row.")
    ] = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Check an engine against a model, and explain a failure. It needs no workspace."""
    from parity.cli.report.check import check_json, saved_lines
    from parity.run.check.entry import checked
    from parity.run.check.request import CheckRequest
    from parity.run.check.save import save_row, workspace_to_save_in
    from parity.store.records.job import StageOptions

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
        stages=None if stages is None else _stage_names(stages),
        long_prompt=long_prompt,
        sampler=_sampler(settings),
        options=StageOptions(seed, reference_backend, where_they_apply=stages is None, reproducer=reproducer),
        accept_incomplete=accept_incomplete,
        command_line=command_line(context),
    )
    _check_outputs({"--html": html, "--reproducer": reproducer}, [prompts, dump])
    workspace = None if save is None else workspace_to_save_in(request, save)
    with checked(request) as result:
        _show(result, html, verbose=verbose, as_json=as_json)
    saved = save_row(workspace, save, request, result) if workspace and save else None
    if as_json:
        say_json(check_json(result, saved))
    elif saved:
        say_lines(saved_lines(result, saved))
    raise typer.Exit(result.exit_status)


@app.command()
def audit(
    context: typer.Context,
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Transcripts, as JSON Lines or one JSON array.")
    ],
    model: _Model,
    settings: _Settings = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="D", help="The engine's float32, bfloat16 or float16. Default: bfloat16.")
    ] = None,
    quantized: _Quantized = None,
    kv_cache: _KvCache = None,
    reference_backend: _ReferenceBackend = "cpu",
    revision: _Revision = None,
    trust_remote_code: _TrustRemoteCode = False,
    html: _Html = None,
    as_json: Json = False,
) -> None:
    """Judge whether logged replies, greedy or sampled, really came from a model."""
    from parity.run.check.audit import audited
    from parity.run.check.request import CheckRequest
    from parity.store.records.job import StageOptions

    request = CheckRequest(
        model=model,
        revision=revision,
        trust_remote_code=trust_remote_code,
        files=files,
        dtype=dtype,
        quantized=quantized,
        kv_cache=kv_cache,
        sampler=_sampler(settings),
        options=StageOptions(reference_backend=reference_backend),
        command_line=command_line(context),
    )
    _check_outputs({"--html": html}, files)
    _conclude(audited(request), html, as_json=as_json)


@app.command()
def soak(
    context: typer.Context,
    model: _Model,
    url: Annotated[str, typer.Option("--url", metavar="URL", help="The server's address.")],
    requests: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10**8, help="Send so many requests. Default: 1000.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(metavar="M", help="Send requests for so long.")] = None,
    seed: _Seed = None,
    concurrency: _Concurrency = None,
    settings: _Settings = None,
    engine: _Engine = None,
    served_model: _ServedModel = None,
    api_key_env: _KeyVariable = None,
    dtype: _Dtype = None,
    quantized: _Quantized = None,
    kv_cache: _KvCache = None,
    attention_sums: _AttentionSums = None,
    reference_backend: _ReferenceBackend = "cpu",
    revision: _Revision = None,
    trust_remote_code: _TrustRemoteCode = False,
    html: _Html = None,
    reproducer: _Reproducer = None,
    transcripts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the requests and replies here, for `parity audit`.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Put a server under load, judge every reply, and find what triggers a corrupted one."""
    from parity.run.check.entry import soaked
    from parity.run.check.request import CheckRequest
    from parity.store.records.job import StageOptions
    from parity.store.records.row import SoakLength

    if requests and minutes is not None:
        raise BadInput("give either --requests or --minutes.")
    if minutes is not None and not 0 < minutes <= 1e6:
        raise BadInput("--minutes must be above 0, and at most a million.")
    request = CheckRequest(
        model=model,
        revision=revision,
        trust_remote_code=trust_remote_code,
        url=url,
        engine=engine,
        served_model=served_model,
        api_key_env=api_key_env,
        concurrency=concurrency,
        dtype=dtype,
        quantized=quantized,
        kv_cache=kv_cache,
        attention_sums=attention_sums,
        soak=None if minutes else SoakLength(requests or _SOAK_REQUESTS),
        sampler=_sampler(settings),
        options=StageOptions(seed, reference_backend, False, reproducer, minutes, transcripts, ends_on_interrupt=True),
        command_line=command_line(context),
    )
    _check_outputs({"--html": html, "--reproducer": reproducer, "--transcripts": transcripts}, [])
    _conclude(soaked(request), html, as_json=as_json)


def _stage_names(text: str) -> list[Any]:
    from parity.store.records.judgement import StageName

    names = [name.strip() for name in text.split(",")]
    if wrong := [name for name in names if name not in get_args(StageName)]:
        raise unknown("stage", wrong[0], get_args(StageName), "--stages")
    return list(dict.fromkeys(names))


def _sampler(settings: list[str] | None) -> "Sampler":
    from parity.store.records.codec import convert
    from parity.store.records.sampler import Sampler, SamplerKey

    values = {}
    for setting in settings or ():
        key, _, value = setting.partition("=")
        if key not in get_args(SamplerKey):
            raise unknown("key", key, get_args(SamplerKey), "--sampler")
        try:
            values[key] = int(value) if key == "top_k" else float(value)
        except ValueError:
            raise BadInput(f"--sampler {key} needs a {'whole ' * (key == 'top_k')}number after its '='.") from None
    return convert(values, Sampler, "--sampler")


def _check_outputs(outputs: dict[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse now what would lose a file or the result at the end."""
    taken = {path.resolve(): "which this check reads" for path in inputs if path}
    for option, path in ((option, path) for option, path in outputs.items() if path):
        if path.exists() and not path.is_file():
            raise BadInput(f"{path} is not a plain file. Give {option} the file to write.")
        if use := taken.get(path.resolve()):
            raise BadInput(f"{option} would overwrite {path}, {use}. Name another file.")
        taken[path.resolve()] = f"which {option} writes"


def _show(result: "CheckResult", html: Path | None, *, verbose: bool = False, as_json: bool) -> None:
    from parity.cli.report.check import check_lines, check_page
    from parity.store.host.files import write_atomic

    say_lines(() if as_json else check_lines(result, verbose=verbose), RUN_STYLES)
    if html:
        write_atomic(html.resolve(), check_page(result).encode(errors="backslashreplace"))
        note(f"wrote {html}")


def _conclude(result: "CheckResult", html: Path | None, *, as_json: bool) -> None:
    from parity.cli.report.check import check_json

    _show(result, html, as_json=as_json)
    if as_json:
        say_json(check_json(result, None))
    raise typer.Exit(result.exit_status)
