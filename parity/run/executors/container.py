"""`--runtime NAME`: running a job in a pinned image, with docker or podman, or printing the command for `--dry-run`."""

import os
from pathlib import Path

from msgspec.structs import replace

from parity.errors import BadInput
from parity.run.executor import Executor
from parity.run.executors import in_image, worker
from parity.run.executors.local import profiler_command
from parity.run.executors.worker import worker_command
from parity.store.host import sdk
from parity.store.host.containers import Containers, Mount
from parity.store.host.files import user_cache
from parity.store.host.machine import RECORDED_VARIABLES
from parity.store.host.process import Child
from parity.store.host.python import PACKAGE, python_command
from parity.store.records.receipt import Receipt
from parity.store.workspace.images import named_runtime, pinned_image, with_image
from parity.store.workspace.job import JobSpec
from parity.store.workspace.source import describe_source

_HOME = Path("/opt/parity")
"""Where a container finds this copy of parity, so that the image need not hold one."""
_PASSED_VARIABLES = (*RECORDED_VARIABLES, "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")


class ContainerExecutor(Executor):
    def run(self, job: JobSpec) -> Receipt:
        pinned, image, containers = pinned_image(job), _image(job), Containers.find()
        containers.prepare(image, job.target.backend)
        # The image need not have git, so the sources are read here.
        source = describe_source(job.workspace, job.target.sources)
        with worker.answer_folder(job.workspace) as folder:
            command = container_command(job, folder)
            try:
                receipt = worker.wait_for_answer(Child(command, job.workspace.root), command[0], folder)
            finally:
                containers.remove(f"parity-{folder.name}")
        return with_image(replace(receipt, source=source), pinned, image, "verified")


def container_command(job: JobSpec, answer_folder: Path) -> list[str]:
    """Return the command that runs a job in its image, and make the cache folders that it mounts."""
    target, image = job.target, _image(job)
    _make_caches(job)
    variables = [f"{sdk.IMAGE_VARIABLE}={image}", "HOME=/tmp", "USER=parity", f"XDG_CACHE_HOME={user_cache().parent}"]
    variables += [f"HF_HUB_CACHE={_hub_cache()}"] if job.row.model.repo else []
    variables += [name for name in (*_PASSED_VARIABLES, target.api_key_env) if name and name in os.environ]
    start = Containers.find().command(
        f"parity-{answer_folder.name}", target.backend, _mounts(job), variables, host_network=target.borrows_server
    )
    request = worker.encode_request(job.with_options(runtime=None), answer_folder)
    python, *arguments = python_command(in_image.__name__, request, str(answer_folder), python="python3", home=_HOME)
    return [*start, f"--workdir={job.workspace.root}", f"--entrypoint={python}", image, *arguments]


def _image(job: JobSpec) -> str:
    if not (name := job.options.runtime):
        raise BadInput("the executor 'container' needs --runtime NAME.")
    runtime = named_runtime(job.workspace, name)
    if runtime.backend != job.target.backend:
        raise BadInput(f"the runtime '{name}' is for {runtime.backend}, and {job} is not.")
    return runtime.image


def _mounts(job: JobSpec) -> list[Mount]:
    workspace, pin, candidate = job.workspace, job.row.model, job.options.trial.candidate
    top = workspace.repository.top if workspace.repository else workspace.root
    mounts = [Mount(folder, folder, writable=True) for folder in (top, *_caches(job))]
    weights = pin.path and workspace.root / Path(pin.path).expanduser()
    quantized = job.target.quantized and workspace.root / Path(job.target.quantized).expanduser()
    quantized_folder = quantized and (quantized.parent if quantized.is_file() else quantized)
    needed = (job.options.weights, weights, quantized_folder, candidate and Path(candidate).parent)
    for folder in dict.fromkeys(each.resolve() for each in needed if each):
        if not any(folder.is_relative_to(mount.source) for mount in mounts) and folder.exists():
            mounts.append(Mount(folder, folder))
    return [Mount(_other_caches(), user_cache().parent, writable=True), *mounts, Mount(PACKAGE, _HOME / PACKAGE.name)]


def _caches(job: JobSpec) -> list[Path]:
    return [user_cache(), _hub_cache()] if job.row.model.repo else [user_cache()]


def _other_caches() -> Path:
    """Return the folder that is a container's XDG_CACHE_HOME, for whatever vLLM or a model's own code keeps there."""
    return user_cache() / "containers"


def _make_caches(job: JobSpec) -> None:
    """Make each cache and its mount point. Those that the container engine makes belong to root."""
    for cache in _caches(job):
        cache.mkdir(parents=True, exist_ok=True)
        if cache.is_relative_to(user_cache().parent):
            (_other_caches() / cache.relative_to(user_cache().parent)).mkdir(parents=True, exist_ok=True)


def _hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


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
