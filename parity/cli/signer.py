"""`parity signer`: who may sign diagnoses, revisions and reviews."""

from pathlib import Path
from typing import Annotated

import typer

from parity.cli.common import Json, Key, find_workspace, group, say, say_json, say_lines
from parity.cli.review import Reason

app = group("Edit the list of people who may sign.")

Who = Annotated[str, typer.Argument(metavar="WHO", help="One person, usually by e-mail address.")]
PublicKey = typer.Argument(metavar="PUBLIC_KEY_FILE", help="An SSH public key, such as ~/.ssh/id_ed25519.pub.")
_NEXT_STEP = "The first signers land without review. Any later change needs `parity revise --reason TEXT`."


@app.command()
def add(who: Who, key_file: Annotated[Path, PublicKey], as_json: Json = False) -> None:
    """List a person's key in specs/signers."""
    from parity.review.actions.signers import add_signer

    signer = add_signer(find_workspace(), who, key_file)
    if as_json:
        return say_json({"signer": signer.name, "fingerprint": signer.fingerprint})
    say(f"added {signer.name} ({signer.fingerprint}). {_NEXT_STEP}")


@app.command()
def retire(who: Who, key_file: Annotated[Path | None, PublicKey] = None, as_json: Json = False) -> None:
    """Retire one of a person's keys, or all. It stays listed, so that what it signed still verifies."""
    from parity.review.actions.signers import retire_signer

    retired = retire_signer(find_workspace(), who, key_file)
    if as_json:
        return say_json({"retired": [{"signer": each.name, "fingerprint": each.fingerprint} for each in retired]})
    say_lines([*(f"retired {each.name} ({each.fingerprint})" for each in retired), "next: parity revise --reason TEXT"])


@app.command()
def recover(
    who: Who, key_file: Annotated[Path, PublicKey], reason: Reason, key: Key = None, as_json: Json = False
) -> None:
    """Replace a lost key when too few signers are left to review that. Reports show it from then on."""
    from parity.review.actions.signers import recover

    recovery = recover(find_workspace(), who, key_file, reason, key)
    if as_json:
        return say_json({"id": recovery.id})
    say(f"signed recovery {recovery.short}. The guard blocks it, so an administrator must merge it on its own.")
