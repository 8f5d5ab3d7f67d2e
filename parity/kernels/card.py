"""Taking turns on a GPU. One user's jobs may check and compile side by side, but each is timed alone."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from parity.errors import CannotRun
from parity.host.files import user_cache
from parity.schema.codec import digest

_SELECTORS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NODES = {"cuda": "/dev/nvidiactl", "rocm": "/dev/kfd"}


def expect_card(backend: str) -> None:
    """Says at once what starting torch would take seconds to find out. /dev/dxg serves both makers under WSL."""
    if backend != "cpu" and not any(Path(node).exists() for node in (_NODES[backend], "/dev/dxg")):
        raise CannotRun(f"no {backend} device: {_NODES[backend]} does not exist.")


class Card:
    """Jobs that wait to be timed go before those that wait to share, or a stream of checks could starve them."""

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
        self._lock("queue", fcntl.LOCK_EX)
        self._lock("card", fcntl.LOCK_SH)
        self._lock("queue", fcntl.LOCK_UN)

    @contextmanager
    def alone(self) -> Iterator[None]:
        # Letting go first keeps two jobs that both want the card from waiting for each other.
        self._lock("card", fcntl.LOCK_UN)
        self._lock("queue", fcntl.LOCK_SH)
        self._lock("card", fcntl.LOCK_EX)
        yield
        self._lock("card", fcntl.LOCK_UN)
        self._lock("queue", fcntl.LOCK_UN)
        self.share()

    def _lock(self, name: str, operation: int) -> None:
        if self._files:
            fcntl.flock(self._files[name], operation)
