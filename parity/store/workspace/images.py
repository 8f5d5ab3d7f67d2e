"""The container images of `specs/runtimes.toml`: which one a target is pinned to, and which one a run was made in."""

import re
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from parity.errors import BadInput, unknown
from parity.store.host.sdk import PINNED_IMAGE
from parity.store.records.codec import FORMAT, Name, Record, check_tables, convert, parse_toml
from parity.store.records.labels import Label
from parity.store.records.receipt import Identity, Receipt
from parity.store.records.row import Backend
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.tree import Tree

RUNTIMES_PATH = "specs/runtimes.toml"
ImageProof = Literal["verified", "declared"]
"""Whether the container engine confirmed the image's digest, or only PARITY_IMAGE named it."""


class RuntimeImage(Record):
    image: str
    backend: Backend
    description: str = ""
    default: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(PINNED_IMAGE, self.image):
            raise ValueError("A tag can move, so 'image' must end in a digest: REPO[:TAG]@sha256: and 64 hex digits")


class Runtimes(Record):
    runtimes: dict[Name, RuntimeImage] = {}
    format: int = FORMAT

    def __post_init__(self) -> None:
        defaults: dict[str, str] = {}
        for name, runtime in self.runtimes.items():
            if runtime.default and (first := defaults.setdefault(runtime.backend, name)) != name:
                raise ValueError(f"Both '{first}' and '{name}' are the default for {runtime.backend}: keep one")


def read_runtimes(tree: Tree) -> dict[str, RuntimeImage]:
    """Return the workspace's runtimes by name. It need not have any."""
    if not tree.has(RUNTIMES_PATH):
        return {}
    where = tree.label(RUNTIMES_PATH)
    data = parse_toml(tree.read(RUNTIMES_PATH), where)
    convert({**data, "runtimes": {}}, Runtimes, where)  # A newer format is refused as a whole.
    check_tables(data.get("runtimes"), RuntimeImage, "runtime", where)
    return convert(data, Runtimes, where).runtimes


def runtime_for(runtimes: dict[str, RuntimeImage], backend: str, name: str | None, where: str) -> RuntimeImage | None:
    """Return the runtime called `name`, or else the backend's default. `where` names the asker in errors."""
    if name is None:
        return next((found for found in runtimes.values() if found.default and found.backend == backend), None)
    if name not in runtimes:
        raise unknown("runtime", name, runtimes, where)
    if runtimes[name].backend != backend:
        raise BadInput(f"{where}: the runtime '{name}' is for {runtimes[name].backend}, not {backend}. Name another.")
    return runtimes[name]


def pinned_image(job: JobSpec, read: Callable[[Workspace], dict[str, RuntimeImage]] = read_runtimes) -> str | None:
    """Return the image in which a pass counts. A dump, or somebody else's server, has none by default."""
    target = job.target
    if target.runtime is None and (target.dump or target.borrows_server):
        return None
    runtime = runtime_for(read(job.workspace), target.backend, target.runtime, job.table)
    return runtime.image if runtime else None


def named_runtime(workspace: Workspace, name: str) -> RuntimeImage:
    if name not in (runtimes := read_runtimes(workspace)):
        raise unknown("runtime", name, runtimes, RUNTIMES_PATH)
    return runtimes[name]


def with_image(receipt: Receipt, pinned: str | None, image: str | None, proof: ImageProof) -> Receipt:
    """Return the receipt with the image that it ran in, in place of whatever it or its engine said of that."""
    runtime = {name: value for name, value in receipt.identity.runtime.items() if name != "container"}
    labels = [label for label in receipt.labels if Label.of(label) not in (Label.IMAGE, Label.OUTSIDE_IMAGE)]
    if image:
        runtime["container"] = {"image": image, "digest": proof}
        labels.append(Label.IMAGE.text(_digest(image)[:23], proof))
    is_outside = pinned is not None and _digest(image) != _digest(pinned)
    if is_outside:
        labels.append(Label.OUTSIDE_IMAGE.text(_digest(pinned)[:23]))
    identity = replace(receipt.identity, runtime=runtime)
    return replace(receipt, identity=identity, labels=labels, partial=receipt.partial or is_outside)


def image_of(ran: Identity) -> tuple[str | None, ImageProof]:
    match ran.runtime.get("container"):
        case {"image": str(image), "digest": proof}:
            return image, "verified" if proof == "verified" else "declared"
    return None, "declared"


def ran_outside_image(pinned: str | None, ran: Identity) -> bool:
    return pinned is not None and _digest(pinned) != _digest(image_of(ran)[0])


def _digest(image: str | None) -> str:
    """The digest alone names an image, since a mirror serves the same one under another repository."""
    return (image or "").rpartition("@")[2]
