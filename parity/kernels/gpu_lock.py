"""Sharing a GPU among one user's jobs. They may be checked side by side, but each is timed alone."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from parity.host.files import user_cache
from parity.schema.codec import digest

_SELECTORS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class GpuLock:
    """A shared or exclusive lock on the GPU that this process would use. On the CPU it does nothing.

    Jobs that wait to be timed go first, since a stream of checks could otherwise keep them waiting forever.
    """

    def __init__(self, backend: str) -> None:
        self._files: dict[str, int] = {}
        if backend != "cpu":
            user_cache().mkdir(parents=True, exist_ok=True)
            # A job uses the first card that it sees.
            card = digest([os.environ.get(name, "0").partition(",")[0] for name in _SELECTORS])[:12]
            for name in ("card", "queue"):
                self._files[name] = os.open(user_cache() / f"gpu-{card}.{name}", os.O_CREAT | os.O_RDWR, 0o600)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            os.close(file)

    def share(self) -> None:
        """Wait until no job is being timed, and then hold the GPU together with other jobs."""
        self._lock("card", fcntl.LOCK_UN)
        self._lock("queue", fcntl.LOCK_EX)
        self._lock("card", fcntl.LOCK_SH)
        self._lock("queue", fcntl.LOCK_UN)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the GPU exclusively, and share it again afterwards."""
        # Unlocking first keeps two jobs that both want the GPU from waiting for each other.
        self._lock("card", fcntl.LOCK_UN)
        self._lock("queue", fcntl.LOCK_SH)
        self._lock("card", fcntl.LOCK_EX)
        yield
        self._lock("queue", fcntl.LOCK_UN)
        self.share()

    def _lock(self, name: str, operation: int) -> None:
        if self._files:
            fcntl.flock(self._files[name], operation)
