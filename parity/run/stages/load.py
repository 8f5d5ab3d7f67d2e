"""The stage `load`, and its long form, the soak. All is sent before any is scored, so that scoring thins no load."""

import json
import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice, takewhile
from typing import IO, Any

from msgspec import structs

from parity.engines.transcripts.client import ChatCall, Exchange, Visit, served_transcript
from parity.engines.transcripts.transcript import Transcript
from parity.errors import BadInput, EngineFailure
from parity.explain.replies.reproducer import ScriptPlan
from parity.run.stages.auditor import Auditor
from parity.run.stages.resending import SentRequest
from parity.run.stages.session import Session, StageOutcome
from parity.run.stages.traffic import Traffic
from parity.run.stages.trigger import Trigger
from parity.store.host.console import note, step
from parity.store.host.words import count, listed, quoted
from parity.store.records.judgement import CaughtFault, Cause, Stage

BURST, _MOST_BURSTS = 24, 4
_MOST_REFUSED = 0.1


def check_load(session: Session) -> StageOutcome:
    return LoadRun(session, BURST, is_burst=True).outcome()


def soak(session: Session) -> StageOutcome:
    wanted = session.job.target.soak
    return LoadRun(session, wanted.requests if wanted else math.inf, is_burst=False).outcome()


class LoadRun:
    def __init__(self, session: Session, requests: float, *, is_burst: bool) -> None:
        self._session, self._requests, self._is_burst = session, requests, is_burst
        self._options = session.job.options.stages
        self._traffic = Traffic(session, is_burst=is_burst)
        self._counts = Counter[str]()
        self._notes: list[str] = []

    def outcome(self) -> StageOutcome:
        auditor = self._session.auditor()
        with self._spool() as spool:
            for _ in range(_MOST_BURSTS if self._is_burst else 1):
                scored = self._counts["requests"]
                try:
                    self._send(spool)
                except EngineFailure as failure:
                    return self._death(failure)
                self._score(auditor, islice(self._sent(spool), scored, None))
                if auditor.has_failed:
                    return self._failure(auditor, spool)
                if not auditor.needs_more(concludes=True):
                    break
                self._requests += BURST
        return StageOutcome(self._without_fault(auditor))

    @contextmanager
    def _spool(self) -> Iterator[IO[str]]:
        path = None if self._is_burst else self._options.transcripts
        try:
            with path.open("w+", encoding="utf-8") if path else tempfile.TemporaryFile("w+", encoding="utf-8") as file:
                yield file
        except OSError as error:
            raise BadInput(f"cannot write the transcripts{f' to {path}' if path else ''}: {error.strerror}.") from None

    @contextmanager
    def _until_interrupted(self, then: str) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if not self._options.ends_on_interrupt:
                raise
            note(f"interrupted: {then}")
            self._notes.append(f"interrupted: {then}")

    def _send(self, spool: IO[str]) -> None:
        minutes, counts = None if self._is_burst else self._options.minutes, self._counts
        started = time.monotonic()

        def has_room(_: object = None) -> bool:
            return counts["started"] < self._requests and time.monotonic() - started < 60 * (minutes or math.inf)

        def limited(visit: Visit) -> Visit:
            with suppress(StopIteration):
                call = next(visit)
                while has_room():
                    counts["started"] += 1
                    call = visit.send((yield call))

        def done(exchange: Exchange) -> None:
            counts["requests"] += 1
            counts["refused"] += exchange.is_refused
            sending.done = counts["requests"]
            times = {"sent": round(exchange.sent - started, 4), "ended": round(exchange.ended - started, 4)}
            record = {"request": exchange.call.body, "response": exchange.response, **times}
            spool.write(json.dumps(record | {"cancel_after": exchange.call.cancel_after}) + "\n")

        self._session.client.most_in_flight = 0
        with (
            self._until_interrupted("no more requests are sent, and those so far are judged"),
            step("sending requests", None if minutes else int(self._requests)) as sending,
        ):
            self._session.client.play(map(limited, takewhile(has_room, self._traffic.visits())), done)
        counts["in_flight"] = self._session.client.most_in_flight

    def _sent(self, spool: IO[str]) -> Iterator[SentRequest]:
        spool.seek(0)
        for number, line in enumerate(spool, 1):
            record = json.loads(line)
            call = ChatCall(record["request"], record["cancel_after"])
            transcript = served_transcript(
                call.body, record["response"], f"request {number}", is_cancelled=bool(call.cancel_after)
            )
            yield SentRequest(call, transcript, record["sent"], record["ended"])

    def _score(self, auditor: Auditor, sent: Iterator[SentRequest]) -> None:
        counts = self._counts

        def counted() -> Iterator[Transcript]:
            for call, transcript, *_ in sent:
                counts["cancelled"] += bool(
                    call.cancel_after and not transcript.finish_reason and not transcript.left_out
                )
                for name, shown in (("cached_tokens", transcript.cached), ("drafted_tokens", transcript.drafted)):
                    counts.update({} if shown is None else {name: shown})
                yield transcript

        with (
            self._until_interrupted("the verdict is on the replies that were scored"),
            step("scoring replies", counts["requests"]) as scoring,
        ):
            for judged in auditor.judge(counted()):
                scoring.done += 1
                counts["judged"] += bool(judged.scored.judged.any())
                counts["longest_context"] = max(counts["longest_context"], judged.reply.cost)

    def _figures(self, corrupted: int, bound: float | None = None) -> dict[str, Any]:
        counts = self._counts
        exercised = {
            name: counts.get(name)
            for name in ("in_flight", "cancelled", "cached_tokens", "drafted_tokens", "longest_context")
        }
        return {"requests": counts["requests"], "corrupted": corrupted, "rate_bound": bound, **exercised}

    def _exercised(self) -> str:
        counts = self._counts
        parts = [f"up to {count(counts['in_flight'], 'request')} in flight", f"{counts['cancelled']:,} cancelled"]
        for kind in ("cached", "drafted"):
            shown = counts.get(f"{kind}_tokens")
            parts.append(f"no count of {kind} tokens" if shown is None else f"{shown:,} {kind} tokens")
        return f"exercised: {', '.join(parts)}, and a context of up to {counts['longest_context']:,} tokens"

    def _without_fault(self, auditor: Auditor) -> Stage:
        counts, stage = self._counts, auditor.stage()
        notes = [self._exercised(), *self._notes, *(each for each in stage.notes if each.startswith("left out"))]
        if counts.get("cached_tokens") == 0:
            notes.append("no request hit the server's cache, so that was not tested")
        if counts["refused"] > _MOST_REFUSED * counts["requests"]:
            stage = structs.replace(
                stage,
                verdict="not-run",
                summary=f"the server refused {counts['refused']:,} of {counts['requests']:,} requests",
            )
        if stage.verdict != "pass":
            return structs.replace(stage, notes=notes, would_catch=[], figures=stage.figures | self._figures(0))
        bound = 1 - 0.05 ** (1 / counts["judged"])
        rate = (
            f"under {math.ceil(10_000 * bound) / 10:g} corrupted replies in 1,000"
            if bound > 1e-4
            else f"under 1 corrupted reply in {int(1 / bound):,}"
        )
        gap = auditor.evidence.gap_that_fails(auditor.worst[0].scored.rounding)
        caught = CaughtFault(
            "corrupted",
            f"a corrupted reply, which has a token or log-probabilities {gap:.2g} nats beyond what its sampler allows",
            gap,
        )
        summary = f"{stage.summary}: {rate}, with 95% confidence"
        return structs.replace(
            stage, summary=summary, notes=notes, would_catch=[caught], figures=stage.figures | self._figures(0, bound)
        )

    def _failure(self, auditor: Auditor, spool: IO[str]) -> StageOutcome:
        session, corrupted = self._session, max(auditor.corrupted, auditor.wrong_prompts, 1)
        # Where no single reply stands out, the fault is more likely one that every reply has a little of.
        outcome = None if auditor.corrupted and not auditor.wrong_prompts else session.outcome(auditor)
        with self._until_interrupted("the trigger was not found"):
            if not outcome or outcome.stage.causes[0].cause == "unfaithful":
                outcome = Trigger(session, self._traffic, auditor, lambda: self._sent(spool)).outcome() or outcome
        outcome = outcome or session.outcome(auditor)
        summary = f"{corrupted:,} of {self._counts['judged']:,} replies are corrupted"
        if not (auditor.corrupted or auditor.wrong_prompts):
            summary = f"{self._counts['judged']:,} replies fail together, although none does by itself"
        stage, notes = outcome.stage, [self._exercised(), *self._notes, *outcome.stage.notes]
        return replace(
            outcome,
            stage=structs.replace(
                stage, summary=summary, notes=notes, figures=stage.figures | self._figures(corrupted)
            ),
        )

    def _death(self, failure: EngineFailure) -> StageOutcome:
        calls = list(self._session.client.in_flight.values())
        asked = [
            call.body["messages"][-1]["content"] if "messages" in call.body else call.body["prompt"][-80:]
            for call in calls
        ]
        evidence = f"after {count(self._counts['requests'], 'request')}, with {len(calls)} in flight: "
        evidence += listed([quoted(each) for each in asked], 16)
        self._counts["in_flight"] = self._session.client.most_in_flight
        stage = Stage(
            "fail", "the server failed under load", [Cause("unknown", str(failure), evidence)], figures=self._figures(0)
        )
        return StageOutcome(
            stage, lambda: [ScriptPlan([(call, {}) for call in calls], len(calls), rounds=20, is_fatal=True)]
        )
