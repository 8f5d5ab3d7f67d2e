"""Whether a reply's text is that of its tokens, whole and streamed, and whether it ends where and why it should."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from parity.engines.transcripts.client import ChatCall
from parity.engines.transcripts.spelling import LeftOut
from parity.engines.transcripts.transcript import Body, Transcript
from parity.explain.replies.reproducer import ScriptPlan, greedy_step
from parity.run.stages.session import Session, StageOutcome, says
from parity.store.host.words import quoted
from parity.store.records.judgement import Cause, Stage

_LOST = "\ufffd"
_ECHOES = ("🦜🎉🦜 鱻齉 🎉 done", "Wait , it 's   two . Isn 't it ?\n\n  - yes", "🙂 🙂 🙂 🙂 🙂 🙂 🙂 🙂")
_TOKENS, _STOP_LENGTH = 20, 8
_NEVER_WRITTEN = "\u2042"


class TextFault(NamedTuple):
    cause: Cause
    reply: Transcript
    expected: Body
    """For some keys of the script's reply, the values that would have been right."""


class TextChecks:
    def __init__(self, session: Session) -> None:
        self._session, self._vocabulary = session, session.scorer.vocabulary
        self.transcripts: list[Transcript] = []
        """The replies that were asked for here. Their tokens have yet to be judged."""
        self.would_catch: list[str] = []
        self.notes: list[str] = []

    def first_fault(self, replies: list[Transcript]) -> StageOutcome | None:
        """Look at some greedy replies, and ask for more."""
        found = next(self._faults([each for each in replies if not each.left_out]), None)
        if not found:
            return None
        cause, transcript, expected = found
        call = ChatCall(transcript.request)

        def plans() -> Iterator[ScriptPlan]:
            yield ScriptPlan([greedy_step(self._session.scorer, call)])
            yield ScriptPlan([(call, {"expect": expected})])

        return StageOutcome(Stage("fail", f"found in {transcript.where}", [cause]), plans)

    def _faults(self, replies: list[Transcript]) -> Iterator[TextFault]:
        for reply in replies:
            yield from self._against_tokens(reply)
        wholes = self._ask({f"an echo of {quoted(text)}": self._echo(text) for text in _ECHOES})
        richest = max(replies, key=lambda each: len({*each.text.partition(_LOST)[0]}))
        wholes += self._ask({richest.where: _whole(richest.request)})
        for whole in wholes:
            yield from self._against_tokens(whole)
        if self._session.stream:
            yield from self._streams(wholes)
        else:
            self.notes.append("the server does not stream")
        yield from self._stop_strings(wholes[-1])
        by_ending = {
            each.finish_reason: each for each in replies + wholes if each.text.strip() and _LOST not in each.text
        }
        for base in by_ending.values():
            yield from self._held_back(base)

    def _ask(self, requests: dict[str, Body]) -> list[Transcript]:
        found, known = self._session.transcripts(requests), {each.text for each in self.transcripts}
        self.transcripts += [each for each in found if each.text not in known]
        return found

    def _echo(self, text: str) -> Body:
        """Even a small model repeats what it has already said twice."""
        turns = [says("user", f"Repeat this: {text}"), says("assistant", text)]
        return {
            "messages": [*turns, *turns, turns[0]],
            "temperature": 0,
            "max_tokens": _TOKENS,
        } | self._session.logprobs

    def _ids(self, reply: Transcript) -> list[int] | None:
        """Return all of a reply's tokens, if the server lists them."""
        try:
            spelling = self._session.scorer.tokenized(reply, reply.sampler).spelling
        except LeftOut:
            return None
        is_listed = (reply.listed or reply.ids) and not (spelling.is_guessed or reply.reasoning or reply.calls_tools)
        return spelling.ids if is_listed and reply.count == len(spelling.ids) else None

    def _against_tokens(self, reply: Transcript) -> Iterator[TextFault]:
        scorer, vocabulary, ids = self._session.scorer, self._vocabulary, self._ids(reply)
        ends = scorer.reference.job.eos_ids
        for summary, evidence, expected in self._wrong_ends(reply, ids):
            yield TextFault(Cause("stopping", summary, evidence, reply.where), reply, expected)
        for marker in filter(None, (vocabulary.decoded([token]) for token in ends)):
            if reply.finish_reason == "stop" and reply.text.endswith(marker):
                yield _wrong_text("the end token shows in the text", reply, reply.text.removesuffix(marker), "not")
        if not ids:
            return
        # Servers differ in whether they show special tokens, and in what they make of bytes that are no text.
        texts = [
            vocabulary.decoded([token for token in ids if token not in hidden])
            for hidden in (ends, scorer.ends, list(filter(vocabulary.is_special, ids)))
        ]
        if not any(_is_same_text(reply.text, text) for text in texts):
            kind = "streamed text" if reply.pieces else "text"
            yield _wrong_text(f"the {kind} is not that of the tokens", reply, texts[0], "the tokens spell")

    def _wrong_ends(self, reply: Transcript, ids: list[int] | None) -> Iterator[tuple[str, str, Body]]:
        """Yield a summary, the evidence and the script's keys for each way in which a reply ends wrongly."""
        scorer, most = self._session.scorer, reply.most_tokens or 0
        tokens = f"it has {reply.count} of at most {most} tokens"
        if (reply.count or 0) > most:
            yield "max_tokens is exceeded", tokens, {"completion_tokens": list(range(most + 1))}
        if reply.finish_reason == "length" and (reply.count or most) < most:
            yield "a reply ends early, as if it were too long", tokens, {"finish_reason": ["stop"]}
        if not ids:
            return
        if set(ids[:-1]) & set(scorer.reference.job.eos_ids):
            yield "a reply goes on after its end token", f"it is {quoted(reply.text)}", {"finish_reason": ["stop"]}
        due = "stop" if ids[-1] in scorer.ends else "length"
        # An end token may be the last that is allowed, and a server need not list it.
        is_either = len(ids) == most if due == "stop" else len(ids) < most
        if reply.finish_reason != due and not is_either:
            evidence = f"it is {quoted(str(reply.finish_reason))}, and not {quoted(due)}"
            yield "finish_reason does not agree with the tokens", evidence, {"finish_reason": [due]}

    def _streams(self, wholes: list[Transcript]) -> Iterator[TextFault]:
        """A stream may leave the whole reply at a near tie, so only a difference that no token makes is named here."""
        session = self._session
        bare = {f"{each.where}, streamed": _without_logprobs(each.request) | session.stream for each in wholes}
        met_split = False
        if session.logprobs:
            yield from self._against_tokens(
                *self._ask({f"{wholes[0].where}, streamed with log-probabilities": wholes[0].request | session.stream})
            )
        for whole, stream in zip(wholes, self._ask(bare), strict=True):
            if whole.left_out or stream.left_out:
                continue
            same = os.path.commonprefix([whole.text, stream.text])  # noqa: RUF071
            met_split |= any(
                len(self._vocabulary.ids_of(letter)) > 1 for letter in same if not letter.isascii() and letter != _LOST
            )
            if not _is_same_text(stream.text, whole.text) and not self._may_be_a_tie(whole, stream):
                yield _wrong_text(
                    "a stream does not join to the whole reply", stream, whole.text, "the whole reply has"
                )
        self.would_catch.append("a stream that loses text" + " or splits a character" * met_split)
        self.notes += ["no reply had a character of several tokens, so streaming one was not tried"] * (not met_split)

    def _may_be_a_tie(self, whole: Transcript, stream: Transcript) -> bool:
        """Return whether the stream took a token that rounding allows in place of one of the whole reply's."""
        scorer, streamed = self._session.scorer, stream.text.encode(errors="replace").lstrip()
        for judged in self._session.auditor().judge([whole]):
            scored = judged.scored
            if judged.weighed.impossible:
                return True  # the whole reply is wrong itself, which is not the stream's fault
            is_near = scored.logits[:, :1] - scored.logits[:, : scored.top_ids.shape[1]] < scored.rounding.firm[:, None]
            for at, own in enumerate(scored.ids[: len(scored.ids) - judged.reply.spelling.breaks_off]):
                before = self._vocabulary.joined(scored.ids[:at])
                if not streamed.startswith(before.lstrip()):
                    return False
                if not scored.judged[at]:
                    return True
                for token in set(scored.top_ids[at][is_near[at]].tolist()) - {own}:
                    text = before + (b"" if token in scorer.ends else self._vocabulary.joined([token]))
                    if streamed.strip() == text.strip() or (
                        token not in scorer.ends and streamed.startswith(text.lstrip())
                    ):
                        return True
            return not judged.reply.spelling.is_whole
        return True

    def _stop_strings(self, base: Transcript) -> Iterator[TextFault]:
        """Stop on a text that begins inside a token and spans several."""
        text = base.text
        starts = range(1, len(text.partition(_LOST)[0]) - _STOP_LENGTH)
        places = [at for at in starts if text.find(text[at : at + _STOP_LENGTH]) == at and text[:at].strip()]
        at = max(places, key=lambda at: (text[at - 1 : at + 1].isalpha(), -abs(at - len(text) // 2)), default=None)
        if at is None:
            self.notes.append("no reply had enough text to try a stop string on")
            return
        stop, due = text[at : at + _STOP_LENGTH], text[:at]
        for reply in self._with_stop(base, stop):
            leaks = reply.text.startswith(due) and reply.text != due and stop.startswith(reply.text[at:])
            if stop in reply.text or (leaks and reply.finish_reason == "stop"):
                evidence = f"the reply is {quoted(reply.text)}"
                cause = Cause("stopping", "a stop string does not end the text", evidence, reply.where)
                yield TextFault(cause, reply, {"text": [due]})
            if reply.text == due and reply.finish_reason != "stop":
                evidence = f"it is {quoted(str(reply.finish_reason))}"
                cause = Cause("stopping", "finish_reason does not show a stop string", evidence, reply.where)
                yield TextFault(cause, reply, {"finish_reason": ["stop"]})
            if _is_cut(reply.text, due) and self._would_go_on(reply):
                yield _lost_text(reply, due)
            self.would_catch.append("a stop string that is missed or loses text")

    def _held_back(self, base: Transcript) -> Iterator[TextFault]:
        """Ask for a stop string that begins as the reply ends, and so never comes."""
        for reply in self._with_stop(base, base.text[-3:] + _NEVER_WRITTEN):
            if not (_is_cut(reply.text, base.text) and reply.count in (None, base.count)):
                continue
            if self._session.is_llama_cpp and reply.pieces and reply.finish_reason == "length":
                self.notes.append(
                    "as always in llama.cpp, a stream that max_tokens cuts off loses what may begin a stop string"
                )
            else:
                yield _lost_text(reply, base.text)

    def _with_stop(self, base: Transcript, stop: str) -> list[Transcript]:
        """Ask for a reply again with a stop string, whole and streamed."""
        request = _whole(_without_logprobs(base.request)) | {"stop": [stop]}
        forms = {
            f"the stop string {quoted(stop)}{', streamed' * bool(fields)}": request | fields
            for fields in ({}, self._session.stream)
        }
        replies = self._session.transcripts(forms)
        self.notes += [f"{each.where} was not tried: {each.left_out}" for each in replies if each.left_out]
        return [each for each in replies if not each.left_out]

    def _would_go_on(self, reply: Transcript) -> bool:
        """Return whether the model could not have ended a reply by itself where its text ends."""
        ended = Transcript(
            where=reply.where, request=reply.request | {"stop": None}, text=reply.text, finish_reason="stop"
        )
        return any(each.weighed.surprise[-1] > 7 for each in self._session.auditor().judge([ended]))


def _wrong_text(summary: str, reply: Transcript, due: str, source: str) -> TextFault:
    """`source` says where the text that is due comes from."""
    at = len(os.path.commonprefix([reply.text, due]))  # noqa: RUF071
    where = f"after {quoted(due[max(at - 24, 0) : at])}" if at else "at its start"
    evidence = f"{where} the reply has {quoted(reply.text[at : at + 16])}, and {source} {quoted(due[at : at + 16])}"
    lost = due[at : at + 1].encode(errors="replace")
    if len(lost) > 1:
        evidence += f", whose first character is the bytes {lost.hex(' ')}"
    return TextFault(Cause("detokenizer", summary, evidence, reply.where), reply, {"text": [due]})


def _lost_text(reply: Transcript, due: str) -> TextFault:
    return _wrong_text("text that is held back for a stop string is lost", reply, due, "without the stop string it has")


def _is_cut(found: str, due: str) -> bool:
    return due.startswith(found) and not _is_same_text(found, due)


def _without_logprobs(request: Body) -> Body:
    return {key: value for key, value in request.items() if key not in ("logprobs", "top_logprobs")}


def _whole(request: Body) -> Body:
    return {key: value for key, value in request.items() if key not in ("stream", "stream_options")}


def _is_same_text(found: str, due: str) -> bool:
    """Servers trim a reply's ends, and each has its own way with bytes that are no text."""
    valid, is_broken, _ = due.partition(_LOST)
    return found.strip().startswith(valid.strip()) if is_broken else found.strip() == due.strip()
