"""Finding out which engine serves at a URL, and which model it holds, for `parity check`."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from parity.engines.servers import llama_cpp, ollama, openai, sglang, vllm
from parity.engines.servers.http import Connection, KeyRefused, ServerClient
from parity.engines.servers.served import ModelNotChosen, Served, choose_model
from parity.errors import BadInput, CannotRun, unknown

_DESCRIBERS: dict[str, Callable[..., Served]] = {
    "llama-cpp": llama_cpp.describe,
    "vllm": vllm.describe,
    "sglang": sglang.describe,
    "ollama": ollama.describe,
    "openai": openai.describe,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Detected(Served):
    engine: str
    url: str
    file: Path | None
    """The file or folder that `source` names, if it can be read on this machine."""


def detect(
    url: str,
    api_key_env: str | None = None,
    *,
    engine: str | None = None,
    model: str | None = None,
    required: bool = False,
) -> Detected:
    """Describe the server at `url`, or raise one error that says what to change.

    `engine` is the user's choice, which must suit the server. `model` chooses among several models, and
    the server must have it if it is `required`.
    """
    if engine and engine not in _DESCRIBERS:
        raise unknown("engine", engine, _DESCRIBERS, "--engine")
    try:
        connection = Connection(url, api_key_env)
    except BadInput as error:
        raise BadInput(_with_flags(str(error))) from None
    try:
        return _detect(ServerClient(connection, engine or "LLM"), engine, model, required)
    except KeyRefused:
        if api_key_env:
            raise KeyRefused(f"the server at {connection.url} refuses the API key in {api_key_env}.") from None
        raise KeyRefused(
            f"the server at {connection.url} needs an API key. "
            "Put it in the variable PARITY_API_KEY, or name its variable with --api-key-env."
        ) from None
    except (ModelNotChosen, BadInput) as error:
        raise ModelNotChosen(_with_flags(str(error))) from None


def _detect(client: ServerClient, wanted: str | None, model: str | None, required: bool) -> Detected:
    url = client.connection.url
    client.ask(object, "/v1/models")  # This shows a missing key, or a server that is still loading.
    found = client.identify()
    if found in (None, "openai") and "llamacpp" in str(client.peek("/v1/models")):
        client.ask(object, "/props")  # llama-server lists its models without a key.
    if wanted and found and "openai" not in (wanted, found) and wanted != found:
        raise CannotRun(f"the server at {url} is {found}, not {wanted}. Leave out --engine.")
    if not (engine := wanted or found):
        raise CannotRun(
            f"something answers at {url}, but it is not llama-server, vLLM, SGLang or Ollama, and it has no "
            "/v1/models. Check --url, or add --engine openai if it serves /v1/completions."
        )
    served = _DESCRIBERS[engine](client, model, required=required)
    if required and served.aliases:
        choose_model(served.aliases, model, required=True)
    path = Path(served.source or "")
    is_here = client.connection.is_local and path.is_absolute() and "\0" not in str(path) and os.access(path, os.R_OK)
    return Detected(**asdict(served), engine=engine, url=str(url), file=path if is_here else None)


def _with_flags(message: str) -> str:
    """Return a message about a target's keys as one about the flags of `parity check`."""
    for key, flag in (("url", "--url"), ("api_key_env", "--api-key-env"), ("model", "--served-model")):
        message = message.replace(f"the target's `{key}`", flag).replace(f"`{key}`", flag)
    return message.replace(", since rows are committed", "")
