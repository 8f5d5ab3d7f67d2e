"""The files under findings/: events, and the receipts that they name, whole or abridged."""

import re
from typing import Any, cast

from msgspec.structs import replace

from parity.errors import BadInput
from parity.store.ledger.receipts import StoredReceipt, to_stored
from parity.store.records.codec import convert, digest, parse_json, readable
from parity.store.records.judgement import Problem
from parity.store.records.review import AnyEvent, Event, StoredEvent
from parity.store.workspace.root import Workspace
from parity.store.workspace.tree import Tree

REVISIONS = "revisions"
"""The folder of revisions and their reviews. Every other folder is a finding."""
RECORD = re.compile(r"findings/(?P<folder>[^/]+)/(?P<receipt>receipts/)?(?P<id>[0-9a-f]{64})\.json")


def receipt_path(folder: str, receipt: str) -> str:
    return f"findings/{folder}/receipts/{receipt}.json"


def event_id(path: str) -> str:
    return path.rpartition("/")[2].removesuffix(".json")


def event_paths(tree: Tree) -> list[str]:
    return [path for path in tree.list("findings") if (match := RECORD.fullmatch(path)) and not match["receipt"]]


def is_intact(tree: Tree, path: str) -> bool:
    """Return whether a record still has the digest that names it."""
    if tree.is_link(path):
        return False
    data = tree.read(path)
    try:
        return path.endswith(f"/{digest(parse_json(data, path))}.json")
    except BadInput:
        return False


def read_event(tree: Tree, path: str) -> StoredEvent[Event]:
    """Read an event, and raise BadInput if its file was edited or moved."""
    _, folder, name = path.removesuffix(".json").split("/")
    content = parse_json(tree.read(path), tree.label(path))
    if digest(content) != name:
        raise BadInput(
            f"{tree.label(path)} was edited, and records never change. Restore it: `git checkout -- {path}`."
        )
    event: Event = convert(content, cast(Any, AnyEvent), tree.label(path))
    if getattr(event, "finding", folder) != folder:
        raise BadInput(f"{tree.label(path)} belongs to another finding. Move it back.")
    return StoredEvent(name, folder, event, content)


def spare_copies(workspace: Workspace) -> Workspace:
    """Return where each finding's first failure is written first, out of the reach of `git clean`."""
    return Workspace(workspace.state / "spare")


def write_event(workspace: Workspace, stored: StoredEvent[Event], receipts: list[StoredReceipt] | None = None) -> None:
    """Write an event after its receipts, so that an interrupted write leaves no event that names a missing one."""
    write_receipts(workspace, stored.folder, receipts or [])
    workspace.write(stored.path, readable(stored.content))


def write_receipts(workspace: Workspace, folder: str, receipts: list[StoredReceipt]) -> None:
    for receipt in receipts:
        workspace.write(receipt_path(folder, receipt.id), receipt.data)


def abridged(stored: StoredReceipt) -> StoredReceipt:
    """Return a copy without the outputs, with each prompt's first divergence and each case's first problem of a kind.

    A receipt that this would not halve is returned whole.
    """
    receipt, judgement = stored.receipt, stored.receipt.judgement
    if not receipt.outputs:
        return stored
    problems: dict[tuple[str, str | None], Problem] = {}
    for problem in judgement.problems:
        problems.setdefault((problem.code, problem.case), problem)
    prompts = [replace(each, divergences=each.divergences[:1]) for each in judgement.prompts]
    judgement = replace(judgement, prompts=prompts, problems=list(problems.values()))
    short = to_stored(
        replace(receipt, outputs=[], scores=None, uncommitted=None, judgement=judgement, abridges=stored.id)
    )
    return short if 2 * len(short.data) <= len(stored.data) else stored
