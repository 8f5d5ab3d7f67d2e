"""The files under findings/: events, and the receipts that they name."""

import re
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from parity.errors import BadInput
from parity.ledger.receipts import StoredReceipt
from parity.schema.codec import canonical, convert, digest, parse_json, plain, readable
from parity.schema.review import AnyEvent, Event, Signed
from parity.workspace.root import Workspace
from parity.workspace.tree import Tree

E = TypeVar("E", bound=Event, covariant=True)

REVISIONS = "revisions"
"""The folder of revisions and their reviews. Every other folder is a finding."""
RECORD = re.compile(r"findings/(?P<folder>[^/]+)/(?P<receipt>receipts/)?(?P<id>[0-9a-f]{64})\.json")


@dataclass(frozen=True)
class StoredEvent(Generic[E]):
    """An event in its place. `content` is its JSON as stored, which is what the ID and the signature cover."""

    id: str
    folder: str
    event: E
    content: dict[str, Any]

    @classmethod
    def of(cls, folder: str, event: Any) -> "StoredEvent[Any]":
        return cls(digest(content := plain(event)), folder, event, content)

    @property
    def path(self) -> str:
        return f"findings/{self.folder}/{self.id}.json"

    @property
    def short(self) -> str:
        return self.id[:12]

    @property
    def message(self) -> bytes:
        return canonical({key: value for key, value in self.content.items() if key != "signature"})

    @property
    def signer(self) -> str:
        return self.event.signature.signer if isinstance(self.event, Signed) and self.event.signature else ""


def receipt_path(folder: str, receipt: str) -> str:
    return f"findings/{folder}/receipts/{receipt}.json"


def event_id(path: str) -> str:
    return path.rpartition("/")[2].removesuffix(".json")


def event_paths(tree: Tree) -> list[str]:
    return [path for path in tree.list("findings") if (match := RECORD.fullmatch(path)) and not match["receipt"]]


def is_intact(tree: Tree, path: str) -> bool:
    """Whether a record still has the digest that names it."""
    if tree.is_link(path):
        return False
    data = tree.read(path)
    try:
        return path.endswith(f"/{digest(parse_json(data, path))}.json")
    except BadInput:
        return False


def read_event(tree: Tree, path: str) -> StoredEvent[Event]:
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


def write_event(workspace: Workspace, filed: StoredEvent[Event], receipts: list[StoredReceipt] | None = None) -> None:
    """Receipts go first, so that an interrupted write leaves no event that names a missing one."""
    for sealed in receipts or ():
        workspace.write(receipt_path(filed.folder, sealed.id), sealed.data)
    workspace.write(filed.path, readable(filed.content))
