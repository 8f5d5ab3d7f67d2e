"""Whose signatures count."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from parity.errors import CannotRun
from parity.host.console import note
from parity.host.files import write_atomic
from parity.review.signing.signatures import signing_key, verify
from parity.schema.keys import SIGNERS_KEY
from parity.schema.review import Change, Revision, Signed, StoredEvent
from parity.workspace.signers import SIGNERS, Signer, parse_signers


@dataclass(frozen=True)
class Trust:
    """The signers and the policy that signatures are judged by. It never changes: `including` returns a wider one."""

    signers: frozenset[Signer]
    self_review: bool = False
    landed: frozenset[str] = frozenset()
    """Events that the guard passed when they landed, and does not check against today's signers."""
    cache: Path | None = None
    """A folder that remembers which signatures have verified. Without it, a missing ssh-keygen is an error."""
    _verified: dict[str, bool] = field(default_factory=dict, compare=False, repr=False)

    def including(self, signers: Iterable[Signer], *, self_review: bool = False) -> "Trust":
        """Return a trust that also accepts these signers and, if `self_review` is set, approvals of one's own work."""
        return replace(self, signers=self.signers.union(signers), self_review=self.self_review or self_review)

    def why_untrusted(self, stored: StoredEvent[Signed]) -> str | None:
        """Return why an event's signature does not count, or None if it does."""
        if stored.id in self.landed:
            return None
        if (signature := stored.event.signature) is None:
            return "it is not signed"
        key = signing_key(signature.ssh)
        signer = next((each for each in self.signers if (each.name, each.key) == (signature.signer, key)), None)
        if signer is None:
            return f"it is signed as {signature.signer} with a key that is not current in {SIGNERS}"
        if stored.id not in self._verified:
            self._verified[stored.id] = self._verify(stored, signer, signature.ssh)
        return None if self._verified[stored.id] else "its signature does not verify"

    def _verify(self, stored: StoredEvent[Signed], signer: Signer, signature: str) -> bool:
        if self.cache is None:
            return verify(signer, signature, stored.message)
        if (marker := self.cache / stored.id).exists():
            return True
        try:
            is_valid = verify(signer, signature, stored.message)
        except CannotRun as error:
            note(f"warning: {error} Until OpenSSH is installed, {stored.short} counts as unsigned.")
            return False
        if is_valid:
            with suppress(OSError):  # in a read-only clone, the signature is just verified again next time
                write_atomic(marker, b"")
        return is_valid

    def may_review(self, review: StoredEvent[Signed], subject: StoredEvent[Signed]) -> bool:
        """Return whether the review's signer may approve the subject, which usually must be somebody else's."""
        if not same_person(review, subject) or self.self_review or review.id in self.landed:
            return True
        # A sole signer may approve adding the second one. The guard checks that `before` matches the base.
        changes = subject.event.changes if isinstance(subject.event, Revision) else []
        if [change.key for change in changes] != [SIGNERS_KEY]:
            return False
        return len({signer.name.casefold() for signer in signers_before(changes[0]) if signer.active}) == 1


def same_person(one: StoredEvent[Signed], other: StoredEvent[Signed]) -> bool:
    """Return whether two events are signed with the same key or under the same name."""
    keys = {signing_key(each.event.signature.ssh) if each.event.signature else "" for each in (one, other)}
    return len(keys) == 1 or one.signer.casefold() == other.signer.casefold()


def signers_before(change: Change) -> list[Signer]:
    """Return the signers from before a change of the signers. Any other change gives none."""
    return parse_signers("\n".join(change.before or ())) if change.key == SIGNERS_KEY else []


def active_signers(signers: Iterable[Signer]) -> frozenset[Signer]:
    """Return the signers whose keys may sign today."""
    return frozenset(signer for signer in signers if signer.active)
