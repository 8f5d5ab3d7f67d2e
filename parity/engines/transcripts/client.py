"""Calling a server as its users do: on the chat and completions routes, streamed or whole, and many at once."""

import asyncio
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import msgspec

from parity.engines.replies import excerpt
from parity.engines.servers.http import Connection, HttpReply, HttpRequest, Unanswered, together
from parity.engines.transcripts.transcript import Body, Transcript, chunks_of, transcripts_of
from parity.errors import CannotRun, EngineFailure

_BYTES_A_TOKEN = 16 << 10
_NOT_UTF8 = b"Failed to parse input"
"""llama-server's error for a reply that is no valid text, which a model may well write now and then."""


@dataclass(frozen=True)
class ChatCall:
    body: Body
    cancel_after: int | None = None
    """Hang up after so many of its stream's events."""
    pause: float = 0
    """The seconds to wait afterwards."""


@dataclass(frozen=True)
class Exchange:
    number: int
    call: ChatCall
    reply: HttpReply
    sent: float
    ended: float

    @cached_property
    def response(self) -> Any:
        """The body, or a stream's chunks. Raise EngineFailure if the server has failed, and not only refused."""
        is_not_text = _NOT_UTF8 in self.reply.body[-4096:]
        if self.reply.refused or self.reply.never_started or (is_not_text and not self.reply.ok):
            return {"error": self.reply.error_message()}
        if not self.reply.ok:
            raise EngineFailure("server-error", self.reply.error_message())
        try:
            chunks = chunks_of(self.reply.body.decode("utf-8-sig", errors="replace"))
            chunks = msgspec.convert(chunks, list[Body])
        except (ValueError, RecursionError, msgspec.ValidationError):
            chunks = []
        if not chunks:
            raise EngineFailure("malformed", f"the reply is not JSON: '{excerpt(self.reply.body)}'")
        if is_not_text and chunks[-1].get("error"):
            chunks[-1] = {"choices": [{"text": "\ufffd", "finish_reason": "length"}]}
        if error := chunks[-1].get("error"):
            raise EngineFailure("server-error", f"the server ended a reply with an error: {excerpt(str(error))}")
        return chunks if self.call.body.get("stream") else chunks[0]

    @property
    def is_refused(self) -> bool:
        return isinstance(self.response, dict) and "error" in self.response

    def transcript(self, where: str) -> Transcript:
        return served_transcript(self.call.body, self.response, where, is_cancelled=bool(self.call.cancel_after))


def served_transcript(request: Body, response: Any, where: str, *, is_cancelled: bool) -> Transcript:
    """Return the transcript of a request that parity sent. A malformed response is the server's failure."""
    try:
        [transcript] = transcripts_of(request, response, where)
    except (ValueError, msgspec.ValidationError) as error:
        raise EngineFailure("malformed", f"the reply to {where} is malformed ({excerpt(str(error))})") from None
    if request.get("stream") and not (transcript.finish_reason or transcript.left_out or is_cancelled):
        raise EngineFailure("crash", f"the stream of {where} broke off without a `finish_reason`")
    if transcript.finish_reason in ("abort", "error"):
        raise EngineFailure("server-error", f"the server ended {where} with the reason '{transcript.finish_reason}'")
    return transcript


Visit = Generator[ChatCall, Exchange, None]
"""What one user sends, a request after another. Each may depend on the exchange before it."""


def visit_of(*calls: ChatCall) -> Visit:
    for call in calls:  # noqa: UP028 (a tuple's iterator cannot be sent the exchanges)
        yield call


class ChatClient:
    """`fields` go into every request, and `base` is the path above the routes."""

    def __init__(self, connection: Connection, base: str, fields: Body, seconds: float, concurrency: int) -> None:
        self.connection, self.fields, self.concurrency = connection, fields, concurrency
        self._base, self._seconds, self._numbers = base, seconds, count(1)
        self.in_flight: dict[int, ChatCall] = {}
        """After an error, the requests that were under way."""
        self.most_in_flight, self._reuses_connections = 0, True

    def route(self, body: Body) -> str:
        return f"{self._base}/chat/completions" if "messages" in body else f"{self._base}/completions"

    def ask(self, bodies: Iterable[Body], concurrency: int | None = None) -> list[Exchange]:
        exchanges: list[Exchange] = []
        self.play((visit_of(ChatCall(body)) for body in bodies), exchanges.append, concurrency)
        return sorted(exchanges, key=lambda each: each.number)

    def play(self, visits: Iterable[Visit], done: Callable[[Exchange], None], concurrency: int | None = None) -> None:
        """Play so many visits at a time, and hand each exchange to `done` as it ends."""
        waiting, self.in_flight = iter(visits), {}

        async def user() -> None:
            if not (visit := next(waiting, None)):
                return
            # A client looks through all its connections for each request, so every user has its own.
            async with self.connection.client(self._seconds, keep_alive=True) as client:
                while visit:
                    call = next(visit, None)
                    while call:
                        done(exchange := await self._exchange(client, call))
                        call = next_call(visit, exchange)
                    visit = next(waiting, None)

        try:
            asyncio.run(together(user() for _ in range(min(concurrency or self.concurrency, self.concurrency))))
        except CannotRun as error:
            raise EngineFailure("crash", f"the server stopped serving: {error}") from None

    async def _exchange(self, client: Any, call: ChatCall) -> Exchange:
        number, sent = next(self._numbers), time.monotonic()
        self.in_flight[number] = call
        self.most_in_flight = max(self.most_in_flight, len(self.in_flight))
        limit = (8 << 20) + _BYTES_A_TOKEN * call.body["max_tokens"]
        request = HttpRequest(self.route(call.body), self.fields | call.body, self._seconds, limit)
        reply = await self._send(client, request._replace(cancel_after=call.cancel_after))
        exchange = Exchange(number, call, reply, sent, time.monotonic())
        exchange.response  # noqa: B018 (a failure is raised while the request still counts as in flight)
        del self.in_flight[number]
        if call.pause:
            await asyncio.sleep(call.pause)
        return exchange

    async def _send(self, client: Any, request: HttpRequest) -> HttpReply:
        """Some servers close a connection without saying so. Once one has, each request gets a new one."""
        if self._reuses_connections:
            try:
                return await self.connection.send(client, request)
            except Unanswered:
                self._reuses_connections = False
        async with self.connection.client(self._seconds) as own:
            return await self.connection.send(own, request)


def next_call(visit: Visit, last: Exchange) -> ChatCall | None:
    try:
        return visit.send(last)
    except StopIteration:
        return None
