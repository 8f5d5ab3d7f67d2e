"""SSH signatures, and whose signatures count.

Messages reach `ssh-keygen -Y` through stdin, so no stale .sig file can be read.
"""

import base64
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from parity.errors import BadInput, CannotRun
from parity.store.host import process
from parity.store.host.console import note, paused
from parity.store.host.files import write_atomic
from parity.store.records.keys import POLICY_KEY, SIGNERS_KEY
from parity.store.records.review import Change, Revision, Signed, StoredEvent
from parity.store.workspace.root import Workspace
from parity.store.workspace.signers import NAMESPACE, POLICY, SIGNERS, Signer, parse_signers

_KEY_LENGTH = slice(10, 14)
"""In an SSH signature, the magic word and the version are followed by the length of the public key."""
WORKING_ALONE = (
    "There is only one signer. First land a change of its own that adds a second (`parity signer add WHO "
    f"PUBLIC_KEY_FILE`) or puts `self_review = true` in {POLICY}. A sole signer can revise and approve either alone."
)


def sign(workspace: Workspace, key: Path | None, message: bytes) -> str:
    """Return an SSH signature of a message, made with `key` or else with git's user.signingkey."""
    chosen = str(key or (workspace.repository and workspace.repository.ask("config", "user.signingkey")) or "")
    if not chosen:
        raise BadInput("no key to sign with. Pass --key KEY, or set git's user.signingkey to an SSH key.")
    with tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        path = Path(chosen).expanduser()
        if not key and chosen.startswith(("key::", "ssh-")) and not path.exists():
            # git allows the public key itself here, with the private half in an agent.
            path = Path(scratch, "key.pub")
            path.write_text(chosen.removeprefix("key::") + "\n")
        if not path.is_file():
            raise BadInput(f"the key {chosen} is not a file. parity signs with an SSH key: pass --key KEY.")
        with paused():  # ssh-keygen may ask for a passphrase
            argv = ["ssh-keygen", "-Y", "sign", "-n", NAMESPACE, "-f", str(path.absolute())]
            done = process.run(argv, stdin=message, env=_prompt_settings())
    signature = "" if done.returncode else done.stdout.decode().replace("\r\n", "\n")
    if not signing_key(signature):
        reason = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
        if "passphrase" in reason and not _has_terminal():
            reason += ". There is no terminal to ask on, so load the key with `ssh-add` and pass its .pub file."
        raise BadInput(f"ssh-keygen cannot sign with {chosen}: {reason}")
    return signature


def _prompt_settings() -> dict[str, str]:
    """Return the variables that make ssh-keygen ask on the terminal, unless the user has set up an askpass program.

    Its stdin is the message, so with DISPLAY set it would try such a program even where there is none.
    """
    is_set_up = os.environ.get("SSH_ASKPASS_REQUIRE") or shutil.which(os.environ.get("SSH_ASKPASS", ""))
    return {"SSH_ASKPASS_REQUIRE": "never"} if _has_terminal() and not is_set_up else {}


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        return False
    return True


def signing_key(signature: str) -> str:
    """Return the public key that a signature names, in base64. Only `verify` shows that this key made it."""
    try:
        blob = base64.b64decode("".join(signature.strip().splitlines()[1:-1]))
    except ValueError:
        return ""
    return base64.b64encode(blob[_KEY_LENGTH.stop :][: int.from_bytes(blob[_KEY_LENGTH])]).decode()


def verify(signer: Signer, signature: str, message: bytes) -> bool:
    """Return whether a signer's key made this signature of the message."""
    with tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        allowed, detached = Path(scratch, "allowed"), Path(scratch, "signature")
        allowed.write_text(f"signer {signer.kind} {signer.key}\n")
        detached.write_bytes(signature.encode(errors="replace"))
        argv = ["ssh-keygen", "-Y", "verify", "-n", NAMESPACE, "-I", "signer", "-f", str(allowed), "-s", str(detached)]
        return process.run(argv, stdin=message).returncode == 0


@dataclass(frozen=True)
class Trust:
    """The signers and the policy that signatures are judged by. It never changes: `including` returns a wider one."""

    signers: frozenset[Signer]
    self_review: bool = False
    landed: frozenset[str] = frozenset()
    """Events that the guard passed when they landed, and does not check against today's signers."""
    cache: Path | None = None
    """A folder that remembers which signatures have verified. Without it, a missing ssh-keygen is an error."""
    sole_signer: bool = False
    """Only one person can sign, so nobody else could approve their turning on `self_review`."""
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
        marker = self.cache / stored.id
        if marker.exists():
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
        changes = subject.event.changes if isinstance(subject.event, Revision) else []
        return bool(changes) and all(map(self._sole_signer_may_approve, changes))

    def _sole_signer_may_approve(self, change: Change) -> bool:
        """Return whether a change is one of a sole signer's two ways forward: a second signer, or `self_review`."""
        if change.key == POLICY_KEY:
            return self.sole_signer and allows_self_review(change.after)
        return has_one_person(signers_before(change))  # the guard checks that `before` matches the base


def allows_self_review(policy: object) -> bool:
    """Return whether a policy, as a revision shows it, has `self_review` turned on."""
    return isinstance(policy, dict) and bool(policy.get("self_review"))


def has_one_person(signers: Iterable[Signer]) -> bool:
    """Return whether exactly one person has a key that may sign today."""
    return len({signer.name.casefold() for signer in signers if signer.active}) == 1


def advice_without_a_key(signers: Iterable[Signer]) -> str:
    """Return what a contributor who cannot sign does in place of a command that signs."""
    names = ", ".join(sorted({signer.name for signer in signers if signer.active}))
    return f"If you have no key in {SIGNERS}, push your branch and ask a signer to sign on it: {names}."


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
