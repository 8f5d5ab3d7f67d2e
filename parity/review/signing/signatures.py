"""Signing and verifying with `ssh-keygen -Y`. Messages go through stdin, so no stale .sig file can be read."""

import base64
import os
import shutil
import tempfile
from pathlib import Path

from parity.errors import BadInput
from parity.host import console, process
from parity.workspace.root import Workspace
from parity.workspace.signers import NAMESPACE, Signer

_KEY_LENGTH = slice(10, 14)
"""In an SSH signature, the magic word and the version are followed by the length of the public key."""


def sign(workspace: Workspace, key: Path | None, message: bytes) -> str:
    """Return an SSH signature of a message, made with `key` or else with git's user.signingkey."""
    chosen = str(key or (workspace.repository and workspace.repository.ask("config", "user.signingkey")) or "")
    if not chosen:
        raise BadInput("no key to sign with. Pass --key KEY, or set git's user.signingkey to an SSH key.")
    with tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        path = Path(chosen).expanduser()
        if not key and chosen.startswith(("key::", "ssh-")) and not path.exists():
            # git allows the public key itself here, with the private half in an agent.
            (path := Path(scratch, "key.pub")).write_text(chosen.removeprefix("key::") + "\n")
        if not path.is_file():
            raise BadInput(f"the key {chosen} is not a file. parity signs with an SSH key: pass --key KEY.")
        with console.paused():  # ssh-keygen may ask for a passphrase
            argv = ["ssh-keygen", "-Y", "sign", "-n", NAMESPACE, "-f", str(path.absolute())]
            done = process.run(argv, stdin=message, env=_prompt_settings())
    if done.returncode or not signing_key(signature := done.stdout.decode().replace("\r\n", "\n")):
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
