"""From a corrupted reply to what triggers it, by sending it again: alone, after other requests, and beside them.

Each try has an opening that the server has never seen, so that no cache entry from before can spoil it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, repeat
from typing import NamedTuple

from parity.engines.transcripts.client import ChatCall, Exchange, Visit, next_call, visit_of
from parity.engines.transcripts.transcript import Body, Transcript
from parity.explain.replies.naming import NamedFault
from parity.explain.replies.reproducer import ScriptPlan, greedy_step
from parity.run.stages.auditor import Auditor
from parity.run.stages.session import Session, StageOutcome, says
from parity.run.stages.traffic import Traffic, answer_in
from parity.store.host.console import step
from parity.store.host.words import quoted
from parity.store.records.judgement import Cause, CauseName

_ALONE, _AFTER_OTHER, _AFTER_CANCEL = "alone", "after another request", "after another request was cancelled"
_AFTER_SHARED = "after a request with the same beginning"
_AFTER_SHARED_CANCEL = "after a request with the same beginning was cancelled"
_ONE_BY_ONE = "with the requests that ran with it, one at a time"
_NEXT_TURN = "as the next turn of a conversation"
_BESIDE, _AS_IT_RAN = "beside other requests", "beside the requests that ran with it"
_CONTROLS: dict[str, tuple[str, CauseName]] = {
    _AFTER_OTHER: (_ALONE, "request-state"),
    _AFTER_CANCEL: (_ALONE, "request-state"),
    _AFTER_SHARED: (_AFTER_OTHER, "prefix-cache"),
    _AFTER_SHARED_CANCEL: (_AFTER_CANCEL, "prefix-cache"),
    _NEXT_TURN: (_AFTER_OTHER, "prefix-cache"),
    _BESIDE: (_ALONE, "batching"),
    _AS_IT_RAN: (_ONE_BY_ONE, "batching"),
}
"""For each way to send a request, the simpler way to compare it with, and the cause if only the first goes wrong."""
_CROWDS = (_BESIDE, _AS_IT_RAN)

_BAD = 7
"""In a try, a reply counts as wrong from so many nats of evidence."""
_BY_CHANCE = 0.02
"""A trigger is named only if wrong replies would fall so unevenly by at most this chance."""
_FIRST_TRIES, _ENOUGH_WRONG = 6, 4
_LEAST_TRIES, _MOST_TRIES = 96, 2000
"""A way to send is given up after as many tries as the run had replies, kept within these."""
_CANCEL_PAUSE = 0.3
_LEAKED_CHARACTERS = 24


class SentRequest(NamedTuple):
    call: ChatCall
    transcript: Transcript
    sent: float
    ended: float


@dataclass
class TrialTally:
    auditor: Auditor
    tries: int = 0
    wrong: int = 0
    calls: list[list[ChatCall]] = field(default_factory=list)
    """Those of some tries, the wrong ones first."""


class Trigger:
    def __init__(
        self,
        session: Session,
        traffic: Traffic,
        auditor: Auditor,
        sent: Callable[[], Iterable[SentRequest]],
    ) -> None:
        self._session, self._traffic, self._auditor = session, traffic, auditor
        self._most = min(max(auditor.evidence.replies, _LEAST_TRIES), _MOST_TRIES)
        # A greedy reply shows the fault most plainly when it is sent again.
        self._victim = max(
            auditor.worst, key=lambda each: (each.weighed.is_corrupted and each.scored.is_greedy, each.weighed.evidence)
        )
        own = next(each for each in sent() if each.transcript.where == self._victim.reply.transcript.where)
        earlier: list[SentRequest] = []
        self._neighbours: list[SentRequest] = []
        for each in sent():
            if each.ended <= own.sent:
                earlier = [*earlier[-session.client.concurrency :], each]
            elif each.sent < own.ended and each != own:
                self._neighbours = [*self._neighbours[-2 * session.client.concurrency :], each]
        self._earlier = earlier
        first_wrong = next(iter(self._victim.weighed.impossible), len(self._victim.reply))
        self._body = own.call.body | {"max_tokens": min(first_wrong + 8, own.call.body["max_tokens"])}
        self._tallies: dict[str, TrialTally] = {}
        """The latest trial of each way to send."""

    def outcome(self) -> StageOutcome | None:
        """Return None if the fault needs no load."""
        with step("sending a corrupted request again"):
            in_turn = [shape for shape in (_ALONE, *_CONTROLS) if shape not in _CROWDS]
            leads = [shape for shape in in_turn if self._trial(shape, _FIRST_TRIES, math.inf).auditor.has_failed]
            leads.sort(key=lambda shape: -self._tallies[shape].wrong)
            # A lead may be chance, so it is tried anew before it is compared with its control.
            tries = dict.fromkeys(leads, _LEAST_TRIES) | dict.fromkeys(_CROWDS, self._most)
            shape = next((each for each in tries if self._trial(each, tries[each]).auditor.has_failed), None)
            while shape in _CONTROLS and self._control_fails(shape):
                shape = _CONTROLS[shape][0]
        if shape == _ALONE:
            return self._speculation()
        found = "; ".join(f"{each}, {tally.wrong} of {tally.tries}" for each, tally in self._tallies.items())
        evidence = (
            f"{self._victim.reply.transcript.where} was sent again, and was wrong so often: {found}{self._leak()}"
        )
        if shape not in _CONTROLS:
            cause = Cause("unknown", "some replies are corrupted, and their trigger was not found", evidence)
            return self._session.outcome(self._auditor, NamedFault(cause))
        control, name = _CONTROLS[shape]
        cause = Cause(name, f"a reply goes wrong {shape}, and is right {control}", evidence)
        return StageOutcome(self._auditor.stage(NamedFault(cause)), partial(self._plans, shape))

    def _trial(self, shape: str, tries: int, enough: float = _ENOUGH_WRONG) -> TrialTally:
        """Send in one way until so many tries were made, or `enough` were wrong."""
        tally = self._tallies[shape] = TrialTally(self._session.auditor())
        concurrency = self._session.client.concurrency if shape in _CROWDS else 1
        self._session.client.ask([self._again()])  # this one takes whatever the last trial has left behind
        visits = self._as_it_ran() if shape in (_AS_IT_RAN, _ONE_BY_ONE) else map(self._visit, repeat(shape))
        while tally.tries < tries and not (tally.wrong >= enough and tally.auditor.has_failed):
            at_a_time = max(4 * concurrency, _FIRST_TRIES, tally.tries // 4)
            self._play(tally, islice(visits, min(at_a_time, tries - tally.tries)), concurrency)
        return tally

    def _control_fails(self, shape: str) -> bool:
        """Send often enough in the simpler way that a fault which needs no more would show there too."""
        tally = self._tallies[shape]
        needed = tally.tries * (_BY_CHANCE ** (-1 / max(tally.wrong, 1)) - 1)
        return self._trial(_CONTROLS[shape][0], min(math.ceil(needed), 4 * self._most)).auditor.has_failed

    def _fresh(self, body: Body, number: int) -> Body:
        """Return a request whose first tokens are new. Requests with the same `number` still begin alike."""
        if "prompt" in body:
            return body | {"prompt": f"{number}. {body['prompt']}"}
        first, *rest = body["messages"]
        if first["role"] != "system" and self._session.takes_system:
            first, rest = self._traffic.opening(1), [first, *rest]
        return body | {"messages": [says(first["role"], f"{number}. {first['content']}"), *rest]}

    def _again(self) -> Body:
        body = self._fresh(self._body, self._session.draw.randrange(10**6))
        return body | ({"seed": self._session.draw.randrange(2**31)} if "seed" in body else {})

    def _visit(self, shape: str) -> Visit:
        session, victim = self._session, self._again()
        before = victim | {"max_tokens": 16}
        if shape in (_AFTER_OTHER, _AFTER_CANCEL) and (others := self._earlier + self._neighbours):
            before = self._fresh(session.draw.choice(others).call.body, session.draw.randrange(10**6)) | {
                "max_tokens": 16
            }
        elif "messages" in victim and shape != _NEXT_TURN:
            before["messages"] = [
                *victim["messages"][:-1],
                says("user", f"{victim['messages'][-1]['content']} Be quick."),
            ]
        if shape in (_AFTER_CANCEL, _AFTER_SHARED_CANCEL) and session.stream:
            yield ChatCall(before | session.stream | {"max_tokens": 96}, 2, _CANCEL_PAUSE)
        elif shape == _NEXT_TURN:
            exchange = yield ChatCall(before | {"temperature": 0})
            turns = victim.get("messages") or [says("user", victim["prompt"])]
            victim |= session.asking([*turns, answer_in(exchange), session.question()])
        elif shape not in (_ALONE, _BESIDE):
            yield ChatCall(before)
        yield ChatCall(victim)

    def _as_it_ran(self) -> Iterator[Visit]:
        while True:
            number = self._session.draw.randrange(10**6)
            for call in [*(each.call for each in self._earlier + self._neighbours), ChatCall(self._body)]:
                body = {key: value for key, value in self._fresh(call.body, number).items() if key != "seed"}
                yield visit_of(replace(call, body=body))

    def _play(self, tally: TrialTally, visits: Iterable[Visit], concurrency: int) -> None:
        """Play the visits, and judge the last reply of each."""
        played: list[list[Exchange]] = []

        def recorded(visit: Visit) -> Visit:
            played.append(exchanges := [])
            call = next(visit, None)
            while call:
                exchanges.append((yield call))
                call = next_call(visit, exchanges[-1])

        self._session.client.play(map(recorded, visits), lambda _: None, concurrency)
        tally.tries += len(played)
        by_name = {f"try {number}": exchanges for number, exchanges in enumerate(played)}
        for judged in tally.auditor.judge(exchanges[-1].transcript(name) for name, exchanges in by_name.items()):
            calls, is_wrong = (
                [each.call for each in by_name[judged.reply.transcript.where]],
                judged.weighed.evidence > _BAD,
            )
            tally.wrong += is_wrong
            tally.calls = ([calls, *tally.calls] if is_wrong else [*tally.calls, calls])[:32]

    def _speculation(self) -> StageOutcome | None:
        """Name drafting if the server drafts, and is right where asking for log-probabilities has turned that off."""
        alone, logprobs = self._tallies[_ALONE], self._session.logprobs
        if not (logprobs and self._victim.reply.transcript.drafted):
            return None
        auditor = self._session.auditor()
        replies = self._session.transcripts({f"try {at}": self._again() | logprobs for at in range(3 * alone.tries)})
        auditor.add(replies)
        if auditor.has_failed or any(each.drafted for each in replies):
            return None
        evidence = (
            f"{alone.wrong} of {alone.tries} replies with drafted tokens were wrong, and none of {len(replies)} without"
        )
        return self._session.outcome(
            alone.auditor, NamedFault(Cause("speculation", "replies are right only where drafting is off", evidence))
        )

    def _leak(self) -> str:
        """Say so if the victim's text, from where it goes wrong, stands in another request or its reply."""
        victim, vocabulary = self._victim, self._session.scorer.vocabulary
        for at in victim.weighed.impossible:
            text = vocabulary.decoded(victim.scored.ids[at:]).strip()[:_LEAKED_CHARACTERS]
            if len(text) == _LEAKED_CHARACTERS and text not in victim.reply.prompt.text:
                for other in (each.transcript for each in self._neighbours + self._earlier):
                    if text in other.text or text in self._session.scorer.prompter.prompt(other.request).text:
                        return f". It holds text of {other.where}: {quoted(text)}"
        return ""

    def _plans(self, shape: str) -> Iterator[ScriptPlan]:
        tally, scorer = self._tallies[shape], self._session.scorer
        is_crowd, concurrency = shape in _CROWDS, self._session.client.concurrency
        for visits in (4, concurrency, 32) if is_crowd else (1, 4):
            steps = []
            for *before, victim in tally.calls[:visits]:
                steps += [*((call, {}) for call in before), greedy_step(scorer, victim)]
            # With so many tries, a fault at the rate that was seen is missed once in a few thousand runs.
            rounds = math.ceil(12 * tally.tries / max(tally.wrong, 1) / visits) if tally.wrong < tally.tries else 1
            yield ScriptPlan(steps, min(visits, concurrency) if is_crowd else 1, rounds)
