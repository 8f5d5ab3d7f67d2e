"""What a server reports about itself, and whether that fits the row's model."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import msgspec

from parity.engines.base import Job, SetupMistake
from parity.errors import CannotRun
from parity.store.workspace.pins import local_file

_MOST_PADDING = 0.005
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_CACHE = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/")


class ModelNotChosen(SetupMistake):
    """The server holds several models, or not the one that was named."""


@dataclass(frozen=True, slots=True)
class Served:
    """A server's report of its version, model and device. Whatever it does not report is None."""

    runtime: dict[str, Any]
    names: list[str] = field(default_factory=list)
    """The names that it answers to."""
    source: str | None = None
    """The file, folder or hub repository that it loaded."""
    vocab_size: int | None = None
    device: str | None = None
    model: str | None = None
    """The name to send with each request."""
    context: int | None = None
    """The most tokens that one request may have, prompt and output together."""
    dtype: str | None = None
    """The lowest precision that it uses. None also where the weights are quantized."""
    quantization: str | None = None
    hidden_size: int | None = None
    sampler: dict[str, float] = field(default_factory=dict)
    """The settings that it says that it applies where a request names none, under the names that a request has."""
    takes_images: bool | None = None

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context", "hidden_size"):
            try:  # some servers write a number as a string
                object.__setattr__(self, name, msgspec.convert(getattr(self, name), int | None, strict=False))
            except msgspec.ValidationError:
                raise CannotRun(f"the server gives its {name.replace('_', ' ')} as no whole number.") from None

    @property
    def repo(self) -> str | None:
        """The hub repository, where `source` is one or lies in the hub's cache."""
        if not self.source or self.source.endswith(".gguf"):
            return None
        if cached := _HUB_CACHE.search(self.source):
            return "/".join(cached.groups())
        return self.source if _HUB_NAME.fullmatch(self.source) else None

    @property
    def aliases(self) -> list[str]:
        """Every name by which a user may mean one of its models."""
        sources = [self.source, PurePath(self.source).name, self.repo] if self.source else []
        return list(dict.fromkeys(filter(None, [*self.names, *sources])))

    def holds(self, repo: str) -> bool:
        """Return whether the server says that it loaded this repository. An older name, such as gpt2, has no owner."""
        own = (self.repo or "").lower()
        return repo.lower() in (own, own.partition("/")[2])

    def contradiction(self, job: Job, wanted: str | None, *, verified: bool) -> str | None:
        """Return why this cannot be the row's model. Weights `verified` by hash may come from any repository."""
        pinned = job.pin.repo
        if wanted and self.aliases and wanted not in self.aliases:
            return f"the server holds {', '.join(self.names) or self.source}, and the target names {wanted}"
        if not vocabulary_fits(self.vocab_size, job.vocab_size):
            return f"the server's model has {self.vocab_size} tokens, and the row's has {job.vocab_size}"
        width = hidden_size_of(pinned_config(job)) if self.hidden_size else None
        if width not in (None, self.hidden_size):
            return f"the server's model has a hidden size of {self.hidden_size}, and the row's has {width}"
        if not self.repo or not pinned or verified or job.target.artifacts:
            return None
        if self.holds(pinned) or wanted in (self.repo, self.source):
            return None
        return (
            f"the server holds {self.repo}, and the row pins {pinned}. "
            f"If that is a copy or conversion of it, set model = '{self.repo}' on the target"
        )


def vocabulary_fits(served: int | None, pinned: int | None) -> bool:
    """Return whether these can be one model's. A converter may drop the rows that only pad it, as for Gemma 3."""
    return not (served and pinned) or (1 - _MOST_PADDING) * pinned <= served <= pinned


def choose_model(names: list[str], wanted: str | None, *, required: bool) -> str:
    """Return the served model that is `wanted`. Unless that is `required`, a server's only model will do."""
    for name in (wanted, f"{wanted}:latest") if wanted else ():
        if name in names:
            return name
    listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
    if required:
        raise ModelNotChosen(
            f"the server has no model '{wanted}'. It holds {listed}. Name one in the target's `model`."
        )
    if len(names) > 1:
        raise ModelNotChosen(f"the server holds {listed}. Name one in the target's `model`.")
    return names[0]


def pinned_config(job: Job) -> dict[str, Any]:
    """Return the row's config.json, or an empty table if it is not on this machine."""
    path = local_file(job.workspace, job.pin, "config.json", job.weights)
    return read_config(path) if path else {}


def read_config(path: Path) -> dict[str, Any]:
    """Return a config.json with its text model's keys at the top, or an empty table if it cannot be read."""
    try:
        config = json.loads(path.read_bytes())
        return dict(config | (config.get("text_config") or {}))
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def hidden_size_of(config: dict[str, Any]) -> int | None:
    return config.get("hidden_size") or config.get("n_embd")
