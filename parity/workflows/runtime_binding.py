"""Binding a result to the image that it ran in."""

from typing import Literal

from msgspec.structs import replace

from parity.errors import BadInput, unknown
from parity.schema.receipt import Identity, Receipt
from parity.schema.runtime import RuntimeImage
from parity.workflows.plan import JobSpec
from parity.workspace.root import Workspace
from parity.workspace.rows import row_path
from parity.workspace.runtimes import RUNTIMES_PATH, read_runtimes, runtime_for

Evidence = Literal["verified", "declared"]
DIAGNOSTIC = "diagnostic"


def pinned_image(workspace: Workspace, task: JobSpec) -> str | None:
    """The image in which a pass counts. A dump, or somebody else's server, follows no default."""
    target = task.target
    if target.runtime is None and (target.path or target.borrows_server):
        return None
    where = f"{row_path(task.row_name)}: [targets.{task.target_name}]"
    runtime = runtime_for(read_runtimes(workspace), target.backend, target.runtime, where)
    return runtime.image if runtime else None


def named_runtime(workspace: Workspace, name: str) -> RuntimeImage:
    if name not in (runtimes := read_runtimes(workspace)):
        raise unknown("runtime", name, runtimes, RUNTIMES_PATH)
    return runtimes[name]


def tasks_for_runtime(workspace: Workspace, tasks: list[JobSpec], name: str | None) -> list[JobSpec]:
    """An image serves one backend."""
    if name is None:
        return tasks
    backend = named_runtime(workspace, name).backend
    if suited := [task for task in tasks if task.target.backend == backend]:
        return suited
    raise BadInput(f"the runtime '{name}' is for {backend}, and none of these targets is.")


def _label(image: str) -> str:
    """The digest alone names an image: a mirror serves the same one under another repository."""
    return f"image {image.rpartition('@')[2][:23]}"


def bind(receipt: Receipt, pinned: str | None, image: str | None, evidence: Evidence) -> Receipt:
    # An engine may report anything about its runtime, but not this.
    runtime = {name: value for name, value in receipt.identity.runtime.items() if name != "container"}
    labels = list(receipt.labels)
    if image:
        runtime["container"] = {"image": image, "digest": evidence}
        labels.append(f"{_label(image)}, {evidence}")
    elsewhere = pinned and (image or "").rpartition("@")[2] != pinned.rpartition("@")[2]
    if pinned and elsewhere:
        labels.append(f"{DIAGNOSTIC}: a pass counts only in {_label(pinned)} (see --runtime and PARITY_IMAGE)")
    identity = replace(receipt.identity, runtime=runtime)
    return replace(receipt, identity=identity, labels=labels, partial=receipt.partial or bool(elsewhere))


def left_its_image(workspace: Workspace, task: JobSpec, ran: Identity) -> bool:
    """Whether a run was made outside the image that is pinned now."""
    pinned, (image, _) = pinned_image(workspace, task), image_of(ran)
    return pinned is not None and _label(pinned) != _label(image or "")


def image_of(ran: Identity) -> tuple[str | None, Evidence]:
    match ran.runtime.get("container"):
        case {"image": str(image), "digest": evidence}:
            return image, "verified" if evidence == "verified" else "declared"
    return None, "declared"
