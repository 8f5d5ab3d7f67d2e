"""The `file` engine: IDs that another program wrote."""

from parity.engines.base import Engine, EngineSettings, Job
from parity.engines.dumps import parse_dump
from parity.errors import BadInput, CannotRun, EngineFailure
from parity.judge.sanity import end_of
from parity.store.host.files import read_bytes
from parity.store.records.receipt import Identity
from parity.store.records.row import Reported
from parity.store.records.trace import Output, Request
from parity.store.workspace.source import hash_of_dump


class FileSettings(EngineSettings):
    path: str | None = None
    ignore_eos: bool = False
    """The engine that wrote the dump went on after its end token, so what follows that token is dropped."""
    reported: Reported | None = None


class FileEngine(Engine):
    settings_type = FileSettings
    config: FileSettings
    resumable = False
    gives_logprobs = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rows: list[list[int]] = []
        self._hash: str | None = None

    def start(self) -> None:
        if not (name := self.config.path):
            raise BadInput("the file engine needs a `path`: the dump to judge.")
        if not (path := self.job.workspace.root / name).is_file():
            raise CannotRun(f"no dump at {name}. Have the engine write it first.")
        data, wanted = read_bytes(path), self.job.prompt_count
        self._rows = parse_dump(data, name, wanted)
        self._hash = hash_of_dump(name, data)
        if len(self._rows) > wanted:
            raise EngineFailure("long-output", f"{name} has {len(self._rows)} outputs for {wanted} prompts")

    def decode(self, requests: list[Request]) -> list[Output]:
        return [Output.of(self._ids(request)) for request in requests]

    def _ids(self, request: Request) -> list[int]:
        ids = self._rows[request.index] if request.index < len(self._rows) else []
        if self.config.ignore_eos:
            return ids[: end_of(ids, self.job.eos_ids)]
        return ids

    def identity(self) -> Identity:
        target = self.job.target
        executable = self.config.reported and self.config.reported.executable_sha256
        executables = {"reported": executable} if executable else {}
        # A dump says nothing of where it was made, so only the target can name its platform.
        return Identity(target.platform or target.backend, executables=executables, dump=self._hash)
