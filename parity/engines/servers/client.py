"""Asking a server about itself, and telling which kind of server it is."""

from dataclasses import dataclass
from typing import Any, TypeVar

from parity.engines.replies import parse_reply
from parity.engines.servers.http import Connection
from parity.errors import CannotRun, EngineFailure

T = TypeVar("T")

DESCRIBE_SECONDS = 60.0
# For each kind of server, a route and a key of its reply. llama.cpp and SGLang come first, because both imitate Ollama.
_SIGNATURES = (
    ("llama-cpp", "/props", "build_info"),
    ("sglang", "/model_info", "model_path"),
    ("sglang", "/get_model_info", "model_path"),
    ("ollama", "/api/version", "version"),
)


class KeyRefused(CannotRun):
    """The server answered HTTP 401 or 403."""


@dataclass(frozen=True, slots=True)
class ServerClient:
    connection: Connection
    engine: str
    seconds: float = DESCRIBE_SECONDS

    def ask(self, kind: type[T], *routes: str, body: dict[str, Any] | None = None) -> T | None:
        """Request the first of these routes that the server has, and parse the reply. Return None if it has none."""
        try:
            for route in routes:
                if body is None:
                    reply = self.connection.get(route, self.seconds)
                else:
                    [reply] = self.connection.post(route, [body], self.seconds, 8 << 20)
                if reply.ok:
                    return parse_reply(_as_object(reply.body), kind)
                if not reply.no_such_route:
                    raise (KeyRefused if reply.status in (401, 403) else CannotRun)(f"{reply.error_message()}.")
        except EngineFailure as failure:
            raise CannotRun(f"no {self.engine} server answers at {self.connection.url}: {failure}.") from None
        return None

    def identify(self) -> str | None:
        """Return the engine that suits this server best, or None if it does not look like an LLM server."""
        for engine, route, key in _SIGNATURES:
            if key in self.peek(route):
                return engine
        if not isinstance(models := self.peek("/v1/models").get("data"), list):
            return "openai" if isinstance(self.peek("/models").get("data"), list) else None
        is_vllm = any(isinstance(each, dict) and (each.get("owned_by") == "vllm" or "root" in each) for each in models)
        return "vllm" if is_vllm and "version" in self.peek("/version") else "openai"

    def peek(self, route: str) -> dict[str, Any]:
        """Return the JSON object at a route that the server need not have, or an empty one for any other answer."""
        try:
            reply = self.connection.get(route, self.seconds)
        except EngineFailure as failure:
            raise CannotRun(f"no {self.engine} server answers at {self.connection.url}: {failure}.") from None
        if reply.rate_limited:
            raise CannotRun(f"{reply.error_message()}.")
        try:
            return parse_reply(_as_object(reply.body), dict[str, Any]) if reply.ok else {}
        except EngineFailure:
            return {}


def _as_object(body: bytes) -> bytes:
    """Together gives its models as a bare list, where others put them under `data`."""
    return b'{"data": %s}' % body if body.lstrip().startswith(b"[") else body
