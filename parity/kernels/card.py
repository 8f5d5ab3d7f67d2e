"""Taking turns on a GPU. One user's jobs may check and compile side by side, but each is timed alone."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from parity.host.files import user_cache
from parity.schema.codec import digest

_SELECTORS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Card:
    def __init__(self, backend: str) -> None:
        self._file: int | None = None
        if backend != "cpu":
            user_cache().mkdir(parents=True, exist_ok=True)
            # A job uses the first card that it sees.
            first = [os.environ.get(name, "0").partition(",")[0] for name in _SELECTORS]
            self._file = os.open(user_cache() / f"gpu-{digest(first)[:12]}.lock", os.O_CREAT | os.O_RDWR, 0o600)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            os.close(self._file)

    def share(self) -> None:
        self._lock(fcntl.LOCK_SH)

    @contextmanager
    def alone(self) -> Iterator[None]:
        # Letting go first keeps two jobs that both want the card from waiting for each other.
        self._lock(fcntl.LOCK_UN)
        self._lock(fcntl.LOCK_EX)
        yield
        self._lock(fcntl.LOCK_UN)
        self.share()

    def _lock(self, operation: int) -> None:
        if self._file is not None:
            fcntl.flock(self._file, operation)
