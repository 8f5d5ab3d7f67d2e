"""Seeded traffic like that of real users: shared prefixes, conversations, cancelled streams and mixed lengths."""

from collections import deque
from collections.abc import Iterator
from itertools import count

from parity.engines.transcripts.client import ChatCall, Exchange, Visit
from parity.engines.transcripts.transcript import Body
from parity.reference.cases.texts import log_entry
from parity.run.stages.session import Messages, Session, says

NUMBER_DIGITS = 6
"""Every system message begins with a number of this length."""
_NUMBERS = 10**NUMBER_DIGITS
_OPENINGS = 6
"""So many system messages are in use at a time."""
_ROOM = 256


class Traffic:
    """`is_burst` keeps prompts and replies short, for the stage `load`."""

    def __init__(self, session: Session, *, is_burst: bool) -> None:
        self._session, self._draw, self._is_burst = session, session.draw, is_burst
        self._logprobs, self._stream = session.logprobs, session.stream  # these ask the server, which must be idle
        self._context = session.context
        self._entry_tokens = len(session.scorer.prompter.encode(log_entry(100))) + 4
        self._openings = deque((self.opening() for _ in range(2 if is_burst else _OPENINGS)), _OPENINGS)

    def opening(self, entries: int | None = None) -> Body:
        """Return a system message that differs from every other in its first cache block."""
        draw = self._draw
        entries = entries or (1 if self._is_burst else draw.choices((1, 2, 4, 12, 50), (30, 35, 25, 8, 2))[0])
        first, entries = draw.randrange(900), min(entries, max(self._context - _ROOM, 0) // 2 // self._entry_tokens)
        notes = " ".join(map(log_entry, range(first, first + entries)))
        return says("system", f"{draw.randrange(_NUMBERS):0{NUMBER_DIGITS}} is your ship. {notes}".rstrip())

    def salt(self) -> int:
        return self._draw.randrange(1, _NUMBERS)

    def reopened(self, body: Body, salt: int) -> Body:
        """Return a request with another number at its start. With one `salt`, those that began alike still do.

        It keeps its length where it can, since a fault may depend on where the cache's blocks end.
        """
        if "prompt" in body:
            return body | {"prompt": _renumbered(body["prompt"], salt)}
        first, *rest = body["messages"]
        if first["role"] != "system" and self._session.takes_system:  # the template's own may fill a block
            return body | {"messages": [says("system", _renumbered("Be helpful.", salt)), first, *rest]}
        return body | {"messages": [says(first["role"], _renumbered(first["content"], salt)), *rest]}

    def visits(self) -> Iterator[Visit]:
        draw = self._draw
        for number in count():
            if not self._is_burst and draw.random() < 0.1:
                self._openings.append(self.opening())
            shared = draw.choice(self._openings)
            look_alike = says("system", _renumbered(shared["content"], self.salt()))
            opening = draw.choices(([shared], [self.opening(1)], [look_alike], []), (65, 18, 7, 10))[0]
            turns, is_cancelled = draw.choices((1, 2, 3), (70, 20, 10))[0], draw.random() < 0.12
            if self._is_burst:  # so few requests must not leave either to chance
                turns, is_cancelled = 1 + (number % 6 == 0), number % 6 == 1
            # All is drawn now, since the order in which replies come back must not change what a seed gives.
            questions = [self._session.question() for _ in range(turns)]
            settings = [self._settings() for _ in range(turns)]
            cancel_after = draw.randint(1, 6) if is_cancelled and self._stream else None
            yield self._visit(opening, questions, settings, cancel_after)

    def _settings(self) -> Body:
        """A token that is out of place shows best in a greedy reply, or beside a cut-off."""
        session, draw = self._session, self._draw
        lengths = (12, 16, 24) if self._is_burst else draw.choices((12, 24, 40, 160), (40, 35, 22, 3))
        settings: Body = {"temperature": 0, "max_tokens": min(draw.choice(lengths), max(self._context // 8, 8))}
        if draw.random() < 0.35:
            settings |= session.sampling(temperature=draw.choice((0.6, 0.8, 1)), top_p=draw.choice((0.7, 0.9)))
        lists = self._logprobs if draw.random() < 0.4 else {}
        # Without a list of tokens, only a stream shows where each one ends.
        is_streamed = draw.random() < (0.3 if lists else 1 if settings["temperature"] else 0.85)
        return settings | lists | (self._stream if is_streamed else {})

    def _visit(self, messages: Messages, questions: Messages, settings: list[Body], cancel_after: int | None) -> Visit:
        if cancel_after:  # the user stops the reply, and asks for another
            fields = settings[0] | self._stream | {"max_tokens": min(96, self._context // 8)}
            fields |= {"seed": fields["seed"] // 2} if "seed" in fields else {}
            yield ChatCall(self._request([*messages, questions[0]], fields), cancel_after)
            questions = [says("user", f"No, shorter. {questions[0]['content']}"), *questions[1:]]
        for question, fields in zip(questions, settings, strict=True):
            exchange = yield ChatCall(self._request([*messages, question], fields))
            messages = [*messages, question, answer_in(exchange)]

    def _request(self, messages: Messages, fields: Body) -> Body:
        """A conversation that has outgrown the context begins anew."""
        request = self._session.asking(messages) | fields
        return request if self._session.fits(request) else self._session.asking(messages[-1:]) | fields


def _renumbered(text: str, salt: int) -> str:
    number, rest = text[:NUMBER_DIGITS], text[NUMBER_DIGITS:]
    if not number.isdecimal():
        number, rest = "0", f". {text}"
    return f"{(int(number) + salt) % _NUMBERS:0{NUMBER_DIGITS}}{rest}"


def answer_in(exchange: Exchange) -> Body:
    """Return the assistant's message with which a conversation goes on."""
    text = exchange.transcript("a turn").text.partition("\ufffd")[0]
    return says("assistant", text if text.strip() else "Go on.")
