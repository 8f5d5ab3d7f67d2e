"""Finding and reaping the processes that a child started.

psutil is imported where it is used, because the guard loads this module without it.
"""

import os
import signal
import sys
import threading
from collections.abc import Collection
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37


class Subreaper:
    """While anyone holds this, a dead child's children become this process's own.

    They can then be reaped even in a container without an init. The last release restores the earlier setting, since
    this process may belong to a program that only calls parity.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._was_enabled = False

    def acquire(self) -> None:
        with self._lock:
            if not self._holders:
                self._was_enabled = _set_subreaper(True)
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                _set_subreaper(self._was_enabled)

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


SUBREAPER = Subreaper()


def _set_subreaper(enabled: bool) -> bool:
    """Change the setting, which only Linux has, and return what it was."""
    import ctypes

    before = ctypes.c_int()
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
        prctl(_PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0)
    return bool(before.value)


def descendants(leader: int) -> set[int]:
    """Return the processes that a session's leader started, including orphans and those in a session of their own."""
    import psutil

    found = set()
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError, psutil.Error):
            if os.getsid(pid) == leader:
                found.add(pid)
                found.update(child.pid for child in psutil.Process(pid).children(recursive=True))
    return found - {leader}


def still_running(pids: Collection[int]) -> set[int]:
    """Return those of the processes that have not exited. A zombie has."""
    import psutil

    running = set()
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                running.add(pid)
    return running


def kill_and_reap(pids: Collection[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
    for pid in pids:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
