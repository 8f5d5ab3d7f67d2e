"""What `parity check`, `parity audit` or `parity soak` is asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import BadInput
from parity.store.records.job import StageOptions
from parity.store.records.judgement import StageName
from parity.store.records.row import DEFAULT_TOKENS, Backend, SoakLength
from parity.store.records.sampler import Sampler


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckRequest:
    """The options of those commands. Whatever is None is detected, or has no part in this check."""

    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    url: str | None = None
    engine: str | None = None
    served_model: str | None = None
    api_key_env: str | None = None
    concurrency: int | None = None
    command: str | None = None
    dump: Path | None = None
    files: list[Path] = field(default_factory=list)
    """The transcripts of an audit."""
    dtype: str | None = None
    quantized: str | None = None
    kv_cache: str | None = None
    attention_sums: str | None = None
    backend: Backend | None = None
    logprobs: bool = True
    prompts: Path | None = None
    prompt_count: int | None = None
    tokens: int = DEFAULT_TOKENS
    reference_url: str | None = None
    stages: list[StageName] | None = None
    long_prompt: int | None = None
    soak: SoakLength | None = None
    sampler: Sampler = field(default_factory=Sampler)
    options: StageOptions = field(default_factory=StageOptions)
    accept_incomplete: bool = False
    command_line: list[str] = field(default_factory=list)
    """How parity was called, for the receipt."""

    def __post_init__(self) -> None:
        if not self.files and sum(source is not None for source in (self.url, self.command, self.dump)) != 1:
            raise BadInput(
                "say what to check with exactly one of --url URL, --command 'PROGRAM ARG...' and --dump FILE."
            )
        if self.url is None and (self.engine or self.served_model):
            raise BadInput(f"{'--engine' if self.engine else '--served-model'} describes a server, so it needs --url.")
        if self.concurrency and not (self.url or self.reference_url):
            raise BadInput("--concurrency limits the requests to a server, so it needs --url.")
        if self.url is None and (self.options.reproducer or self.long_prompt):
            raise BadInput(f"{'--context' if self.long_prompt else '--reproducer'} is for a server, so it needs --url.")
        if self.dump and not self.prompts:
            raise BadInput("--dump needs --prompts FILE, with the prompts from which the engine made those IDs.")
        if self.prompts and self.prompt_count:
            raise BadInput("--prompt-count chooses among the built-in prompts, so it cannot go with --prompts.")

    @property
    def reference_backend(self) -> Backend:
        return self.options.reference_backend

    @property
    def has_only_ids(self) -> bool:
        return self.dump is not None or not self.logprobs
