"""What a server reports about itself, and whether that fits the row's model."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from parity.engines.base import Job

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_CACHE = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/")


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

    @property
    def repo(self) -> str | None:
        """The hub repository, where `source` is one or lies in the hub's cache."""
        if not self.source or self.source.endswith(".gguf"):
            return None
        if cached := _HUB_CACHE.search(self.source):
            return "/".join(cached.groups())
        return self.source if _HUB_NAME.fullmatch(self.source) else None

    def contradiction(self, job: Job, wanted: str | None, *, verified: bool) -> str | None:
        """Return why this cannot be the row's model. Weights `verified` by hash may come from any repository."""
        pinned = job.pin.repo
        names = [*self.names, *([self.source, PurePath(self.source).name, self.repo] if self.source else [])]
        if wanted and names and wanted not in names:
            return f"the server holds {', '.join(self.names) or self.source}, and the target names {wanted}"
        if self.vocab_size and job.vocab_size not in (None, self.vocab_size):
            return f"the server's model has {self.vocab_size} tokens, and the row's has {job.vocab_size}"
        if not self.repo or not pinned or verified or job.target.artifacts:
            return None
        # An older hub name, such as gpt2, has no owner.
        spellings = {self.repo.lower(), self.repo.lower().partition("/")[2]}
        if pinned.lower() in spellings or wanted in (self.repo, self.source):
            return None
        return (
            f"the server holds {self.repo}, and the row pins {pinned}. "
            f"If that is a copy or conversion of it, set model = '{self.repo}' on the target"
        )
