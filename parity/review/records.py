"""The guard's rules for the record itself: it only grows, and what is added to it is sound."""

from collections.abc import Iterator
from dataclasses import dataclass
from shlex import quote
from typing import Any

from parity.host.git import Repository
from parity.review.book import Book
from parity.review.events import RECORD, Filed, is_intact
from parity.review.state import closing_flaw
from parity.review.trust import Trust
from parity.schema.review import Closing, Diagnosis, Failure, Review, Revision, Signed
from parity.workspace.root import Workspace
from parity.workspace.signers import read_signers
from parity.workspace.tree import CommitTree


@dataclass(frozen=True, slots=True)
class Violation:
    path: str
    """Relative to the workspace."""
    rule: str
    message: str


def damaged_records(
    workspace: Workspace, repository: Repository, base: CommitTree, tip: str, differing: set[str]
) -> list[Violation]:
    """Records of the merge base, or of any commit since, that are gone or no longer match their names."""
    committed = {path: (base.commit, base.prefix) for path in differing if base.has(path)}
    for prefix in {base.prefix, repository.prefix}:
        added = repository.ever_committed(f"{tip}..HEAD", [prefix + "findings"])
        committed |= {path.removeprefix(prefix): (commit, prefix) for path, commit in added.items()}
    violations = []
    for path in sorted(filter(RECORD.fullmatch, {*committed, *differing})):
        exists = workspace.has(path)
        if exists and is_intact(workspace, path):
            continue
        if path in committed:
            commit, prefix = committed[path]
            restore = f"git checkout {commit[:12]} -- {quote(path)}"
            if prefix != repository.prefix:
                restore = f"git show {commit[:12]}:{quote(prefix + path)} > {quote(path)}"
            fate = "edited" if exists else "deleted"
            message = f"a committed record was {fate}. Records stay, even through a revert. Restore it: `{restore}`."
            violations.append(Violation(path, "record-changed", message))
        elif exists:
            violations.append(
                Violation(path, "record-changed", "this record does not have the hash that names it. Undo the edit.")
            )
    return violations


def unsound_events(book: Book, workspace: Workspace, has_signers: bool) -> Iterator[Violation]:
    """Only new events are held to today's signers."""
    newcomers = None if has_signers else Trust([signer for signer in read_signers(workspace) if signer.active])
    for filed in book.events.values():
        if filed.id not in book.trust.landed and (found := _flaw(book, filed, newcomers)):
            yield Violation(filed.path, *found)


def _flaw(book: Book, filed: Filed[Any], newcomers: Trust | None) -> tuple[str, str] | None:
    event = filed.event
    redo = "Sign again with a key that the base lists, and leave this file out of the branch's commits."
    if isinstance(event, Closing) and (flaw := closing_flaw(book, filed)):
        return (
            "unreviewed-closing",
            f"this closes {filed.folder}, but {flaw}. "
            "Only a passing `parity run` after an approved diagnosis closes a finding.",
        )
    if isinstance(event, Revision) and event.recovery:
        return (
            "recovery",
            "a recovery replaces the signers without their review, "
            "so only an administrator can merge it, past this check.",
        )
    if isinstance(event, Review) and newcomers:
        return "first-signers", "the first signers approve nothing in the change that adds them. Land them first."
    if isinstance(event, Signed) and (flaw := (newcomers or book.trust).flaw(filed)):
        return "bad-signature", f"{flaw}. {redo}"
    if isinstance(event, Review) and event.decision == "approve":
        subject: Filed[Any] | None = book.events.get(event.subject)
        if subject is None or not isinstance(subject.event, Signed):
            return "missing-record", f"it approves {event.subject[:12]}, which is not here. Commit that file too."
        if not book.trust.may_review(filed, subject):
            return (
                "self-approval",
                f"{filed.signer} approves their own work. A second signer must, and this file must go.",
            )
    named = [event.receipt] if isinstance(event, Failure) else event.evidence if isinstance(event, Diagnosis) else []
    for receipt in named:
        if book.receipt(filed.folder, receipt) is None:
            return (
                "missing-record",
                f"its receipt {receipt[:12]} is missing. Commit the whole of findings/{filed.folder}/.",
            )
    return None
