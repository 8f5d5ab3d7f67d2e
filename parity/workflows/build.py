"""A target's `build` command, for a tree that nobody has built yet."""

from parity.errors import CannotRun
from parity.host.console import note
from parity.host.process import Child, describe_exit
from parity.schema.row import Target
from parity.workspace.root import Workspace


def build(workspace: Workspace, target: Target) -> None:
    """A build that fails says nothing about parity with the golden."""
    if not target.build:
        return
    note(f"building: {' '.join(target.build)}")
    child = Child(target.build, workspace.root, target.env)
    try:
        status = child.wait(None)
    finally:
        child.stop()
    if status:
        raise CannotRun(f"the build {describe_exit(status)}. {child.tail()}".strip())
