"""GitHub Actions: what the runner says about this job, and annotations and summaries for it to show."""

import json
import os
import re
from pathlib import Path
from typing import Literal

from parity.errors import BadInput
from parity.store.host.console import note, printable
from parity.store.host.files import read_text

Level = Literal["error", "warning", "notice"]

_IN_MESSAGE = {ord("%"): "%25", ord("\r"): "%0D", ord("\n"): "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {ord(":"): "%3A", ord(","): "%2C"}
SUMMARY_LIMIT = 1 << 20
"""GitHub drops a step's whole summary if it has more bytes than this."""
_CUT = b"\n\nThe rest is cut for length. The job's log has it all.\n"
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$!\n]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
"""An underscore inside a word is no markup, and stays readable."""


def in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def annotation(
    level: Level, message: str, *, file: str | None = None, line: int | None = None, title: str | None = None
) -> str:
    """Return the workflow command that shows a message. Print it with `print`, since `say` and `note` escape it."""
    given = {"file": file, "line": line, "title": title}
    properties = ",".join(f"{name}={str(value).translate(_IN_PROPERTY)}" for name, value in given.items() if value)
    return "::" + printable(f"{level}{' ' if properties else ''}{properties}::{message.translate(_IN_MESSAGE)}")


def write_summary(markdown: str) -> None:
    """Add to the job's summary page, if this is a job. A summary that cannot be written changes no exit status."""
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    data = markdown.encode(errors="backslashreplace") + b"\n"
    try:
        with Path(path).open("ab") as file:
            room = SUMMARY_LIMIT - os.fstat(file.fileno()).st_size
            if len(data) <= room:
                file.write(data)
            elif room >= len(_CUT):
                file.write(data[: room - len(_CUT)].rpartition(b"\n")[0] + _CUT)
    except OSError as error:
        note(f"WARNING: cannot write the job summary to {path}: {error.strerror}.")


def pull_request_number() -> int | None:
    """Return the pull request that started this job. A push, a schedule or a merge queue has none."""
    if not in_actions():
        return None
    if path := os.environ.get("GITHUB_EVENT_PATH"):
        try:
            event = json.loads(read_text(Path(path)))
        except (ValueError, RecursionError):
            raise BadInput(f"the event file {path} is not valid JSON. Check GITHUB_EVENT_PATH.") from None
        match event:
            case {"pull_request": {"number": int(number)}} | {"issue": {"number": int(number), "pull_request": _}}:
                return number
    ref = re.fullmatch(r"refs/pull/([0-9]{1,9})/(?:merge|head)", os.environ.get("GITHUB_REF", ""))
    return int(ref[1]) if ref else None


def repository_url() -> str | None:
    if not in_actions() or not (name := os.environ.get("GITHUB_REPOSITORY")):
        return None
    return f"{os.environ.get('GITHUB_SERVER_URL') or 'https://github.com'}/{name}"


def checkout_path(path: Path) -> str:
    """Return a file's path from the top of its checkout, which is how an annotation must name it."""
    path = path.resolve()
    top = next((folder for folder in path.parents if (folder / ".git").exists()), None)
    top = top or Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    return (path.relative_to(top) if path.is_relative_to(top) else path).as_posix()


def code(text: str) -> str:
    """Return the text inside <code>, escaped so that GitHub makes no markup, mention or link of it, even in a table."""
    return "<code>" + _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(text)) + "</code>"
