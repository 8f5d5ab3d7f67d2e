"""The decoding loop, which takes any engine along the prefixes of a golden."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from parity.engines.base import Engine, with_log
from parity.errors import CannotRun, EngineFailure, ParityError, brief
from parity.host.console import progress
from parity.judge.sanity import Defect, badly_ended, malformed
from parity.schema.changes import first_difference
from parity.schema.golden import Expected
from parity.schema.judgement import Problem
from parity.schema.trace import Output, Request, Trace

SHARED_PREFIX = "shared-prefix"
"""Prompts whose batch label starts with this may use a server's prefix cache."""
_FAILURES_PER_CASE = 3
"""A case has failed with its first bad batch. It is given up after this many, or after one time-out."""


def follow(engine: Engine, prompts: Sequence[Expected], asked: Iterable[int], label: str = "decoding") -> Trace:
    """Decode along the golden, prompting again after each divergence. A batch that fails does not stop the others."""
    return _DecodeLoop(engine, prompts, list(asked), on_path=True).run(label)


def free_run(engine: Engine, prompts: Sequence[Expected], asked: Iterable[int], label: str = "decoding") -> Trace:
    """Decode without a golden, so that the engine continues from its own tokens."""
    return _DecodeLoop(engine, prompts, list(asked), on_path=False).run(label)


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
        cases = self.job.target.cases
        own = (index for index, prompt in enumerate(prompts) if not cases or prompt.case in cases)
        self.request_indices = {index: place for place, index in enumerate(own)}

    def run(self, label: str) -> Trace:
        planned = list(batches(self.prompts, self.trace.asked, self.job.target.batch_size))
        # Every first answer comes before any second prompt, so that requests arrive in the order of the suite.
        unfinished = [self._decode_batch(batch) for batch in progress(planned, f"{label}: batch")]
        if self.on_path and self.engine.resumable:
            for pending in progress(unfinished, f"{label}: prompting again, batch"):
                for _ in range(self.job.target.reprompts):
                    pending = pending and self._decode_batch(pending)
        return self.trace

    def _decode_batch(self, batch: list[int]) -> list[int]:
        """Decode a batch from where each prompt stands, and return the prompts that have positions left."""
        case = self.prompts[batch[0]].case
        if "timeout" in self.failures[case] or len(self.failures[case]) >= _FAILURES_PER_CASE:
            return []
        requests = [self._request(index) for index in batch]
        try:
            outputs = self._decode(requests)
        except EngineFailure as failure:
            if failure.code not in self.failures[case]:
                self.trace.problems.append(Problem(failure.code, str(failure), case))
            self.failures[case].append(failure.code)
            return []
        return [reply[0] for reply in zip(batch, requests, outputs, strict=True) if self._record(*reply)]

    def _decode(self, requests: list[Request]) -> list[Output]:
        try:
            outputs = self.engine.decode(requests)
        except CannotRun as error:
            # Once it has run, "could not run" would hide whatever it has got wrong so far.
            if self.trace.outputs or self.trace.problems:
                raise EngineFailure("crash", str(error)) from None
            raise
        except ParityError:
            raise
        except Exception as error:  # another package's engine can raise anything
            raise EngineFailure("crash", f"the engine raised {brief(error)}") from None
        if not isinstance(outputs, list) or not all(isinstance(output, Output) for output in outputs):
            raise EngineFailure("malformed", "the engine's `decode` must return a list of Output")
        if len(outputs) != len(requests):
            message = f"the engine gave {len(outputs)} outputs for {len(requests)} prompts"
            raise EngineFailure("missing-output", with_log(message, self.engine.log()))
        return outputs

    def _request(self, index: int) -> Request:
        prompt, done = self.prompts[index], self._done(index)
        return Request(
            prompt.prompt_ids + prompt.ids[:done],
            prompt.tokens - done,
            index=self.request_indices[index],
            path=prompt.ids if self.on_path and self.engine.steers else None,
            shares_prefix=not done and (prompt.batch or "").startswith(SHARED_PREFIX),
        )

    def _done(self, index: int) -> int:
        return len(self.trace.outputs[index].ids) if index in self.trace.outputs else 0

    def _record(self, index: int, request: Request, output: Output) -> bool:
        """Add an output to the trace, and return whether its prompt has positions left."""
        prompt, done = self.prompts[index], self._done(index)
        defects = list(self._defects(request, output))
        for code, message, position in defects:
            log = "" if self.trace.problems else self.engine.log()
            self.trace.problems.append(Problem(code, with_log(message, log), prompt.case, index, done + position))
        expected = prompt.ids[done:]
        if self.on_path and request.path is None:
            # Tokens after a divergence follow another prefix, so they are no evidence.
            output = output.head(first_difference(expected, output.ids) + 1)
        self.trace.outputs[index] = self.trace.outputs[index].then(output) if done else output
        return not defects and len(output.ids) < len(expected)

    def _defects(self, request: Request, output: Output) -> Iterator[Defect]:
        yield from malformed(output, self.job.vocab_size)
        if request.path is not None:
            yield from badly_ended(output.ids, len(request.path), ())
        else:
            yield from badly_ended(output.ids, request.max_new_tokens, self.job.eos_ids)
