"""A target's `build` command, which comes before every run so that no old binary is credited to new sources."""

from parity.errors import CannotRun, DidNotStart
from parity.host.console import note
from parity.host.process import Child, describe_exit
from parity.schema.row import Target
from parity.workspace.root import Workspace


def build(workspace: Workspace, target: Target) -> None:
    """A build that fails says nothing about parity with the golden."""
    if not target.build:
        return
    note(f"building: {' '.join(target.build)}")
    try:
        child = Child(target.build, workspace.root, target.env)
    except CannotRun as error:
        raise DidNotStart(str(error)) from None
    try:
        status = child.wait(None)
    finally:
        child.stop()
    if status:
        raise DidNotStart(f"the build {describe_exit(status)}. {child.tail()}".strip())
