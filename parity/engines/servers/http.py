"""Talking to one server: concurrent requests that are bounded in time and size, a secret key, and asking what it is."""

import asyncio
import ipaddress
import json
import os
import re
import ssl
import time
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import httpx

from parity.engines.replies import excerpt, parse_reply
from parity.errors import BadInput, CannotRun, EngineFailure
from parity.store.host.console import step

# A 503 also comes for a request that was under way: from SGLang's own time limit, or from a proxy whose server died.
_UNDER_WAY = re.compile(rb"running timeout|\breset\b|\babort", re.IGNORECASE)
RETRY_PAUSES = (0.1, 0.4, 1.5)
PATIENCE = 120.0
"""The most seconds for which a server that limits its rate may turn every request away."""
_CONNECT_SECONDS = 10.0
T = TypeVar("T")

DESCRIBE_SECONDS = 60.0
# For each kind of server, a route and a key of its reply. llama.cpp and SGLang come first, because both imitate Ollama.
_SIGNATURES = (
    ("llama-cpp", "/props", "build_info"),
    ("sglang", "/model_info", "model_path"),
    ("sglang", "/get_model_info", "model_path"),
    ("ollama", "/api/version", "version"),
)


class HttpRequest(NamedTuple):
    route: str
    body: Any
    """None makes it a GET."""
    seconds: float
    limit: int
    """The most bytes that its reply may have."""
    pauses: tuple[float, ...] = RETRY_PAUSES
    cancel_after: int | None = None
    """Hang up once a stream has given so many events."""


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run these at once. The first error stops the others, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


@dataclass(frozen=True, slots=True)
class HttpReply:
    route: str
    status: int
    body: bytes
    retry_after: float | None = None

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def no_such_route(self) -> bool:
        return self.status in (404, 405, 501)

    @property
    def rate_limited(self) -> bool:
        return self.status == 429 or (self.status == 503 and self.retry_after is not None)

    @property
    def busy(self) -> bool:
        """Whether the server refused the request before starting on it."""
        return self.status == 503 and not _UNDER_WAY.search(self.body)

    @property
    def refused(self) -> bool:
        """Whether the server would not take the request. llama-server says so with HTTP 500 if its cache is full."""
        is_full = not self.ok and b"Context size has been exceeded" in self.body
        return self.status in (400, 413, 422) or self.rate_limited or is_full

    @property
    def never_started(self) -> bool:
        return self.busy or self.no_such_route or self.status in (401, 403)

    def error_message(self) -> str:
        """Return an error reply as a message. Servers nest their own text in different ways."""
        message: Any = self.body
        with suppress(ValueError, RecursionError):
            message = json.loads(self.body)
            for key in ("error", "message", "detail"):
                message = message.get(key, message) if isinstance(message, dict) else message
        text = excerpt(message if isinstance(message, bytes) else str(message), 300).rstrip(".")
        hint = ". Name the variable that holds its key in `api_key_env`" if self.status in (401, 403) else ""
        return f"the server answered {self.route} with HTTP {self.status}{': ' if text else ''}{text}{hint}"


class Connection:
    """Raises CannotRun if the server cannot be reached, and EngineFailure if it fails in the middle of a request."""

    def __init__(self, url: str, key_variable: str | None) -> None:
        self.url = _base_url(url)
        self._key = _read_key(key_variable) if key_variable else ""
        # A key such as "1" or "id" also occurs by chance, so it cannot be taken out of a reply that is to be parsed.
        self._key_is_distinct = len(self._key) >= 12 and not self._key.isdigit()
        self._limited_since: float | None = None

    @property
    def is_local(self) -> bool:
        with suppress(ValueError):
            address = ipaddress.ip_address(self.url.host)
            return address.is_loopback or address.is_unspecified
        return self.url.host == "localhost"

    def hide(self, text: str) -> str:
        """Return the text without the API key, which servers echo in settings, errors and logs."""
        if not self._key:
            return text
        for spelling in (json.dumps(self._key)[1:-1], self._key):
            pattern = re.escape(spelling) if self._key_is_distinct else rf"(?<![\w.]){re.escape(spelling)}(?!\w)"
            text = re.sub(pattern, "[API key]", text)
        return text

    def get(self, route: str, seconds: float, *, retry: bool = True) -> HttpReply:
        return asyncio.run(self._all([HttpRequest(route, None, seconds, 8 << 20, RETRY_PAUSES if retry else ())]))[0]

    def post(self, route: str, bodies: list[dict[str, Any]], seconds: float, limit: int) -> list[HttpReply]:
        """Post all the bodies at once, so that the server can batch them."""
        if not bodies:
            return []
        return asyncio.run(self._all([HttpRequest(route, body, seconds, limit, RETRY_PAUSES) for body in bodies]))

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """Loading the trusted certificates is slow, so plain HTTP gets a context that trusts none."""
        return httpx.create_ssl_context() if self.url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def client(self, seconds: float, *, keep_alive: bool = False) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            verify=self._tls,
            trust_env=not self.is_local,
            timeout=httpx.Timeout(None, connect=min(seconds / 2, _CONNECT_SECONDS)),
            # A reused connection that drops leaves it unknown whether the request had started.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=int(keep_alive)),
        )

    async def _all(self, requests: list[HttpRequest]) -> list[HttpReply]:
        async def counted(request: HttpRequest) -> HttpReply:
            reply = await self.send(client, request)
            waiting.done += 1
            return reply

        with step("waiting for the server's replies", len(requests)) as waiting:
            async with self.client(requests[0].seconds) as client:
                return await together(map(counted, requests))

    async def send(self, client: httpx.AsyncClient, request: HttpRequest) -> HttpReply:
        """Send a request, and retry it only if the server never started on it."""
        left = list(request.pauses)
        while True:
            try:
                reply = await self._send_once(client, request)
            except _Refused:
                if not left:
                    raise
            else:
                if reply.rate_limited and request.pauses:
                    if await self._waited(reply.retry_after, request.pauses[0]):
                        continue
                    return reply
                self._limited_since = None
                if not (reply.busy and left):
                    return reply
            await asyncio.sleep(left.pop(0))

    async def _waited(self, asked: float | None, least: float) -> bool:
        """Wait as long as the server asks, or else ever longer. Return False if that would outlast our patience."""
        self._limited_since = self._limited_since or time.monotonic()
        so_far = time.monotonic() - self._limited_since
        pause = max(asked or so_far / 2, least)
        if so_far + pause > PATIENCE:
            return False
        with step("waiting for the server's rate limit"):
            await asyncio.sleep(pause)
        return True

    async def _send_once(self, client: httpx.AsyncClient, request: HttpRequest) -> HttpReply:
        route, body, seconds, limit, _, cancel_after = request
        data, method, response = bytearray(), "GET" if body is None else "POST", None
        try:
            async with asyncio.timeout(seconds), client.stream(method, route, json=body) as response:
                async for chunk in response.aiter_bytes():
                    data += chunk
                    if len(data) > limit:
                        raise EngineFailure("flood", f"the server flooded {route} with more than any reply could hold")
                    if cancel_after and response.is_success and data.count(b"\ndata:") >= cancel_after:
                        del data[data.rindex(b"\n") :]
                        break
        except TimeoutError:
            raise EngineFailure("timeout", f"timeout: the server did not answer {route} in {seconds:g} s") from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            kind = _Refused if isinstance(error, httpx.ConnectError) else CannotRun
            raise kind(f"cannot reach the server at {self.url} ({self._why(error)}). Is it running?") from None
        except httpx.HTTPError as error:
            failure = EngineFailure if response else Unanswered
            raise failure("crash", f"the server broke off its answer to {route} ({self._why(error)})") from None
        if self._key_is_distinct or not response.is_success:
            data = bytearray(self.hide(data.decode(errors="replace")).encode())
        return HttpReply(route, response.status_code, bytes(data), _seconds(response.headers.get("Retry-After", "")))

    def _why(self, error: Exception) -> str:
        return excerpt(self.hide(str(error))).rstrip(".") or type(error).__name__


class Unanswered(EngineFailure):
    """The connection was closed before any answer came."""


class _Refused(CannotRun):
    """Nothing accepted the connection."""


def _seconds(retry_after: str) -> float | None:
    """Read a Retry-After header, which holds a number of seconds or a date."""
    with suppress(ValueError, OverflowError):
        is_number = retry_after.replace(".", "").isdigit()
        return float(retry_after) if is_number else parsedate_to_datetime(retry_after).timestamp() - time.time()
    return None


def _base_url(text: str) -> httpx.URL:
    """Return the server's base URL. No error quotes the text, in case it holds a secret."""
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 65536:
        raise BadInput("the target's `url` must look like http://127.0.0.1:8080.")
    if url.userinfo or url.query:
        raise BadInput("the target's `url` may hold no password or query, since rows are committed. Use `api_key_env`.")
    # OpenAI clients are given a URL that ends in /v1, and the other routes lie above it.
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1"), fragment=None)


def _read_key(variable: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
        raise BadInput("`api_key_env` takes the name of an environment variable, never the key itself.")
    if not (key := os.environ.get(variable, "").strip()):
        raise CannotRun(f"no API key: set the environment variable {variable}.")
    if not (key.isascii() and key.isprintable()):
        raise BadInput(f"the API key in {variable} holds characters that an HTTP header cannot carry.")
    return key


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
        models = self.peek("/v1/models").get("data")
        if not isinstance(models, list):
            return "openai" if isinstance(self.peek("/models").get("data"), list) else None
        is_vllm = any(isinstance(each, dict) and "root" in each for each in models)  # vllm.cpp has no root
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
