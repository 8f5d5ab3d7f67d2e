"""From a corrupted reply to what triggers it: a way to send it that goes wrong, beside a simpler one that does not."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from parity.engines.transcripts.client import ChatCall, Exchange, Visit, next_call
from parity.explain.replies.naming import NamedFault
from parity.explain.replies.reproducer import ScriptPlan, greedy_step
from parity.run.stages.auditor import Auditor
from parity.run.stages.resending import Resender, Resending, SentRequest
from parity.run.stages.session import Session, StageOutcome
from parity.run.stages.traffic import NUMBER_DIGITS, Traffic
from parity.store.host.console import step
from parity.store.host.words import quoted
from parity.store.records.changes import first_difference
from parity.store.records.judgement import Cause, CauseName

_CONTROLS: dict[Resending, tuple[Resending, CauseName]] = {
    Resending.AFTER_OTHER: (Resending.ALONE, "request-state"),
    Resending.AFTER_CANCEL: (Resending.ALONE, "request-state"),
    Resending.AFTER_SHARED: (Resending.AFTER_OTHER, "prefix-cache"),
    Resending.AFTER_SHARED_CANCEL: (Resending.AFTER_CANCEL, "prefix-cache"),
    Resending.NEXT_TURN: (Resending.AFTER_OTHER, "prefix-cache"),
    Resending.BESIDE: (Resending.ALONE, "batching"),
    Resending.AS_IT_RAN: (Resending.ONE_BY_ONE, "batching"),
    Resending.ONE_BY_ONE: (Resending.APART, "prefix-cache"),
}
"""For each way to send a request, the simpler way to compare it with, and the cause if only the first goes wrong."""

_BAD = 7
"""In a try, a reply counts as wrong from so many nats of evidence."""
_BY_CHANCE = 0.02
"""A trigger is named only if wrong replies would fall so unevenly by at most this chance."""
_FIRST_TRIES, _LEAST_WRONG, _ENOUGH_WRONG = 6, 3, 4
_LEAST_TRIES, _MOST_TRIES = 96, 2000
"""The search for a lead gives each way as many tries as the run had replies, kept within these."""
_LEAKED_CHARACTERS = 24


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
        self._resender = Resender(session, traffic, self._victim, sent)
        self._tallies: dict[Resending, TrialTally] = {}
        """The latest trial of each way to send."""

    def outcome(self) -> StageOutcome | None:
        """Return None if the fault needs no load."""
        with step("sending a corrupted request again"):
            way = next(filter(None, map(self._simplest, self._leads())), None)
        if way is Resending.ALONE:
            return self._false_hit() or self._speculation()
        found = "; ".join(f"{each}, {tally.wrong} of {tally.tries}" for each, tally in self._tallies.items())
        where = self._victim.reply.transcript.where
        evidence = f"{where} was sent again, and was wrong so often: {found}{self._leak()}"
        if way not in _CONTROLS:
            cause = Cause("unknown", "some replies are corrupted, and their trigger was not found", evidence)
            return self._session.outcome(self._auditor, NamedFault(cause))
        control, name = _CONTROLS[way]
        cause = Cause(name, f"a reply goes wrong {way}, and is right {control}", evidence)
        return StageOutcome(self._auditor.stage(NamedFault(cause)), partial(self._plans, way))

    def _leads(self) -> Iterator[Resending]:
        """Yield the ways that go wrong in a few tries, and then those that do in more and more."""
        in_turn = [way for way in Resending if not (way.is_crowd or way.is_replay)]
        leads = [way for way in in_turn if self._goes_wrong(way, _FIRST_TRIES, math.inf)]
        yield from sorted(leads, key=lambda way: -self._tallies[way].wrong)
        roles = {each["role"] for each in self._victim.reply.transcript.request.get("messages", ())}
        of_cache = Resending.NEXT_TURN if "assistant" in roles else Resending.AFTER_SHARED
        ways = (Resending.BESIDE, of_cache, Resending.AS_IT_RAN)
        for share in (1 / 8, 1 / 4, 5 / 8):
            yield from (way for way in ways if self._goes_wrong(way, math.ceil(share * self._most), 1))

    def _goes_wrong(self, way: Resending, tries: int, enough: float = _ENOUGH_WRONG) -> bool:
        """Send in one way until so many tries were made, or `enough` were wrong."""
        tally = self._tallies[way] = TrialTally(self._session.auditor())
        concurrency = self._session.client.concurrency if way.is_crowd else 1
        self._session.client.ask([self._resender.again()])  # this one takes whatever the last trial has left behind
        visits = self._resender.visits(way)
        while tally.tries < tries and not (tally.wrong >= enough and tally.auditor.has_failed):
            at_a_time = max(4 * concurrency, _FIRST_TRIES, tally.tries // 4)
            self._play(tally, islice(visits, min(at_a_time, tries - tally.tries)), concurrency)
        return tally.auditor.has_failed

    def _simplest(self, way: Resending) -> Resending | None:
        """Follow a lead to the simplest way that goes wrong. A lead may be chance, so each is tried anew."""
        while self._goes_wrong(way, 2 * self._most):
            if way not in _CONTROLS:
                return way
            tally, (control, _) = self._tallies[way], _CONTROLS[way]
            wrong = tally.wrong or _ENOUGH_WRONG  # replies that fail only together have a fault that is not rare
            if wrong < _LEAST_WRONG:
                return None
            # A fault that needs no more than the control would show in so many tries of it.
            needed = math.ceil(tally.tries * (_BY_CHANCE ** (-1 / wrong) - 1))
            if not tally.wrong or control.is_replay:
                needed = max(needed, 2 * tally.tries)
            if not self._goes_wrong(control, needed, 1):
                return way
            way = control
        return None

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
            calls = [each.call for each in by_name[judged.reply.transcript.where]]
            is_wrong = judged.weighed.evidence > _BAD
            tally.wrong += is_wrong
            tally.calls = ([calls, *tally.calls] if is_wrong else [*tally.calls, calls])[:32]

    def _false_hit(self) -> StageOutcome | None:
        """Name the cache if the server counts more cached tokens than a try can share with any earlier request."""
        alone, prompter = self._tallies[Resending.ALONE], self._session.scorer.prompter
        one, other = (prompter.prompt(self._resender.again()).ids for _ in range(2))
        shared = first_difference(one, other) + NUMBER_DIGITS
        wrong = [each.reply.transcript for each in alone.auditor.worst if each.weighed.evidence > _BAD]
        least = min((each.cached or 0 for each in wrong), default=0)
        if least <= shared:
            return None
        evidence = f"every wrong reply had {least} or more cached tokens, of which at most {shared} were sent before"
        cause = Cause("prefix-cache", "the cache is used for a prompt that begins otherwise", evidence)
        return StageOutcome(self._auditor.stage(NamedFault(cause)), partial(self._plans, Resending.ALONE))

    def _speculation(self) -> StageOutcome | None:
        """Name drafting if the server drafts, and is right where asking for log-probabilities has turned that off."""
        alone, logprobs = self._tallies[Resending.ALONE], self._session.logprobs
        if not (logprobs and self._victim.reply.transcript.drafted):
            return None
        auditor = self._session.auditor()
        replies = self._session.transcripts(
            {f"try {at}": self._resender.again() | logprobs for at in range(3 * alone.tries)}
        )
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
                for other in (each.transcript for each in self._resender.neighbours):
                    if text in other.text or text in self._session.scorer.prompter.prompt(other.request).text:
                        return f". It holds text of {other.where}: {quoted(text)}"
        return ""

    def _plans(self, way: Resending) -> Iterator[ScriptPlan]:
        """Yield scripts with more and more tries in a round."""
        tally, scorer = self._tallies[way], self._session.scorer
        concurrency = self._session.client.concurrency if way.is_crowd else 1

        # A trial ends on its first few wrong replies, which may have come early by luck. The run's own rate tempers it.
        in_trial = tally.tries / max(tally.wrong, 1)
        in_run = self._auditor.evidence.replies / max(self._auditor.corrupted, 1)
        tries_for_one = min(max(in_trial, in_run), 4 * in_trial)

        def rounds(tries: int) -> int:
            """With so many, the fault is missed once in a few thousand runs."""
            return math.ceil(12 * tries_for_one / tries) if tally.wrong < tally.tries else 1

        for tries in (4, concurrency, 32) if way.is_crowd else () if way.is_replay else (1, 4):
            steps = []
            for *before, victim in tally.calls[:tries]:
                steps += [*((call, {}) for call in before), greedy_step(scorer, victim)]
            yield ScriptPlan(steps, min(tries, concurrency), rounds(tries))
        if way.is_replay:
            calls = self._resender.replay(way)
            steps = [(call, {}) if call.body["temperature"] else greedy_step(scorer, call) for call in calls]
            yield ScriptPlan(steps, concurrency, rounds(sum(bool(expected) for _, expected in steps) or 1))
