"""The command line: parse, call, print.

Commands import what they need when they run, so that `--help` and `status` start at once.
"""

import atexit
import gc
import os
import signal
import sys
import threading
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from parity import __version__
from parity.cli import changelog, check, explain, kernel, results, review, rows, run
from parity.cli.common import say, say_json, stdout_kept_for_json
from parity.cli.help import CommandsByTask
from parity.errors import BAD_INPUT, BadInput, ParityError, brief
from parity.store.host.console import heartbeat, note, step

app = typer.Typer(cls=CommandsByTask, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for commands in (check.app, rows.app, run.app, results.app, explain.app, review.app):
    app.add_typer(commands)
app.add_typer(review.golden_app, name="golden")
app.add_typer(rows.importing_app, name="import")
app.add_typer(kernel.app, name="kernel")
app.add_typer(explain.layers_app, name="layers")
app.add_typer(review.signer_app, name="signer")
app.add_typer(changelog.app, name="changelog")


def _print_version(asked: bool) -> None:
    if asked:
        say(f"parity {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    context: typer.Context,
    folders: Annotated[
        list[Path] | None, typer.Option("-C", metavar="DIR", help="Run as if parity were started in DIR.")
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Check and track whether an LLM engine gives its users the model's tokens.

    Exit status: 0 passed, 1 failed or blocked, 2 bad usage or file, 3 could not run.
    """
    context.with_resource(step(f"still working on `parity {context.invoked_subcommand}`"))
    for folder in folders or ():
        try:
            os.chdir(folder)
        except OSError as error:
            raise BadInput(f"cannot change to {folder}: {error.strerror}.") from None


_commands = cache(typer.main.get_command)
"""Building the commands takes longer than many of them do, which counts where one process runs several."""


def execute(argv: list[str]) -> int:
    """Run one command and return its exit status. This is the one place where an error becomes a message."""
    try:
        with stdout_kept_for_json() if "--json" in argv and "--help" not in argv else nullcontext():
            _commands(app)(argv, prog_name="parity", obj=argv)
    except SystemExit as done:
        return int(done.code or 0)
    except ParityError as error:
        message, status = str(error), error.exit_status
    except OSError as error:
        message, status = f"{error.filename or 'cannot go on'}: {error.strerror or error}.", BAD_INPUT
    note(f"parity: {message}")
    if "--json" in argv:
        with suppress(OSError):  # stdout may be what failed, and stderr has the message
            say_json({"error": message})
    return status


_interrupted = threading.Event()


def _interrupt(*_: object) -> NoReturn:
    _interrupted.set()
    raise KeyboardInterrupt


def main() -> NoReturn:
    # Unwinding, unlike the default action, stops servers and removes scratch folders.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with heartbeat("starting"):
            status = execute(sys.argv[1:])
    except (Exception, KeyboardInterrupt) as error:  # Python's own exit status, 1, would read as a failed gate
        if _interrupted.is_set():  # an import that is interrupted may raise anything
            _exit(128 + signal.SIGINT)
        if os.environ.get("PARITY_TRACEBACK"):
            raise
        note(f"parity: internal error ({brief(error)}). Please report it, with the output under PARITY_TRACEBACK=1.")
        status = BAD_INPUT
    _exit(status)


def _exit(status: int) -> NoReturn:
    """Exit without tearing torch down, which takes most of a second. Exit handlers and threads still finish."""
    has_workers = any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread())
    if "torch" in sys.modules and not has_workers:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # spares the interpreter a last search for cycles
    sys.exit(status)
