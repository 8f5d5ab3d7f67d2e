"""Editing the list of signers."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from parity.errors import BadInput, unknown
from parity.review.diff.changes import change_of
from parity.review.log.events import REVISIONS, write_event
from parity.review.log.working_log import WorkingEventLog
from parity.store.host.files import decode_text, read_bytes
from parity.store.records.codec import FORMAT, now
from parity.store.records.keys import SIGNERS_KEY
from parity.store.records.review import Revision, StoredEvent
from parity.store.workspace.protected import signers_item
from parity.store.workspace.root import Workspace
from parity.store.workspace.signers import SIGNERS, Signer, parse_public_key, parse_signers, read_signers

_HEADER = "# format 1: who may sign diagnoses, revisions and reviews. A retired key stays, with valid-before.\n"


def add_signer(workspace: Workspace, name: str, key_file: Path) -> Signer:
    signer = parse_public_key(name, read_bytes(key_file), str(key_file))
    with workspace.locked():
        workspace.write(SIGNERS, _with_signer(_text(workspace), signer).encode())
    return signer


def retire_signer(workspace: Workspace, name: str, key_file: Path | None) -> list[Signer]:
    """Retire one of a person's keys, or all of them."""
    key = key_file and parse_public_key(name, read_bytes(key_file), str(key_file)).key
    with workspace.locked():
        active = [each for each in read_signers(workspace) if each.active]
        retired = [each for each in active if each.name == name and key in (None, each.key)]
        if not retired:
            raise unknown("current signer or key of", name, {each.name for each in active}, SIGNERS)
        workspace.write(SIGNERS, _with_retired(_text(workspace), retired).encode())
    return retired


def recover(workspace: Workspace, name: str, key_file: Path, reason: str, key: Path | None) -> StoredEvent[Revision]:
    """Replace a person's lost keys when too few signers are left to review that. The guard blocks it, on purpose."""
    signer = parse_public_key(name, read_bytes(key_file), str(key_file))
    with workspace.locked():
        log, old = WorkingEventLog(workspace), read_signers(workspace)
        text = _with_signer(
            _with_retired(_text(workspace), [each for each in old if each.name == name and each.active]), signer
        )
        change = change_of(SIGNERS_KEY, signers_item(old), signers_item(parse_signers(text)))
        revision = Revision(reason, [change], recovery=True, format=FORMAT, created=now())
        stored = log.sign(REVISIONS, revision, key, about=revision)
        write_event(workspace, stored)
        workspace.write(SIGNERS, text.encode())
    return stored


def _text(workspace: Workspace) -> str:
    return decode_text(workspace.read(SIGNERS), SIGNERS) if workspace.has(SIGNERS) else _HEADER


def _with_signer(text: str, signer: Signer) -> str:
    for other in parse_signers(text):
        if other.key == signer.key:
            raise BadInput(f"{SIGNERS} already lists this key, for {other.name}. Each person needs a key of their own.")
    return f"{text.rstrip()}\n{signer.line}\n".lstrip()


def _with_retired(text: str, retired: list[Signer]) -> str:
    until = f'valid-before="{datetime.now(UTC):%Y%m%d}Z"'
    lines = []
    for line in text.split("\n"):
        listed = parse_signers(line)
        if any(each in retired for each in listed):
            lines += [(replace(each, options=until) if each in retired else each).line for each in listed]
        else:
            lines.append(line)
    return "\n".join(lines)
