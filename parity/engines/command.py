"""The `command` engine: any program that reads a request a line and writes a reply a line."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec

from parity.engines.base import Engine, EngineSettings, Job, with_log
from parity.engines.evidence import Evidence
from parity.engines.program import Program
from parity.engines.replies import excerpt, output_of, parse_reply, prompt_difference, size_limit, storable
from parity.errors import BadInput, CannotRun, EngineFailure
from parity.store.host.console import step
from parity.store.host.process import Child, ReplyTooLong, describe_exit
from parity.store.records.receipt import Identity
from parity.store.records.row import Argv
from parity.store.records.trace import Output, Request

_EXIT_SECONDS = 60.0
_Hash = Annotated[str, msgspec.Meta(pattern=r"^(sha256:)?[0-9a-fA-F]{64}\Z")]


class _CommandOutput(msgspec.Struct):
    ids: list[int]
    logprobs: list[list[tuple[int, float | None]]] | None = None
    prompt_ids: list[int] | None = None


class _CommandReply(msgspec.Struct):
    outputs: list[_CommandOutput] | None = None
    runtime: dict[str, Any] | None = None
    artifacts: dict[str, _Hash] | None = None
    error: Any = None
    unavailable: str | None = None


class CommandSettings(EngineSettings):
    command: Argv | None = None
    env: dict[str, str] = {}


class CommandEngine(Engine):
    settings_type = CommandSettings
    config: CommandSettings

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._evidence = Evidence(job)
        self._child: Child | None = None
        self._log = ""
        self._has_run = False

    def start(self) -> None:
        if not (argv := self.config.command):
            raise BadInput('the command engine needs a `command`, such as ["./build/engine", "--parity"].')
        self._program = Program(self.job, argv)
        self._evidence.executables = self._program.executables
        for path in self._program.files():
            self._evidence.named(path, proven=False)

    def stop(self) -> None:
        if self._child:
            self._child.stop()
            self._log, self._child = self._child.tail(), None

    def decode(self, requests: list[Request]) -> list[Output]:
        job = self.job
        prompts = [{"ids": request.ids, "max_new_tokens": request.max_new_tokens} for request in requests]
        line = json.dumps({"prompts": prompts, "top_k": job.top_k, "eos_ids": job.eos_ids}).encode()
        try:
            with self._supervised(f"gave no reply in {job.target.timeout:g} s. It must flush stdout after each line"):
                answer = self._ask(line, size_limit(requests, job.top_k))
                if not self._has_run:
                    self._evidence.started(self._program.processes())
                reply = parse_reply(answer, _CommandReply, ". Stdout is for replies, and logs belong on stderr")
                outputs = [output_of(each.ids, each.logprobs, job.top_k) for each in self._outputs(reply)]
                for request, given, output in zip(requests, reply.outputs or (), outputs, strict=False):
                    if given.prompt_ids is not None and given.prompt_ids != request.ids:
                        output.wrong_prompt = (
                            f"the engine {prompt_difference(request.ids, given.prompt_ids, self.job.decoder())}"
                        )
                self._evidence.runtime |= storable(reply.runtime or {})
        finally:
            self._has_run = True
        self._evidence.ran_on(self._evidence.runtime.get("device"))
        shown = (reply.artifacts or {}).items()
        self._evidence.loaded({excerpt(name, 200): digest[-64:].lower() for name, digest in shown})
        return outputs

    def finish(self) -> None:
        """Close the program's stdin and check that it exits cleanly, since corrupt memory often shows only then."""
        if not self._child:
            return
        seconds = min(self.job.target.timeout, _EXIT_SECONDS)
        too_late = f"was still running {seconds:g} s after its stdin was closed"
        with step("waiting for the engine to exit"), self._supervised(too_late):
            if stray := self._child.close_and_read(seconds, size_limit([], 0)):
                raise EngineFailure("malformed", f"the engine wrote a line that answers no request: '{excerpt(stray)}'")
            if (status := self._child.wait(seconds)) is None:
                raise TimeoutError
            if status:
                raise EngineFailure("crash", f"the engine {describe_exit(status)} after its last reply")

    def log(self) -> str:
        if not self._child:
            return self._log
        time.sleep(0.05)  # stderr is read by another thread, and may lag behind the reply
        return self._child.tail()

    def identity(self) -> Identity:
        return self._evidence.identity()

    def _ask(self, line: bytes, limit: int) -> bytes:
        has_answered, seconds = self._child is not None, self.job.target.timeout
        child = self._child = self._child or self._program.start(talks=True)
        if (answer := child.exchange(line, seconds, limit)) is not None:
            return answer
        status = child.close_and_wait(min(seconds, _EXIT_SECONDS))
        if status == 0 and has_answered:
            # It serves one request and exits. A fresh process gets no second try.
            self.stop()
            return self._ask(line, limit)
        ending = "closed its stdout" if status is None else describe_exit(status)
        raise EngineFailure("crash", f"the engine {ending} without replying")

    def _outputs(self, reply: _CommandReply) -> list[_CommandOutput]:
        if reply.unavailable and not self._has_run:
            raise CannotRun(f"the engine cannot run here: {excerpt(reply.unavailable, 300)}")
        if error := reply.error or reply.unavailable:
            raise EngineFailure("crash", f"the engine reports an error: {excerpt(str(error), 300)}")
        if reply.outputs is None:
            raise EngineFailure("malformed", "the reply has no `outputs`")
        return reply.outputs

    @contextmanager
    def _supervised(self, timeout_message: str) -> Iterator[None]:
        """Stop the program after any failure, since its output is then out of step. The next batch restarts it."""
        try:
            yield
            return
        except TimeoutError:
            code, message = "timeout", f"timeout: the engine {timeout_message}"
        except ReplyTooLong:
            code, message = "flood", "the engine flooded stdout with more output than any reply could hold"
        except EngineFailure as failure:
            code, message = failure.code, str(failure)
        self.stop()
        raise EngineFailure(code, with_log(message, self._log))
