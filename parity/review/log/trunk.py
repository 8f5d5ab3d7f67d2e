"""Finding where a branch left the trunk, which is the branch that it will merge into."""

from parity.errors import BadInput
from parity.host.git import Repository

_TRUNKS = ("origin/HEAD", "origin/main", "origin/master", "main", "master")


def merge_base(repository: Repository, ref: str) -> tuple[str, str]:
    """Return the commit that `ref` names, and the commit at which HEAD left it."""
    if repository.is_shallow():
        raise BadInput(
            "this is a shallow clone, which hides history. "
            "Run `git fetch --unshallow`, or check out with fetch-depth: 0."
        )
    if not (tip := repository.commit(ref)):
        raise BadInput(f"unknown base '{ref}'. Fetch it, or name a commit that this clone has, such as origin/main.")
    if not (base := repository.ask("merge-base", tip, "HEAD")):
        raise BadInput(f"HEAD shares no history with the base '{ref}'. Name the branch that this one will merge into.")
    return tip, base


def fork_point(repository: Repository, head: str) -> str | None:
    """Return where HEAD left the trunk, or None if no trunk is known or HEAD is a trunk without a remote."""
    for trunk in _TRUNKS:
        if fork := repository.ask("merge-base", trunk, head):
            return fork if fork != head or trunk.startswith("origin/") else None
    return None
