"""Everything that parity writes for a person: escaped text, colour, and progress on stderr.

Code that may be slow names what it is doing with `note`, `step` or `progress`. While a `heartbeat` runs, a thread shows
the current step: as a progress bar on a terminal, and elsewhere as a plain line whenever nothing else has been printed
for a few seconds. rich is imported only for a terminal.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, TextIO, TypeVar

if TYPE_CHECKING:
    from rich.live import Live

T = TypeVar("T")

LONGEST_SILENCE = 4.0
"""The seconds without output after which a plain line says what is going on."""
_SILENCE_BEFORE_BAR = 1.0
_REDRAW_SECONDS = 0.2
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# A CI runner obeys a line that starts with "::", and "##[" anywhere.
_RUNNER_COMMAND = re.compile(r"(?m)^(\s*:)(?=:)|(##)(?=\[)")


def escaped(text: str) -> str:
    """Return the text with control characters, and all others that XML forbids, spelt out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable(text: str) -> str:
    """Return the text in a form that can drive neither a terminal nor a CI runner."""
    text = escaped(text)
    return _RUNNER_COMMAND.sub(lambda match: match[0] + "\\", text) if "::" in text or "##[" in text else text


@dataclass(slots=True, eq=False)
class _Step:
    label: str
    total: int | None = None
    done: int = 0
    part: float = 0
    """How much of the next item is done."""
    started: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        counted = "" if self.total in (None, 1) else f": {self.done} of {self.total}"
        seconds, share = time.monotonic() - self.started, (self.done + self.part) / (self.total or 1)
        left = f", about {seconds / share - seconds:.0f} s left" if 0 < share < 1 else ""
        label = self.label if counted else self.label.removesuffix(": batch")
        return f"{label}{counted} ({seconds:.0f} s{left})"


class _Display:
    """The steps in progress, and the bar that shows the innermost. Whoever writes holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.steps: list[_Step] = []
        self.noted: _Step | None = None
        """The work that the latest note announced, until a step begins or ends."""
        self.last_output = time.monotonic()
        self.has_heartbeat = False
        self._bar: Live | None = None

    def show_step(self, as_bar: bool) -> None:
        with self.lock:
            silence = time.monotonic() - self.last_output
            current = self.noted or next(reversed(self.steps), None)
            if current and as_bar and silence >= _SILENCE_BEFORE_BAR:
                self._draw_bar(current)
            elif current and silence >= LONGEST_SILENCE:
                write(str(current), sys.stderr)

    def erase_bar(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _draw_bar(self, shown: _Step) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if not self._bar:
            console = Console(file=sys.stderr)
            self._bar = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._bar.start()
        line, text = Table.grid(padding=(0, 1)), Text(escaped(" ".join(str(shown).split())))
        text.truncate(max(self._bar.console.width - 22, 1), overflow="ellipsis")
        line.add_row(ProgressBar(shown.total, shown.done + shown.part, width=20), text)
        self._bar.update(line, refresh=True)


_display = _Display()


def _is_terminal(stream: TextIO) -> bool:
    """Return whether rich can draw on the stream. The guard may be installed without rich."""
    return stream.isatty() and os.environ.get("TERM") != "dumb" and find_spec("rich") is not None


@contextmanager
def paused() -> Iterator[None]:
    """Keep progress off the screen, so that something else can write there or ask for a passphrase."""
    with _display.lock:
        _display.erase_bar()
        try:
            yield
        finally:
            _display.last_output = time.monotonic()


def write(text: str, stream: TextIO, styles: Mapping[str, str] | None = None) -> None:
    """Print escaped text. On a terminal, whatever matches a pattern in `styles` gets that pattern's rich style."""
    with paused():
        if not styles or os.environ.get("NO_COLOR") or not _is_terminal(stream):
            return print(printable(text), file=stream, flush=True)
        from rich.console import Console
        from rich.text import Text

        styled = Text(printable(text))
        for pattern, style in styles.items():
            styled.highlight_regex(f"(?m){pattern}", style)
        Console(file=stream, soft_wrap=True).print(styled)


def note(message: str) -> None:
    """Say on stderr what is about to happen. Unless it is a warning, a heartbeat repeats it while that takes long."""
    write(message, sys.stderr)
    if not message.lower().startswith("warning"):
        _display.noted = _Step(message.partition("\n")[0])


@contextmanager
def step(label: str, total: int | None = None) -> Iterator[_Step]:
    """Name the work inside the block, such as "loading the model". Nothing is printed unless it proves slow."""
    current = _Step(label, total)
    _display.steps.append(current)
    _display.noted = None
    try:
        yield current
    finally:
        _display.steps.remove(current)
        _display.noted = None


def progress(items: Sequence[T], label: str, every: float = 3.0) -> Iterator[T]:
    """Yield `items` as one step. Without a heartbeat, say between items how far it has come, once it proves slow."""
    last_note = time.monotonic()
    with step(label, len(items)) as current:
        for item in items:
            if not _display.has_heartbeat and time.monotonic() - last_note >= every:
                write(str(current), sys.stderr)
                last_note = time.monotonic()
            yield item
            current.done, current.part, _display.noted = current.done + 1, 0, None


def parts(items: Sequence[T]) -> Iterator[T]:
    """Yield `items` as equal parts of the current step's next item, which gives a better guess of the time left."""
    for number, item in enumerate(items):
        if _display.steps:
            _display.steps[-1].part = number / len(items)
        yield item


@contextmanager
def heartbeat(label: str) -> Iterator[None]:
    """Show the current step, or else `label`, for as long as the block runs. The thread ends with the block."""
    if _display.has_heartbeat:
        with step(label):
            yield
        return
    finished, as_bar = threading.Event(), _is_terminal(sys.stderr)

    def show_until_finished() -> None:
        while not finished.wait(_REDRAW_SECONDS):
            _display.show_step(as_bar)

    thread = threading.Thread(target=show_until_finished, name="parity heartbeat", daemon=True)
    _display.has_heartbeat, _display.last_output = True, time.monotonic()
    thread.start()
    try:
        with step(label):
            yield
    finally:
        finished.set()
        thread.join()
        _display.has_heartbeat = False
        _display.erase_bar()
