"""What an engine is asked and what it produced. A trace holds no verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from parity.store.records.judgement import Problem
from parity.store.records.oracle import Floats, Ints
from parity.store.records.receipt import Receipt, StoredOutput, UncommittedRun, Unknown
from parity.store.records.scores import Scores

NO_TOKEN = -1
Candidates = Sequence[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt for an engine to decode."""

    ids: list[int]
    max_new_tokens: int
    index: int = 0
    """The prompt's place among those that the target runs."""
    path: list[int] | None = None
    """Tokens to feed in place of the engine's own choices. Only an engine that `steers` is given one."""
    shares_prefix: bool = False
    """The request is meant to hit a server's prefix cache, which every other request avoids."""


@dataclass(slots=True)
class Output:
    """The token chosen at each position, and the candidates there: best first, padded with NO_TOKEN."""

    ids: list[int]
    top_ids: Ints
    top_logprobs: Floats
    restarts: list[int] = field(default_factory=list)
    """Positions at which the engine was prompted again, so that a prefill produced them."""
    unknown: Unknown | None = None
    """Why the next token is not known. The positions from there on are not judged."""
    stopped: bool = False
    """A server chose to stop on the last token, which is not among the model's end tokens."""
    wrong_prompt: str | None = None
    """How the prompt that the engine ran differs from the request's, if it does."""

    @classmethod
    def of(cls, ids: Sequence[int], logprobs: Sequence[Candidates] = (), top_k: int = 0) -> Self:
        """Return an output from its IDs and, for each position, a list of (ID, log-probability) of any length."""
        top_ids = np.full((len(ids), top_k), NO_TOKEN, np.int32)
        top_logprobs = np.zeros((len(ids), top_k), np.float32)
        for position, candidates in enumerate(logprobs[: len(ids)]):
            # NaN sorts first, so that cutting to k cannot hide it.
            best = sorted(candidates, key=lambda pair: (pair[1] == pair[1], -pair[1]))
            first = dict(reversed(best))  # a token that is listed again is no further candidate
            best = [(token, first[token]) for token in dict.fromkeys(token for token, _ in best)][:top_k]
            top_ids[position, : len(best)] = [token for token, _ in best]
            with np.errstate(over="ignore"):
                top_logprobs[position, : len(best)] = [logprob for _, logprob in best]
        return cls(list(ids), top_ids, top_logprobs)

    def head(self, length: int) -> "Output":
        """Return the first `length` positions."""
        if length >= len(self.ids):
            return self
        return Output(self.ids[:length], self.top_ids[:length], self.top_logprobs[:length], self.restarts)

    def then(self, more: "Output") -> "Output":
        """Return this output followed by the answer to a further prompt."""
        return Output(
            self.ids + more.ids,
            np.concatenate([self.top_ids, more.top_ids]),
            np.concatenate([self.top_logprobs, more.top_logprobs]),
            [*self.restarts, len(self.ids)] if more.ids else self.restarts,
            more.unknown,
        )

    def stored(self, index: int) -> StoredOutput:
        top_ids, top_logprobs = self.top_ids.astype("<i4").tobytes(), self.top_logprobs.astype("<f4").tobytes()
        return StoredOutput(index, self.ids, self.top_ids.shape[1], top_ids, top_logprobs, self.restarts, self.unknown)

    @classmethod
    def restored(cls, stored: StoredOutput) -> Self:
        shape = (len(stored.ids), stored.top_k)
        top_ids, top_logprobs = np.frombuffer(stored.top_ids, "<i4"), np.frombuffer(stored.top_logprobs, "<f4")
        return cls(stored.ids, top_ids.reshape(shape), top_logprobs.reshape(shape), stored.restarts, stored.unknown)


@dataclass(slots=True)
class Trace:
    """Outputs along a golden's prefixes, by the prompt's index in the golden."""

    asked: list[int]
    outputs: dict[int, Output] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    """What a reader should know about how the engine answered."""
    refusal: str | None = None
    """Why a server refused some requests after it had answered others, and which setting to change."""
    texts: dict[int, list[int]] = field(default_factory=dict)
    """All that the engine wrote for each prompt, where the reference is to score that."""
    scores: Scores | None = None
    speculative: bool = False
    """The engine drafted tokens, for which it need give no log-probabilities."""

    @classmethod
    def restored(cls, run: Receipt | UncommittedRun) -> Self:
        """Return the outputs and the scores that a run has stored."""
        outputs = {stored.index: Output.restored(stored) for stored in run.outputs}
        return cls(sorted(outputs), outputs, scores=Scores.restored(run.scores) if run.scores else None)
