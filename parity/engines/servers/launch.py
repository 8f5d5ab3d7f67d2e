"""Starting a target's `serve` command, and waiting until it is ready."""

import re
import socket
import time
from contextlib import suppress

from parity.engines.base import Job, with_log
from parity.engines.program import Program
from parity.engines.servers.http import Connection
from parity.errors import BadInput, CannotRun, EngineFailure
from parity.store.host.console import note
from parity.store.host.machine import has_device
from parity.store.host.process import Child, describe_exit, free_port

PORT = "{port}"
_GRACE_SECONDS = 10.0
_NOTE_SECONDS = 15.0


class Launcher:
    def __init__(self, job: Job, argv: list[str], url: str | None, key_variable: str | None) -> None:
        self._seconds, self._backend = job.target.timeout, job.target.backend
        if any(PORT in argument for argument in argv):
            port = str(free_port())
            argv = [argument.replace(PORT, port) for argument in argv]
            url = (url or f"http://127.0.0.1:{PORT}").replace(PORT, port)
        elif not url and (given := re.search(r"--port[ =](\d+)", " ".join(argv))):
            url = f"http://127.0.0.1:{given[1]}"
        if not url:
            raise BadInput(f"parity cannot tell where `serve` will listen. Put {PORT} in it, or give a `url` too.")
        self.connection = Connection(url, key_variable)
        self.program = Program(job, argv)
        self._child: Child | None = None
        self._log = ""

    @property
    def running(self) -> bool:
        return self._child is not None

    def start(self) -> None:
        url = self.connection.url
        # A server left over from an older build would answer in place of the new one.
        with suppress(OSError), socket.create_connection((url.host, url.port or 80), timeout=2):
            raise CannotRun(f"something already listens at {url}. Stop it, or put {PORT} in `serve` for a free port.")
        child = self._child = self.program.start()
        started = noted = time.monotonic()
        while not self._is_ready():
            waited = time.monotonic() - started
            if (status := child.wait(min(0.02 + waited / 20, 1))) is not None:
                raise self._never_ready("crash", f"the server {describe_exit(status)} before it was ready")
            if waited > self._seconds:
                raise self._never_ready("timeout", f"the server was not ready within {self._seconds:g} s, its timeout")
            if time.monotonic() - noted > _NOTE_SECONDS:
                note(f"waiting for the server: {waited:.0f} s")
                noted = time.monotonic()

    def stop(self) -> None:
        """Stop the server, leaving `docker run` and the like time to stop what is outside the process group."""
        if self._child:
            self._child.stop(_GRACE_SECONDS)
            self._log, self._child = self._child.tail(), None

    def exit_reason(self, seconds: float = 0) -> str | None:
        """Return how the server exited, or None if it is still running after `seconds`."""
        status = self._child.wait(seconds) if self._child else None
        return None if status is None else describe_exit(status)

    def log(self) -> str:
        return self.connection.hide(self._child.tail() if self._child else self._log)

    def _is_ready(self) -> bool:
        try:
            return self.connection.get("/health", min(self._seconds, 30), retry=False).status < 500
        except (CannotRun, EngineFailure):
            return False

    def _never_ready(self, code: str, message: str) -> CannotRun | EngineFailure:
        """Return the error for a server that never became ready: a failure, unless its device is missing."""
        self.stop()
        if not has_device(self._backend):
            return CannotRun(with_log(f"no {self._backend} device, and {message}.", self.log()))
        return EngineFailure(code, with_log(f"{message}.", self.log()))
