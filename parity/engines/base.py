"""The base class of every engine. Other packages subclass `Engine` and register it as an entry point."""

import os
import sysconfig
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from parity.errors import CannotRun, DidNotStart, ParityError, brief
from parity.store.host.console import step
from parity.store.records.codec import Record, convert, plain
from parity.store.records.golden import TOP_K, Expected
from parity.store.records.judgement import Problem
from parity.store.records.receipt import Identity
from parity.store.records.row import Pin, Target
from parity.store.records.trace import Output, Request
from parity.store.workspace.root import Workspace
from parity.store.workspace.token_texts import decoder_of


@dataclass(frozen=True, slots=True)
class Job:
    """What an engine is told about its run. The expected tokens are never part of it."""

    workspace: Workspace
    pin: Pin
    target: Target
    prompt_count: int = 0
    """How many prompts the target has, whether or not all of them run now."""
    eos_ids: list[int] = field(default_factory=list)
    vocab_size: int | None = None
    weights: Path | None = None
    """The folder given with --weights."""
    top_k: int = TOP_K

    def but(self, **changes: Any) -> "Job":
        """Return a copy of this job with some fields changed."""
        return replace(self, **changes)

    def decoder(self) -> Callable[[list[int]], str]:
        return decoder_of(self.workspace, self.pin, self.weights)


class SetupMistake(DidNotStart):
    """A server is set up so that it cannot answer, as with a context that is too small. It opens no finding."""


class EngineSettings(Record):
    """Subclass this to declare the keys that a target may set for an engine, with their types and defaults."""


S = TypeVar("S", bound=EngineSettings)


def read_settings(target: Target, settings_type: type[S], where: str = "the target") -> S:
    """Return the target's values for the keys that `settings_type` declares."""
    declared = settings_type.__struct_encode_fields__
    return convert({key: value for key, value in plain(target).items() if key in declared}, settings_type, where)


def with_log(message: str, log: str) -> str:
    """Return the message followed by the end of an engine's log, if there is one."""
    quoted = "".join(f"\n  | {line}" for line in log.splitlines())
    return f"{message.rstrip('.')}. Its log ends:{quoted}" if log else message


def raised(error: Exception) -> str:
    """Return an exception from an engine's code as one line, with the innermost frame that is not a library's."""
    if os.environ.get("PARITY_TRACEBACK") == "1":
        traceback.print_exception(error)
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if not frames:
        return brief(error)
    # The first frame is the engine's method. Its code is whatever lies in that folder or is not installed.
    folder, libraries = Path(frames[0].filename).parent, [sysconfig.get_path(name) for name in ("stdlib", "purelib")]
    frame = next(
        each
        for each in reversed(frames)
        if Path(each.filename).parent == folder or not each.filename.startswith((*libraries, "<"))
    )
    return f"{brief(error)} ({Path(frame.filename).name}, line {frame.lineno}, in {frame.name})"


class Engine(ABC):
    """One way to run a model. Raise CannotRun if it cannot start here, and EngineFailure for a later fault."""

    settings_type: ClassVar[type[EngineSettings]] = EngineSettings
    """The record of the keys that a target may set for this engine. Their values are in `self.config`."""
    settings: ClassVar[frozenset[str]] = frozenset({"options"})
    """The names of those keys. An engine without a `settings_type` takes a free-form `options` table."""
    steers: ClassVar[bool] = False
    """It can be fed a request's `path`, so one pass judges every position."""
    resumable: ClassVar[bool] = True
    """It answers any prompt, so it can be prompted again from the golden's prefix."""
    gives_logprobs: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "settings_type" in vars(cls):
            cls.settings = frozenset(cls.settings_type.__struct_encode_fields__)

    def __init__(self, job: Job) -> None:
        self.job = job

    @cached_property
    def config(self) -> Any:
        """The target's settings for this engine, as an instance of `settings_type`."""
        return read_settings(self.job.target, self.settings_type)

    def __enter__(self) -> Self:
        try:
            with step(f"starting the {self.job.target.engine} engine"):
                self.start()
        except BaseException as error:
            self.stop()
            if isinstance(error, Exception) and not isinstance(error, ParityError):
                kind = CannotRun if isinstance(error, ModuleNotFoundError) else DidNotStart
                raise kind(f"the {self.job.target.engine} engine did not start ({raised(error)}).") from error
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:  # noqa: B027
        """Load the model, or start or connect to the server."""

    def stop(self) -> None:  # noqa: B027
        """Release everything. This is also called after a `start` that failed."""

    def finish(self) -> None:  # noqa: B027
        """Raise EngineFailure for a fault that shows only after the last `decode`, such as a crash on exit."""

    def check_prompts(self, prompts: dict[int, Expected]) -> list[Problem]:
        """Compare the engine's own tokenizer, if it has one, with the golden's prompt IDs."""
        return []

    def log(self) -> str:
        """Return the end of the engine's own log, which is shown beside a failure."""
        return ""

    @abstractmethod
    def decode(self, requests: list[Request]) -> list[Output]:
        """Decode one batch greedily, and return an output for each request, in order."""

    @abstractmethod
    def identity(self) -> Identity:
        """Return the platform, versions and hashes of what ran. This is also called after a failure or `stop`."""
