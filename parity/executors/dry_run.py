"""`--dry-run`: the command that would run a job, for a batch scheduler or for running by hand."""

from parity.executors.container import container_command
from parity.executors.profiling import profiler_command
from parity.executors.worker import worker_command
from parity.workspace.images import pinned_image
from parity.workspace.job import JobSpec


def job_command(job: JobSpec) -> list[str]:
    """Return a command that leaves the job's receipt in .parity/jobs/, for `parity ingest`."""
    folder = job.workspace.root / ".parity/jobs" / f"{job.row_name}.{job.target_name}"
    # What would make the job refuse to start is reported now.
    pinned_image(job)
    if job.options.runtime:
        return container_command(job, folder)
    if job.options.profile:
        profiler_command(job, folder)
    return worker_command(job, folder)
