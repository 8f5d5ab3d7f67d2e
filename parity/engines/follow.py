"""The decoding loop, which takes any engine along the prefixes of a golden."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from parity.engines.base import Engine, SetupMistake, raised, with_log
from parity.errors import CannotRun, EngineFailure, ParityError
from parity.judge.sanity import Defect, badly_ended, malformed
from parity.store.host.console import progress
from parity.store.records.changes import first_difference
from parity.store.records.golden import Expected
from parity.store.records.judgement import Problem
from parity.store.records.trace import Output, Request, Trace

SHARED_PREFIX = "shared-prefix"
"""Prompts whose batch label starts with this may use a server's prefix cache."""
_FAILURES_PER_CASE = 3
"""A case has failed with its first bad batch. It is given up after this many, or after one time-out."""
_MOST_EXTRA_END_TOKENS = 3
"""A server that stops on more different tokens than this is not stopping on end tokens."""
_REPROMPT_LENGTH, _SHORTEST_REPROMPT = 1.5, 4
"""A further prompt asks for this multiple of the mean distance between its divergences, and at least so many tokens."""
_DIVERGENCES_PER_ROUND = 8
_PREFILL_PER_TOKEN = 8
"""About this many prompt tokens cost as much as one generated token."""


def follow(
    engine: Engine,
    prompts: Sequence[Expected],
    asked: Iterable[int],
    label: str = "decoding",
    has_failed: Callable[[Trace], bool] = lambda _: False,
) -> Trace:
    """Decode along the golden, prompting again after each divergence. A batch that fails does not stop the others.

    If prompts keep diverging, `has_failed` is asked whether the rest is still worth having.
    """
    return _DecodeLoop(engine, prompts, list(asked), on_path=True).run(label, has_failed)


def free_run(engine: Engine, prompts: Sequence[Expected], asked: Iterable[int], label: str = "decoding") -> Trace:
    """Decode without a golden, so that the engine continues from its own tokens."""
    return _DecodeLoop(engine, prompts, list(asked), on_path=False).run(label, lambda _: False)


def raise_first(problems: Sequence[Problem], context: str = "") -> None:
    """Raise the first problem, for a caller that has no use for an engine with any. `context` begins the message."""
    if problems:
        raise EngineFailure(problems[0].code, context + problems[0].message)


def batches(prompts: Sequence[Expected], asked: Iterable[int], size: int) -> Iterator[list[int]]:
    """Yield batches of prompt indices. Cases never share a batch, so each decodes the same alone as with others."""
    for _, group in groupby(asked, key=lambda index: (prompts[index].case, prompts[index].batch)):
        indices = list(group)
        for start in range(0, len(indices), size):
            yield indices[start : start + size]


class _DecodeLoop:
    def __init__(self, engine: Engine, prompts: Sequence[Expected], asked: list[int], *, on_path: bool) -> None:
        self.engine, self.job, self.prompts, self.on_path = engine, engine.job, prompts, on_path
        self.trace = Trace(asked)
        self.failures: dict[str, list[str]] = defaultdict(list)
        self.divergences: Counter[int] = Counter()
        self.stops: dict[int, tuple[int, int]] = {}
        """The tokens other than end tokens on which a server stopped, each with its first prompt and position."""
        self.continued: set[int] = set()
        """The tokens after which the engine went on."""
        cases = self.job.target.cases
        own = (index for index, prompt in enumerate(prompts) if not cases or prompt.case in cases)
        self.request_indices = {index: place for place, index in enumerate(own)}

    def run(self, label: str, has_failed: Callable[[Trace], bool]) -> Trace:
        planned = list(batches(self.prompts, self.trace.asked, self.job.target.batch_size))
        # Every first answer comes before any second prompt, so that requests arrive in the order of the suite.
        unfinished = [self._decode_batch(batch) for batch in progress(planned, f"{label}: batch")]
        reprompts = self.job.target.reprompts
        most = _DIVERGENCES_PER_ROUND if reprompts is None else reprompts
        while self.engine.resumable and any(unfinished):
            pending = progress(unfinished, f"{label}: prompting again, batch")
            unfinished = [self._prompt_again(batch, most) for batch in pending]
            if reprompts is not None or (any(unfinished) and has_failed(self.trace)):
                break
            most *= 2
        self._report_stops()
        return self.trace

    def _prompt_again(self, batch: list[int], most: int) -> list[int]:
        """Go on with each prompt until it has diverged more than `most` times, and return those that have."""
        waiting = []
        while batch:
            waiting += [index for index in batch if self.divergences[index] > most]
            batch = [index for index in batch if index not in waiting]
            batch = self._decode_batch(batch) if batch else []
        return sorted(waiting)

    def _decode_batch(self, batch: list[int]) -> list[int]:
        """Decode a batch from where each prompt stands, and return the prompts that have positions left."""
        case = self.prompts[batch[0]].case
        if "timeout" in self.failures[case] or len(self.failures[case]) >= _FAILURES_PER_CASE:
            return []
        requests = [self._request(index) for index in batch]
        try:
            outputs = self._decode(requests)
        except SetupMistake as mistake:
            # The other batches still run, so that this cannot hide whatever the engine gets wrong.
            if not (self.trace.outputs or self.trace.problems):
                raise
            self.trace.refusal = self.trace.refusal or str(mistake)
            outputs = [replace(Output.of([], top_k=self.job.top_k), unknown="refused") for _ in requests]
        except EngineFailure as failure:
            if failure.code not in self.failures[case]:
                self.trace.problems.append(Problem(failure.code, str(failure), case))
            self.failures[case].append(failure.code)
            return []
        return [reply[0] for reply in zip(batch, requests, outputs, strict=True) if self._record(*reply)]

    def _decode(self, requests: list[Request]) -> list[Output]:
        try:
            outputs = self.engine.decode(requests)
        except SetupMistake:
            raise
        except CannotRun as error:
            # Once it has run, "could not run" would hide whatever it has got wrong so far.
            if self.trace.outputs or self.trace.problems:
                raise EngineFailure("crash", str(error)) from None
            raise
        except ParityError:
            raise
        except Exception as error:  # another package's engine can raise anything
            raise EngineFailure("crash", f"the engine raised {raised(error)}") from None
        if not isinstance(outputs, list) or not all(isinstance(output, Output) for output in outputs):
            raise EngineFailure("malformed", "the engine's `decode` must return a list of Output")
        if len(outputs) != len(requests):
            message = f"the engine gave {len(outputs)} outputs for {len(requests)} prompts"
            raise EngineFailure("missing-output", with_log(message, self.engine.log()))
        return outputs

    def _request(self, index: int) -> Request:
        prompt, done = self.prompts[index], self._done(index)
        ids = prompt.prompt_ids + (prompt.ids[:done] if self.on_path or not done else self.trace.outputs[index].ids)
        return Request(
            ids,
            min(prompt.tokens - done, self._tokens_to_ask(index, len(ids))),
            index=self.request_indices[index],
            path=prompt.ids if self.on_path and self.engine.steers else None,
            shares_prefix=not done and (prompt.batch or "").startswith(SHARED_PREFIX),
        )

    def _tokens_to_ask(self, index: int, prompt_length: int) -> int:
        """Return how many tokens to ask for. Those past the next divergence are wasted, but each prefill costs too."""
        if not self.divergences[index]:
            return self.prompts[index].tokens
        likely = math.ceil(_REPROMPT_LENGTH * self._done(index) / self.divergences[index])
        return max(likely, _SHORTEST_REPROMPT, prompt_length // _PREFILL_PER_TOKEN)

    def _done(self, index: int) -> int:
        return len(self.trace.outputs[index].ids) if index in self.trace.outputs else 0

    def _record(self, index: int, request: Request, output: Output) -> bool:
        """Add an output to the trace, and return whether its prompt has positions left."""
        prompt, done = self.prompts[index], self._done(index)
        if output.wrong_prompt:
            # What follows another prompt says nothing about the engine's arithmetic.
            self.trace.problems.append(Problem("prompt-tokens", output.wrong_prompt, prompt.case, index, done or None))
            return False
        self.continued.update(output.ids[:-1])
        if output.stopped:
            self.stops.setdefault(output.ids[-1], (index, done + len(output.ids)))
        defects = list(self._defects(request, output, prompt.tokens - done))
        for code, message, position in defects:
            log = "" if self.trace.problems else self.engine.log()
            self.trace.problems.append(Problem(code, with_log(message, log), prompt.case, index, done + position))
        expected = prompt.ids[done:]
        if self.on_path and request.path is None:
            # Tokens after a divergence follow another prefix, so they are no evidence.
            same = first_difference(expected, output.ids)
            if same < min(len(expected), len(output.ids)):
                output = replace(output, unknown=None)
                self.divergences[index] += 1
            output = output.head(same + 1)
        self.trace.outputs[index] = self.trace.outputs[index].then(output) if done else output
        if defects or not output.ids or output.unknown not in (None, "hidden-token"):
            return False
        if self.on_path:
            return len(output.ids) < len(expected)
        return bool(output.stopped or output.unknown) and self._done(index) < prompt.tokens

    def _report_stops(self) -> None:
        """Note each further end token of the server's. One on which it stops only sometimes is a fault."""
        for token, (index, position) in self.stops.items():
            if token in self.continued:
                message = f"the output stops on token {token}, which is no end token and does not always stop it"
                self.trace.problems.append(Problem("short-output", message, self.prompts[index].case, index, position))
            elif len(self.stops) <= _MOST_EXTRA_END_TOKENS:
                self.trace.caveats.append(
                    f"the server also stops on token {token}, which is not among the model's end tokens"
                )

    def _defects(self, request: Request, output: Output, left: int) -> Iterator[Defect]:
        yield from malformed(output, self.job.vocab_size)
        if request.path is not None:
            yield from badly_ended(output.ids, len(request.path), ())
            return
        may_be_short = output.unknown or (output.stopped and len(self.stops) <= _MOST_EXTRA_END_TOKENS)
        # The first request has shown that the engine keeps to a length, so a shortened one may be answered in full.
        length = max(request.max_new_tokens, min(len(output.ids), left))
        for defect in badly_ended(output.ids, length, self.job.eos_ids):
            if not (may_be_short and defect[0] == "short-output"):
                yield defect
