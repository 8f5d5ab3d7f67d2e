"""The stage `sampling`, and the stage `model` of a server that gives only text."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from parity.engines.transcripts.client import ChatCall
from parity.engines.transcripts.images import image_urls
from parity.engines.transcripts.transcript import Body, sampler_of
from parity.explain.replies.naming import NamedFault
from parity.explain.replies.reproducer import ScriptPlan
from parity.judge.replies.evidence import slightest
from parity.reference.cases.texts import drawn_text
from parity.reference.transcripts.suspects import RIVALS
from parity.run.stages.auditor import Auditor
from parity.run.stages.session import Session, StageOutcome, says
from parity.store.host.console import step
from parity.store.host.words import count, quoted
from parity.store.records.judgement import CaughtFault, Cause, Stage
from parity.store.workspace.suites import USER_CASE, read_suite

_TOKENS = 40
_MOST_ROUNDS = 6
_GREEDY_REPLIES = 48
_SAME_BY_CHANCE = 10
"""A reply that is so many nats from certain does not come three times by chance."""


class RequestGroup(NamedTuple):
    """Requests that are judged together, so that a fault which only they meet is not diluted."""

    name: str
    replies: int
    request: Callable[[], Body]
    concludes: bool = False
    """Whether it goes on until it can give a verdict, unless an earlier group has."""


def check_sampling(session: Session) -> StageOutcome:
    if repeating := _same_draws(session):
        return repeating
    groups = list(_groups(session))
    stages: list[Stage] = []
    caught: list[CaughtFault] = []
    notes: list[str] = []
    for group in groups:
        auditor, has_verdict = session.auditor(1 / len(groups)), any(each.verdict == "pass" for each in stages)
        with step(f"sampling {group.name}"):
            _sample(session, auditor, group._replace(concludes=group.concludes and not has_verdict))
        if auditor.has_failed:
            return session.outcome(auditor, _fault(session, auditor, group.name))
        stages.append(auditor.stage())
        notes += [f"{group.name}, {each}" for each in auditor.skipped()]
        caught += auditor.evidence.would_catch()
        if group.concludes and not has_verdict and stages[-1].verdict != "pass":
            return StageOutcome(structs.replace(stages[-1], summary=f"{group.name}, {stages[-1].summary}"))
    figures = {name: sum(stage.figures[name] for stage in stages) for name in ("replies", "tokens")}
    if shown := ", ".join(f"{name}={value:g}" for name, value in session.shown_cut_offs.items()):
        notes.append(f"a request that does not turn them off gets the server's own cut-offs: {shown}")
    summary = f"{count(figures['tokens'], 'token')} of {figures['replies']} replies judged"
    return StageOutcome(Stage("pass", summary, [], notes, slightest(caught), figures, stages[0].exhibits[:2]))


def _same_draws(session: Session) -> StageOutcome | None:
    """Ask one thing a few times without a seed. If the random numbers repeat, no two replies are independent."""
    if session.has_one_seed:
        return None
    for _ in range(_MOST_ROUNDS):  # a short or certain reply says nothing, so then another question is asked
        request = session.asking([session.question()]) | session.sampling(temperature=1.2) | session.stream
        request["max_tokens"] = 16
        request.pop("seed", None)
        first, *others = session.transcripts({f"try {number}": request for number in range(1, 4)}, concurrency=1)
        if any(each.text != first.text for each in others):
            return None
        for judged in session.auditor().judge([first]):
            if judged.weighed.impossible:
                return None
            nats = float(judged.weighed.surprise.sum())
            if nats > _SAME_BY_CHANCE:
                return _repeating(request, first.text, nats)
    return None


def _repeating(request: Body, text: str, nats: float) -> StageOutcome:
    evidence = f"one request without a seed got {quoted(text)} three times at temperature 1.2"
    evidence += f", and the model writes that less than once in {10 ** min(int(nats / math.log(10)), 9):,} times"
    cause = Cause("sampler", "every request draws the same random numbers", evidence)
    steps = [(ChatCall(request), {"among": [text], "share": [0, math.exp(-_SAME_BY_CHANCE)]})]
    return StageOutcome(Stage("fail", "3 replies judged", [cause]), lambda: [ScriptPlan(steps, rounds=8)])


def _groups(session: Session) -> Iterator[RequestGroup]:
    """Asking for log-probabilities turns off drafting and fast samplers, so most requests do not."""

    opening = [says("system", "Imagine.")] * session.has_chat  # far shorter than what a template puts there by itself

    def requests(form: Body, tokens: int = _TOKENS, **settings: float) -> Callable[[], Body]:
        return lambda: (
            session.asking([*opening, session.question()])
            | session.sampling(**settings)
            | form
            | {"max_tokens": min(tokens, session.context // 4)}
        )

    stream = session.stream
    yield RequestGroup("at temperature 0.6", 16, requests(stream, temperature=0.6))
    if session.logprobs:
        yield RequestGroup("at temperature 0.6 with log-probabilities", 5, requests(session.logprobs, temperature=0.6))
    yield RequestGroup("at temperature 1.2", 12, requests(stream, temperature=1.2), concludes=True)
    if session.job.target.sampler.temperature is not None:
        yield RequestGroup("at the default temperature", 8, requests(stream))
    yield RequestGroup("with top_p 0.6", 4, requests(stream, 24, temperature=1.2, top_p=0.6))
    if session.engine.kind != "ollama":  # its chat route does not take these
        yield RequestGroup("with top_k 3", 3, requests(stream, 24, temperature=1.2, top_k=3))
        yield RequestGroup("with min_p 0.2", 3, requests(stream, 24, temperature=1.2, min_p=0.2))


def _sample(session: Session, auditor: Auditor, group: RequestGroup) -> None:
    for first in range(1, _MOST_ROUNDS * group.replies, group.replies):
        numbers = range(first, first + group.replies)
        auditor.add(session.transcripts({f"reply {number} {group.name}": group.request() for number in numbers}))
        if not auditor.needs_more(concludes=group.concludes):
            return


def _fault(session: Session, auditor: Auditor, name: str) -> NamedFault:
    """Once greedy replies have passed, a fault that has no other name is the sampler's."""
    fault = auditor.fault()
    cause = replace(fault.cause, where=fault.cause.where or f"sampling {name}")
    if cause.cause == "unfaithful" and session.passed:
        cause = replace(
            cause, cause="sampler", summary="tokens are not drawn with the chances that the model gives them"
        )
    if shown := sampler_of(session.engine.served.sampler).penalties:
        cause = replace(cause, evidence=f"{cause.evidence}. The server shows the settings {shown}")
    return replace(fault, cause=cause)


def check_model_by_text(session: Session) -> StageOutcome:
    """Judge greedy replies, to prompts without a template if the server takes those."""
    own = read_suite(session.job.goldens_from or session.job.workspace, session.job.row).get(USER_CASE, [])
    auditor = session.auditor(rivals={name: each for name, each in RIVALS.items() if each.constant})
    listing = session.logprobs and ({"logprobs": 5} if session.has_completions else session.logprobs)
    listing = listing if not (session.job.target.text_only and session.has_completions) else {}
    greedy = {"temperature": 0, "max_tokens": 32} | (listing or session.stream)

    def of_text(text: str) -> Body:
        return {"prompt": text} if session.has_completions else session.asking([says("user", text)])

    def request() -> Body:
        return of_text(drawn_text(session.draw, session.draw.randrange(1000)).rstrip()) | greedy

    with step("judging greedy replies by their text"):
        bodies = [
            {"messages": each.messages} if each.messages else of_text(each.text or "")
            for each in own
            if (each.messages or each.text) and not image_urls(each.messages)
        ]
        auditor.add(session.transcripts({f"prompt {at}": body | greedy for at, body in enumerate(bodies)}))
        _sample(session, auditor, RequestGroup("at temperature 0", _GREEDY_REPLIES, request, concludes=True))
    return session.outcome(auditor)
