"""Whose signatures count."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import CannotRun
from parity.host.console import note
from parity.host.files import write_atomic
from parity.review.log.events import StoredEvent
from parity.review.signing.signatures import signing_key, verify
from parity.schema.review import Change, Revision, Signed
from parity.workspace.signers import SIGNERS, Signer, parse_signers


@dataclass
class Trust:
    signers: list[Signer]
    self_review: bool = False
    landed: frozenset[str] = frozenset()
    """Events that the guard passed when they landed, and does not check against today's signers."""
    cache: Path | None = None
    """Remembers the signatures that have verified. Without one, a missing ssh-keygen is an error."""
    _verified: dict[str, bool] = field(default_factory=dict)

    def flaw(self, filed: StoredEvent[Signed]) -> str | None:
        """Why an event's signature does not count."""
        if filed.id in self.landed:
            return None
        if (signature := filed.event.signature) is None:
            return "it is not signed"
        key = signing_key(signature.ssh)
        signer = next((each for each in self.signers if (each.name, each.key) == (signature.signer, key)), None)
        if signer is None:
            return f"it is signed as {signature.signer} with a key that is not current in {SIGNERS}"
        if filed.id not in self._verified:
            self._verified[filed.id] = self._verify(filed, signer, signature.ssh)
        return None if self._verified[filed.id] else "its signature does not verify"

    def _verify(self, filed: StoredEvent[Signed], signer: Signer, signature: str) -> bool:
        if self.cache is None:
            return verify(signer, signature, filed.message)
        if (mark := self.cache / filed.id).exists():
            return True
        try:
            good = verify(signer, signature, filed.message)
        except CannotRun as error:
            note(f"warning: {error} Until OpenSSH is installed, {filed.short} counts as unsigned.")
            return False
        if good:
            with suppress(OSError):  # in a read-only clone, the signature is just verified again next time
                write_atomic(mark, b"")
        return good

    def may_review(self, review: StoredEvent[Signed], subject: StoredEvent[Signed]) -> bool:
        if not same_person(review, subject) or self.self_review or review.id in self.landed:
            return True
        # A sole signer has nobody to ask, so may bring in the second. The guard holds `before` to the base.
        changes = subject.event.changes if isinstance(subject.event, Revision) else []
        if [change.key for change in changes] != ["signers"]:
            return False
        return len({signer.name.casefold() for signer in signers_before(changes[0]) if signer.active}) == 1


def same_person(one: StoredEvent[Signed], other: StoredEvent[Signed]) -> bool:
    keys = {signing_key(each.event.signature.ssh) if each.event.signature else "" for each in (one, other)}
    return len(keys) == 1 or one.signer.casefold() == other.signer.casefold()


def signers_before(change: Change) -> list[Signer]:
    return parse_signers("\n".join(change.before or ())) if change.key == "signers" else []
