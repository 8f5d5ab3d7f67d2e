"""Transcripts are scored and weighed a chunk at a time, so that memory does not grow with their number."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

from msgspec import structs

from parity.engines.transcripts.spelling import LeftOut
from parity.engines.transcripts.transcript import Transcript
from parity.explain.replies.fitting import fit_sampler
from parity.explain.replies.judged import JudgedReply
from parity.explain.replies.naming import NamedFault, name_fault, name_wrong_prompt
from parity.judge.replies.doubts import Repeats
from parity.judge.replies.evidence import ReplyEvidence
from parity.judge.replies.scored import ScoredReply
from parity.reference.transcripts.scorer import Scorer, TokenizedReply
from parity.reference.transcripts.suspects import RIVALS, Suspect
from parity.store.host.words import count, listed
from parity.store.records.judgement import CaughtFault, Exhibit, Stage
from parity.store.records.sampler import Sampler

_CHUNK_TOKENS = 8192
_SAMPLE_TOKENS = 4096
"""So many tokens are kept to name a cause by: the latest, or those around the point of failure."""
_MOST_WORST, _MOST_EXHIBITS, _MOST_PIECES, _SHOWN_PROMPT = 8, 12, 2048, 300
_RIVAL_TOKENS, _RIVAL_SHARE, _RIVAL_TURN = 1024, 0.15, 512
"""Faults that take a pass of their own get so many tokens and this share of the rest, in turns, until ruled out."""
_PROMISING, _SUSPICIOUS, _RULED_OUT = 1, 3, -math.log(100)
"""Levels of evidence, in nats."""
_REPEATS = "they repeat what an earlier reply had after the same prompt"
_AFTER_NO_TEXT = "they come after bytes that are no text"
_UNKNOWN = "their temperature is not known"


class Auditor:
    """Judges replies as they come. A correct engine fails with at most the given `chance`, however many there are."""

    def __init__(
        self, scorer: Scorer, chance: float, declared: Sampler, rivals: Mapping[str, Suspect] = RIVALS
    ) -> None:
        self.scorer, self._declared, self._rivals = scorer, declared, rivals
        self.evidence = ReplyEvidence(chance, list(rivals))
        self.left_out = Counter[str]()
        """Tokens, by the reason."""
        self.replies_left_out = Counter[str]()
        self.corrupted = self.wrong_prompts = 0
        self.worst: list[JudgedReply] = []
        self.wrongly_prompted: list[JudgedReply] = []
        self.sample: deque[JudgedReply] = deque()
        self._unknown: list[ScoredReply] = []
        self._repeats = Repeats()
        self._tokens_for_rivals: float = _RIVAL_TOKENS
        self._spent = Counter[str]()
        self._sampled_tokens = self._since_failure = 0

    @property
    def has_failed(self) -> bool:
        return self.evidence.has_failed or self.wrong_prompts > 0

    def needs_more(self, *, concludes: bool) -> bool:
        """Return whether the evidence is suspicious, or too slight for an auditor that `concludes` to pass on."""
        is_short = concludes and self.evidence.tokens_to_conclude() != 0
        return not self.has_failed and (is_short or self.evidence.now > _SUSPICIOUS)

    def judge(self, transcripts: Iterable[Transcript]) -> Iterator[JudgedReply]:
        """Yield each reply that can be judged, once it has been."""
        chunk: list[TokenizedReply] = []
        for transcript in transcripts:
            try:
                chunk.append(self.scorer.tokenized(transcript, self._declared))
            except LeftOut as reason:
                self.replies_left_out[str(reason)] += 1
                self.left_out[str(reason)] += self._tokens_of(transcript)
            if len(chunk) >= 128 or sum(each.cost + 2 * len(each) for each in chunk) >= _CHUNK_TOKENS:
                yield from self._judged(chunk)
                chunk = []
        yield from self._judged(chunk)

    def add(self, transcripts: Iterable[Transcript]) -> None:
        deque(self.judge(transcripts), maxlen=0)

    def _tokens_of(self, transcript: Transcript) -> int:
        return transcript.count or math.ceil(len(transcript.text + transcript.reasoning) / 4)

    def _judged(self, chunk: list[TokenizedReply]) -> Iterator[JudgedReply]:
        self._tokens_for_rivals += _RIVAL_SHARE * sum(each.cost for each in chunk)
        for reply, scored in zip(chunk, self.scorer.scored(chunk) if chunk else (), strict=True):
            if reply.prompt.images_digest:
                from parity.explain.images.trials import likeliest_reading  # it needs Pillow

                reply, scored = likeliest_reading(self.scorer, reply, scored)
            scored = self._with_repeats(reply, scored)
            rivals = {
                name: self.scorer.chances_under(self._rivals[name], reply, scored) for name in self._worth_trying(reply)
            }
            judged = JudgedReply(reply, self.evidence.add(scored, rivals))
            self._keep(judged)
            yield judged

    def _with_repeats(self, reply: TokenizedReply, scored: ScoredReply) -> ScoredReply:
        """Mark the tokens that are no new sample, and count all that are left out."""
        repeated = self._repeats.of_context(scored, reply.prompt.images_digest)
        reason, seed = _REPEATS, reply.transcript.seed
        if seed is not None and not scored.is_greedy and self._repeats.of_seed(seed) and not repeated.all():
            repeated[:], reason = True, "their requests share a seed, so they are not independent"
        if scored.sampler.temperature is None:
            repeated[:], reason = True, _UNKNOWN
        self.left_out[reason] += int((repeated & scored.judged).sum())
        self.left_out["their text can be spelt with other tokens"] += int((~scored.judged).sum())
        if not reply.spelling.is_whole:
            reason = _AFTER_NO_TEXT if reply.spelling.breaks_off else "their tokens are not shown"
            self.left_out[reason] += max(self._tokens_of(reply.transcript) - len(reply), 0)
        return replace(scored, repeated=repeated)

    def _worth_trying(self, reply: TokenizedReply) -> Iterator[str]:
        """Log-probabilities show any of these faults by themselves."""
        if any(reply.spelling.candidates) or reply.sampler.temperature is None or self.has_failed:
            return
        totals = {name: self.evidence.totals[name, 0.0] for name in self._rivals}
        undecided = [name for name, total in totals.items() if _RULED_OUT < total <= _PROMISING]
        undecided.sort(key=lambda name: self._spent[name] // _RIVAL_TURN)
        has_room = self._spent.total() + reply.cost <= self._tokens_for_rivals

        def applying(names: Iterable[str]) -> Iterator[str]:
            return (name for name in names if self.scorer.applies(self._rivals[name], reply))

        promising = (name for name, total in totals.items() if total > _PROMISING)
        for name in [*applying(promising), *islice(applying(undecided), has_room)]:
            self._spent[name] += reply.cost
            yield name

    def _keep(self, judged: JudgedReply) -> None:
        self.corrupted += judged.weighed.is_corrupted
        if judged.has_wrong_prompt:
            self.wrong_prompts += 1
            self.wrongly_prompted += [judged] * (len(self.wrongly_prompted) < _MOST_WORST)
        self.worst = sorted([*self.worst, judged], key=lambda each: -each.weighed.evidence)[:_MOST_WORST]
        if judged.scored.sampler.temperature is None:
            self._unknown += [judged.scored] * (self.left_out[_UNKNOWN] - len(judged.reply) < _SAMPLE_TOKENS)
        if self._since_failure < _SAMPLE_TOKENS // 2 or self._sampled_tokens < _SAMPLE_TOKENS:
            self._since_failure += len(judged.reply) * self.evidence.has_failed
            self.sample.append(judged)
            self._sampled_tokens += len(judged.reply)
            while self._sampled_tokens - len(self.sample[0].reply) > _SAMPLE_TOKENS:
                self._sampled_tokens -= len(self.sample.popleft().reply)

    def fault(self) -> NamedFault:
        """Name the cause of a failure."""
        wrong = self.wrongly_prompted or [each for each in self.worst if each.weighed.evidence > _PROMISING]
        if not (wrong and all(each.reply.prompt.images_digest for each in wrong)):
            return self._fault_of_text()
        from parity.explain.images.naming import name_either_fault

        return name_either_fault(self.scorer, [*self.sample, *wrong], self._fault_of_text)

    def _fault_of_text(self) -> NamedFault:
        if self.wrongly_prompted:
            return NamedFault(name_wrong_prompt(self.scorer, self.wrongly_prompted))
        favoured = [each for name, each in self._rivals.items() if self.evidence.totals[name, 0.0] > _PROMISING]
        rare = [
            each for each in self.worst if each.weighed.is_corrupted and all(each is not one for one in self.sample)
        ]
        return name_fault(self.scorer, [*self.sample, *rare], favoured)

    def stage(self, fault: NamedFault | None = None) -> Stage:
        """Return the result so far. A failure is named here unless it comes with its `fault`."""
        evidence, left_out = self.evidence, +self.left_out
        figures = {"replies": evidence.replies, "tokens": evidence.tokens, "left_out": dict(left_out)}
        summary = f"{count(evidence.tokens, 'token')} of {count(evidence.replies, 'reply', 'replies')} judged"
        in_part = (reason for reason in left_out if reason not in self.replies_left_out)
        notes = self.skipped() + [f"left out {count(left_out[reason], 'token')}: {reason}" for reason in in_part]
        stage = Stage("pass", summary, [], notes, [], figures, self._exhibits(), evidence.curve)
        if self.has_failed or fault:
            places = dict.fromkeys(each.reply.transcript.where for each in self.worst if each.weighed.impossible)
            if places:
                notes.append(f"tokens that the model could not have written are in {listed(list(places))}")
            fault = fault or self.fault()
            return structs.replace(stage, verdict="fail", causes=[fault.cause], pictures=list(fault.pictures))
        if reason := self._why_inconclusive():
            return structs.replace(stage, verdict="not-run", summary=reason)
        notes += filter(None, [evidence.sharper()])
        ruled_out = [
            CaughtFault(each.cause, name)
            for name, each in self._rivals.items()
            if evidence.totals[name, 0.0] <= _RULED_OUT
        ]
        return structs.replace(stage, would_catch=evidence.would_catch() + ruled_out)

    def skipped(self) -> list[str]:
        """Say which replies were left out whole."""
        lines = []
        for reason, replies in self.replies_left_out.items():
            tokens = f"{count(self.left_out[reason], 'token')} of " if self.left_out[reason] else ""
            lines.append(f"left out {tokens}{count(replies, 'reply', 'replies')}: {reason}")
        return lines

    def _why_inconclusive(self) -> str | None:
        tokens, more = self.evidence.tokens, self.evidence.tokens_to_conclude()
        if self._unknown:
            fitted = fit_sampler(self._unknown).of(self._unknown[0].sampler)
            options = " ".join(f"--sampler {each}" for each in str(fitted).split(", "))
            return f"some requests name no temperature. If these were meant, which fit best, pass {options}"
        skipped = self.left_out.total() - self.left_out[_REPEATS] - self.left_out[_AFTER_NO_TEXT]
        if not tokens or skipped > tokens:
            return f"only {tokens:,} of {count(tokens + skipped, 'token')} could be judged"
        if more is None:
            return "with these settings, even a gross fault would not have shown"
        return f"{count(tokens, 'token')} are too few: a verdict takes about {more:,} more" if more else None

    def _exhibits(self) -> list[Exhibit]:
        shown = self.wrongly_prompted[:2] + self.worst + list(self.sample)
        return [self._exhibit(each) for each in {id(each): each for each in shown}.values()][:_MOST_EXHIBITS]

    def _exhibit(self, judged: JudgedReply) -> Exhibit:
        scored, prompt = judged.scored, judged.reply.prompt.text
        pieces = [text or "" for _, text in self.scorer.reference.with_texts(scored.ids[:_MOST_PIECES])]
        surprise = [
            round(nats, 1) if is_judged else None
            for nats, is_judged in zip(judged.weighed.surprise.tolist(), scored.judged, strict=True)
        ]
        prompt = prompt if len(prompt) <= _SHOWN_PROMPT else f"...{prompt[-_SHOWN_PROMPT:]}"
        return Exhibit(
            judged.reply.transcript.where, prompt, pieces, surprise[:_MOST_PIECES], judged.weighed.impossible
        )
