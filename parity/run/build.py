"""A target's `build` command, which comes before every run so that no old binary is credited to new sources."""

from parity.errors import CannotRun, DidNotStart
from parity.store.host.console import note, step
from parity.store.host.process import Child, describe_exit
from parity.store.records.row import Target
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace


def build(workspace: Workspace, target: Target) -> None:
    """Run the target's `build` command, if it has one. A build that fails gives no verdict and opens no finding."""
    if not target.build:
        return
    label = f"building: {' '.join(target.build)}"
    note(label)
    try:
        child = Child(target.build, workspace.root, target.env)
    except CannotRun as error:
        raise DidNotStart(str(error)) from None
    with step(label):
        status = child.run_to_end()
    if status:
        raise DidNotStart(f"the build {describe_exit(status)}. {child.tail()}".strip())


class Builds:
    """Runs each distinct `build` command once, however many targets share it."""

    def __init__(self) -> None:
        self._errors: dict[str, DidNotStart | None] = {}

    def built(self, job: JobSpec) -> JobSpec:
        """Return the job once its program is built, or raise the build's error. A job in an image builds there."""
        if not job.options.build or job.options.runtime:
            return job
        key = repr((job.target.build, job.target.env))
        if key not in self._errors:
            self._errors[key] = None
            try:
                build(job.workspace, job.target)
            except DidNotStart as error:
                self._errors[key] = error
        if failure := self._errors[key]:
            raise failure
        return job.with_options(build=False)
