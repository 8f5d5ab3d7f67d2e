"""The ways to send a corrupted request again: alone, after other requests, and beside them.

Each try has an opening that the server has never seen, so that no cache entry from before can spoil it.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from enum import StrEnum
from itertools import cycle
from typing import NamedTuple

from parity.engines.transcripts.client import ChatCall, Visit, visit_of
from parity.engines.transcripts.transcript import Body, Transcript
from parity.explain.replies.judged import JudgedReply
from parity.run.stages.session import Session, says
from parity.run.stages.traffic import Traffic, answer_in
from parity.store.records.changes import first_difference

_CANCEL_PAUSE = 0.3
_RELATIVES = 2


class Resending(StrEnum):
    ALONE = "alone"
    AFTER_OTHER = "after another request"
    AFTER_CANCEL = "after another request was cancelled"
    AFTER_SHARED = "after a request with the same beginning"
    AFTER_SHARED_CANCEL = "after a request with the same beginning was cancelled"
    NEXT_TURN = "as the next turn of a conversation"
    BESIDE = "beside other requests"
    AS_IT_RAN = "with its neighbours sent at once"
    ONE_BY_ONE = "with its neighbours sent one at a time"
    APART = "with its neighbours each given another beginning"

    @property
    def is_crowd(self) -> bool:
        return self in (Resending.BESIDE, Resending.AS_IT_RAN)

    @property
    def is_replay(self) -> bool:
        return self in (Resending.AS_IT_RAN, Resending.ONE_BY_ONE, Resending.APART)


class SentRequest(NamedTuple):
    call: ChatCall
    transcript: Transcript
    sent: float
    ended: float


class Resender:
    """`sent` reads all the requests of a run anew, and `victim` is the reply to one of them."""

    def __init__(
        self, session: Session, traffic: Traffic, victim: JudgedReply, sent: Callable[[], Iterable[SentRequest]]
    ) -> None:
        self._session, self._traffic = session, traffic
        own = next(each for each in sent() if each.transcript.where == victim.reply.transcript.where)
        first_wrong = next(iter(victim.weighed.impossible), len(victim.reply))
        self._body = own.call.body | {"max_tokens": min(first_wrong + 8, own.call.body["max_tokens"])}

        def kinship(other: SentRequest) -> tuple[int, float]:
            return first_difference(_text_of(other.call.body), _text_of(own.call.body)), other.sent

        before = (each for each in sent() if each.sent < own.sent)
        self._relatives = heapq.nlargest(_RELATIVES, before, key=kinship)
        around = (each for each in sent() if each.sent < own.ended and each != own)
        self.neighbours = list(deque(around, 3 * session.client.concurrency))
        """The requests that ran with it, or ended shortly before."""

    def again(self) -> Body:
        """Return the corrupted request with a new beginning."""
        return self._renewed(self._body, self._traffic.salt())

    def visits(self, way: Resending) -> Iterator[Visit]:
        """Yield tries without end. The last reply of each is the one to judge."""
        for relative in cycle([None, *self._relatives]):
            if way.is_replay:
                yield from map(visit_of, self.replay(way))
            else:
                yield self._visit(way, relative)

    def replay(self, way: Resending) -> list[ChatCall]:
        """Return the calls that ran around the corrupted one, and last that one."""
        salt, others = self._traffic.salt(), {each.sent: each.call for each in self._relatives + self.neighbours}
        calls = [*(others[sent] for sent in sorted(others)), ChatCall(self._body)]
        return [
            replace(call, body=self._renewed(call.body, self._traffic.salt() if way is Resending.APART else salt))
            for call in calls
        ]

    def _renewed(self, body: Body, salt: int) -> Body:
        seed = {"seed": self._session.draw.randrange(2**31)} if "seed" in body else {}
        return self._traffic.reopened(body, salt) | seed

    def _visit(self, way: Resending, relative: SentRequest | None) -> Visit:
        session, salt = self._session, self._traffic.salt()
        victim = self._renewed(self._body, salt)
        if way in (Resending.AFTER_OTHER, Resending.AFTER_CANCEL):
            other = session.draw.choice(self.neighbours).call.body if self.neighbours else self._body
            before = self._renewed(other, self._traffic.salt())
        else:
            before = self._renewed(relative.call.body, salt) if relative else _with_another_end(victim)
        if way in (Resending.AFTER_CANCEL, Resending.AFTER_SHARED_CANCEL) and session.stream:
            longer = {"max_tokens": min(96, session.context // 8)}
            yield ChatCall(before | session.stream | longer, 2, _CANCEL_PAUSE)
        elif way is Resending.NEXT_TURN:
            turns = [self._traffic.opening(1), session.question()]
            exchange = yield ChatCall(session.asking(turns) | {"temperature": 0, "max_tokens": 40})
            victim = victim | session.asking([*turns, answer_in(exchange), session.question()])
        elif way not in (Resending.ALONE, Resending.BESIDE):
            yield ChatCall(before)
        yield ChatCall(victim)


def _text_of(body: Body) -> str:
    return "\n".join(each["content"] for each in body["messages"]) if "messages" in body else str(body["prompt"])


def _with_another_end(body: Body) -> Body:
    if "messages" not in body:
        return body | {"prompt": f"{body['prompt']} and", "max_tokens": 16}
    *earlier, last = body["messages"]
    return body | {"messages": [*earlier, says("user", f"{last['content']} Be quick.")], "max_tokens": 16}
