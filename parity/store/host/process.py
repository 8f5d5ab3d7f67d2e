"""The one place that starts other programs. No shell ever sees their arguments."""

import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from parity.errors import BadInput, CannotRun
from parity.store.host.descendants import SUBREAPER

_TAIL_BYTES = 2000


class ReplyTooLong(Exception):
    """A child wrote more than the limit for one reply."""


def _cannot_start(argv: Sequence[str], error: OSError) -> CannotRun:
    return CannotRun(f"cannot start '{argv[0]}': {error.strerror}.")


def run(
    argv: Sequence[str], cwd: Path | None = None, stdin: bytes = b"", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Run a short helper such as git. It keeps the terminal, so that ssh-keygen can ask for a passphrase."""
    try:
        return subprocess.run(argv, cwd=cwd, input=stdin, env={**os.environ, **(env or {})}, capture_output=True)
    except OSError as error:
        raise _cannot_start(argv, error) from None


class Child:
    """A program under test. It has a process group of its own, which dies with `stop` or with parity itself."""

    def __init__(
        self, argv: Sequence[str], cwd: Path, env: Mapping[str, str] | None = None, *, talks: bool = False
    ) -> None:
        """Start the program.

        With `talks`, its stdin and stdout are for `exchange`. Otherwise its stdout goes to the log that `tail` reads,
        as its stderr always does.
        """
        SUBREAPER.acquire()
        try:
            self._process = subprocess.Popen(
                argv,
                cwd=cwd,
                env={**os.environ, **(env or {})},
                stdin=subprocess.PIPE if talks else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if talks else subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            SUBREAPER.release()
            raise _cannot_start(argv, error) from None
        except ValueError as error:
            SUBREAPER.release()
            raise BadInput(f"cannot start '{argv[0]}': {error} in its arguments or environment.") from None
        # The watchdog's pipe closes however parity ends, even by SIGKILL. It then kills the child's group.
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _; kill -s KILL -- "-$0"', str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._tail = b""
        self._unread = bytearray()
        self._stopped = False
        log = self._process.stderr if talks else self._process.stdout
        self._log_reader = threading.Thread(target=self._keep_tail, args=(log,), daemon=True)
        self._log_reader.start()

    def _keep_tail(self, log: IO[bytes]) -> None:
        with log:
            while chunk := log.read(1 << 16):
                self._tail = (self._tail + chunk)[-_TAIL_BYTES:]

    @property
    def pid(self) -> int:
        return self._process.pid

    def tail(self) -> str:
        """Return the last lines of the child's log."""
        return "\n".join(self._tail.decode(errors="replace").strip().splitlines()[-12:])

    def wait(self, seconds: float | None) -> int | None:
        """Return the child's exit status, or None if it is still running after `seconds`."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def run_to_end(self, seconds: float | None = None) -> int | None:
        """Wait as `wait` does, and then stop whatever is left of the child, also after an interruption."""
        try:
            return self.wait(seconds)
        finally:
            self.stop()

    def exchange(self, line: bytes, seconds: float, limit: int) -> bytes | None:
        """Write a line and return the reply, or None if the child exits first.

        Raise TimeoutError after `seconds`, and ReplyTooLong after `limit` bytes.
        """
        return self._write_and_read(line + b"\n", seconds, limit)

    def close_and_read(self, seconds: float, limit: int) -> bytes | None:
        """Close the child's stdin. Return a line that it still writes, or None if it exits without one."""
        cast(IO[bytes], self._process.stdin).close()
        return self._write_and_read(b"", seconds, limit)

    def _write_and_read(self, data: bytes, seconds: float, limit: int) -> bytes | None:
        stdin, stdout = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        unsent, deadline = memoryview(data), time.monotonic() + seconds
        received, chunk = len(self._unread), bytes(self._unread)
        with selectors.DefaultSelector() as selector:
            if unsent:
                os.set_blocking(stdin.fileno(), False)
                selector.register(stdin, selectors.EVENT_WRITE)
            selector.register(stdout, selectors.EVENT_READ)
            while b"\n" not in chunk or (reply := self._take_line()) is None:
                if received > limit:
                    raise ReplyTooLong
                if time.monotonic() > deadline:
                    raise TimeoutError
                exited = self._process.poll() is not None
                ready = [key.fileobj for key, _ in selector.select(0 if exited else 0.1)]
                if stdin in ready:
                    try:
                        unsent = unsent[os.write(stdin.fileno(), unsent) :]
                    except BrokenPipeError:
                        unsent = unsent[:0]
                    if not unsent:
                        selector.unregister(stdin)
                chunk = os.read(stdout.fileno(), 1 << 20) if stdout in ready else b""
                self._unread += chunk
                received += len(chunk)
                # A grandchild may hold the pipe open after the child has gone.
                if not chunk and (exited or stdout in ready):
                    rest, self._unread = bytes(self._unread).strip(), bytearray()
                    return rest or None
        return reply

    def _take_line(self) -> bytes | None:
        self._unread = self._unread.lstrip()
        line, newline, rest = self._unread.partition(b"\n")
        if not newline:
            return None
        self._unread = rest
        return bytes(line)

    def close_and_wait(self, seconds: float) -> int | None:
        """Close the child's stdin, and wait for it as `wait` does."""
        cast(IO[bytes], self._process.stdin).close()
        return self.wait(seconds)

    def stop(self, grace: float = 0) -> None:
        """Kill and reap the whole group, after `grace` seconds in which it may answer SIGTERM."""
        if self._stopped:
            return
        self._stopped = True
        group = self._process.pid
        if grace:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGTERM)
            self.wait(grace)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
        self._process.wait()
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-group, 0)
        SUBREAPER.release()
        self._watchdog.kill()
        self._watchdog.communicate()
        self._log_reader.join(1)
        if self._process.stdin and self._process.stdout:
            self._process.stdin.close()
            self._process.stdout.close()


def free_port() -> int:
    """Return a loopback port that nothing is listening on."""
    import socket

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def exit_with_stdin() -> None:
    """End this process once stdin closes, so that it never outlives whoever is waiting for it."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
