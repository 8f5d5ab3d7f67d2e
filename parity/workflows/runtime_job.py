"""Where a job runs: in this process, in one of its own under a profiler or another ROCm tree, or in a container."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from parity.host import sdk
from parity.host.containers import Containers, Mount
from parity.host.files import user_cache
from parity.host.machine import RECORDED_VARIABLES
from parity.host.process import Child
from parity.host.python import PACKAGE, python_command
from parity.schema.receipt import Receipt
from parity.workflows.build import build
from parity.workflows.measure import LoadedTarget, RunOptions, measure
from parity.workflows.orders import answer, collect, outbox, read_order, write_order
from parity.workflows.plan import JobSpec, task_for
from parity.workflows.runtime_binding import bind, named_runtime, pinned_image, tasks_for_runtime
from parity.workflows.runtime_profile import profiler, recording
from parity.workspace.root import Workspace
from parity.workspace.source import SourceTree

_HOME = Path("/opt/parity")
"""Where a container finds this copy of parity, so that the image need not hold one."""
_PASSED = (*RECORDED_VARIABLES, "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")


def measure_job(workspace: Workspace, task: JobSpec, options: RunOptions) -> Receipt:
    pinned = pinned_image(workspace, task)
    if options.runtime is None:
        image = sdk.declared_image()
        if options.build:
            build(workspace, task.target)
        return bind(_on_this_machine(workspace, task, options), pinned, image, "declared")
    tasks_for_runtime(workspace, [task], options.runtime)
    image, containers = named_runtime(workspace, options.runtime).image, Containers.find()
    containers.prepare(image, task.target.backend)
    sources = SourceTree(workspace)
    for folder in _caches(task):
        folder.mkdir(parents=True, exist_ok=True)
    with outbox(workspace) as out:
        try:
            receipt = _collect(_container_command(workspace, task, options, out), workspace, {}, out)
        finally:
            containers.remove(f"parity-{out.name}")
    return bind(replace(receipt, source=sources.describe_run(task.target.sources)), pinned, image, "verified")


def dry_run(workspace: Workspace, task: JobSpec, options: RunOptions) -> list[str]:
    """Run by hand, the command leaves a receipt for `parity ingest` in .parity/jobs/."""
    pinned_image(workspace, task)
    out = workspace.root / ".parity/jobs" / f"{task.row_name}.{task.target_name}"
    if options.runtime:
        return _container_command(workspace, task, options, out, bound=True)
    if options.profile:
        profiler(task.target.backend, out, kernel=bool(task.row.kernel))
    return python_command(__name__, _order(workspace, task, options, out, bound=True))


def _on_this_machine(workspace: Workspace, task: JobSpec, options: RunOptions) -> Receipt:
    backend = task.target.backend
    if task.row.kernel or (backend == "cpu" and not options.profile):
        return _measure(workspace, task, options)
    env = sdk.job_environment(backend)
    if options.profile:
        with recording(workspace, backend, kernel=False) as profile:
            receipt = _apart(workspace, task, options, profile.command, env)
            return replace(receipt, labels=[*receipt.labels, profile.keep()])
    # The loader reads its search path only as a process starts.
    if "LD_LIBRARY_PATH" in env:
        return _apart(workspace, task, options, [], env)
    with _variables(env):
        return _measure(workspace, task, options)


def _measure(workspace: Workspace, task: JobSpec, options: RunOptions) -> Receipt:
    if task.row.kernel:
        from parity.workflows.kernel_run import measure_kernel

        return measure_kernel(workspace, task.row_name, task.row, task.target_name, options)
    receipt = measure(LoadedTarget.read(workspace, task.row_name, task.row, task.target_name), options)
    if task.target.backend == "rocm" and not task.target.url and not task.target.path and (rocm := sdk.find_rocm()):
        runtime = receipt.identity.runtime | {"rocm_tree": rocm.tree.name}
        return replace(receipt, identity=replace(receipt.identity, runtime=runtime))
    return receipt


def _apart(
    workspace: Workspace, task: JobSpec, options: RunOptions, wrapper: list[str], env: dict[str, str]
) -> Receipt:
    with outbox(workspace) as out:
        order = _order(workspace, task, options, out, prepared=True)
        return _collect([*wrapper, *python_command(__name__, order)], workspace, env, out)


def _order(workspace: Workspace, task: JobSpec, options: RunOptions, out: Path, **manner: bool) -> str:
    """For a process that is already where the job is to run."""
    return write_order(workspace.root, task, dataclasses.replace(options, runtime=None), out, **manner)


def _container_command(
    workspace: Workspace, task: JobSpec, options: RunOptions, out: Path, *, bound: bool = False
) -> list[str]:
    target, image = task.target, named_runtime(workspace, str(options.runtime)).image
    top = workspace.repository.top if workspace.repository else workspace.root
    mounts = [Mount(folder, folder, writable=True) for folder in (top, *_caches(task))]
    pin, candidate = task.row.model, options.kernel.candidate
    needed = [
        options.weights,
        pin.path and workspace.root / Path(pin.path).expanduser(),
        candidate and Path(candidate).parent,
    ]
    for folder in dict.fromkeys(each.resolve() for each in needed if each):
        if not any(folder.is_relative_to(mount.source) for mount in mounts) and folder.exists():
            mounts.append(Mount(folder, folder))
    mounts.append(Mount(PACKAGE, _HOME / PACKAGE.name))
    variables = [f"{sdk.IMAGE_VARIABLE}={image}", "HOME=/tmp", "USER=parity", f"XDG_CACHE_HOME={user_cache().parent}"]
    variables += [f"HF_HUB_CACHE={_hub_cache()}"] if pin.repo else []
    variables += [name for name in (*_PASSED, target.api_key_env) if name and name in os.environ]
    start = Containers.find().command(
        f"parity-{out.name}", target.backend, mounts, variables, host_network=target.borrows_server
    )
    order = _order(workspace, task, options, out, bound=bound)
    python, *arguments = python_command(__name__, order, python="python3", home=_HOME)
    return [*start, f"--workdir={workspace.root}", f"--entrypoint={python}", image, *arguments]


def _caches(task: JobSpec) -> list[Path]:
    return [user_cache(), _hub_cache()] if task.row.model.repo else [user_cache()]


def _hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


@contextmanager
def _variables(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            os.environ.pop(name, None)
        os.environ.update(before)


def _collect(command: list[str], workspace: Workspace, env: dict[str, str], out: Path) -> Receipt:
    return collect(Child(command, workspace.root, env), command[0], out)


def carry_out(text: str) -> int:
    """The other process's side of an order. Gives its exit status."""
    order = read_order(text)
    workspace = Workspace(Path(order.root).absolute())

    def work() -> Receipt:
        task = task_for(workspace, order.row, order.target)
        if order.options.build and not (order.bound or order.prepared):
            build(workspace, task.target)
        run = measure_job if order.bound else _measure if order.prepared else _on_this_machine
        return run(workspace, task, order.options)

    return answer(Path(order.out), work)


def main() -> None:
    sys.exit(carry_out(sys.argv[1]))
