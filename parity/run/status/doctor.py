"""What this machine can run, and what is missing."""

import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from parity.engines.code import plugin_file
from parity.engines.devices import find_device
from parity.engines.registry import engine_for, hidden_plugins, plugin_hashes
from parity.errors import BadInput, CannotRun, ParityError, brief
from parity.review.log.working_log import WorkingEventLog
from parity.store.host import sdk
from parity.store.host.containers import Containers
from parity.store.records.row import Backend, Row
from parity.store.workspace.oracles import read_oracle
from parity.store.workspace.pins import local_file
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import DoctorCheck, kind_of
from parity.store.workspace.rows import read_row, row_names, row_path
from parity.store.workspace.suites import read_suite

_LIBRARIES = {
    "torch": "Install the build for this machine's device.",
    "transformers": "Reinstall parity.",
    "triton": "Kernel rows need it: install parity's extra `kernels`.",
    "ray": "Only --ray needs it: install parity's extra `fleet`.",
}
_PROGRAMS = {"git": "The guard needs it.", "ssh-keygen": "Signing and the guard need it: install OpenSSH."}


def examine(folder: Path) -> list[DoctorCheck]:
    checks = [DoctorCheck("python", "ok", platform.python_version()), *_software(), *map(_device, get_args(Backend))]
    checks += runtime_checks()
    checks += [
        DoctorCheck("plug-in", "warning", f"{each} is ignored, because a built-in engine has that name.")
        for each in hidden_plugins()
    ]
    try:
        workspace = Workspace.find(folder)
    except BadInput as error:
        return [*checks, DoctorCheck("workspace", "missing", str(error))]
    return [*checks, _signers(workspace), *(check for name in row_names(workspace) for check in _row(workspace, name))]


def _software() -> Iterator[DoctorCheck]:
    for name, advice in _LIBRARIES.items():
        version = sdk.installed_version(name)
        yield DoctorCheck(name, "ok", version) if version else DoctorCheck(name, "missing", advice)
    for name, advice in _PROGRAMS.items():
        path = shutil.which(name)
        yield DoctorCheck(name, "ok", path) if path else DoctorCheck(name, "missing", advice)


def _device(backend: Backend) -> DoctorCheck:
    try:
        device = find_device(backend)
    except CannotRun as error:
        return DoctorCheck(backend, "missing", str(error))
    except (ImportError, OSError, RuntimeError) as error:
        return DoctorCheck(backend, "broken", brief(error))
    return DoctorCheck(backend, "ok", f"{device.details['name']} ({device.platform})")


def _signers(workspace: Workspace) -> DoctorCheck:
    try:
        log = WorkingEventLog(workspace)
    except BadInput as error:
        return DoctorCheck("signers", "broken", str(error))
    names = sorted({signer.name for signer in log.signers if signer.active})
    if len(names) < (1 if log.self_review else 2):
        return DoctorCheck(
            "signers", "missing", "Closing a finding takes two: `parity signer add WHO PUBLIC_KEY_FILE`."
        )
    return DoctorCheck("signers", "ok", ", ".join(names) + (" (self-reviewed)" if log.self_review else ""))


def _row(workspace: Workspace, name: str) -> Iterator[DoctorCheck]:
    try:
        row = read_row(workspace, name)
        yield from kind_of(row).readiness(workspace, name, row)
    except ParityError as error:
        yield DoctorCheck(f"row {name}", "broken", str(error))


def model_checks(workspace: Workspace, name: str, row: Row) -> Iterator[DoctorCheck]:
    read_oracle(workspace, name, row, read_suite(workspace, row))
    for target_name, target in row.targets.items():
        engine_for(target, f"{row_path(name)}: [targets.{target_name}]")
    yield _weights(workspace, name, row)
    yield from _programs(workspace, name, row)


def _weights(workspace: Workspace, name: str, row: Row) -> DoctorCheck:
    pin = row.model
    if pin.seeded or not pin.files:
        return DoctorCheck(f"row {name}", "ok", "its weights are generated" if pin.seeded else "it pins no weights")
    if absent := [file for file in pin.files if not local_file(workspace, pin, file)]:
        remedy = f"A run downloads it from {pin.repo}" if pin.repo else f"Restore {pin.path}"
        return DoctorCheck(
            f"row {name}", "missing", f"{absent[-1]} is not here with its pinned hash. {remedy}, or takes --weights."
        )
    return DoctorCheck(f"row {name}", "ok", "its weights are here and match the pin")


def _programs(workspace: Workspace, name: str, row: Row) -> Iterator[DoctorCheck]:
    for target_name, target in row.targets.items():
        label = f"target {name} {target_name}"
        if argv := target.program:
            found = shutil.which(workspace.root / argv[0] if "/" in argv[0] else argv[0])
            yield DoctorCheck(label, "ok" if found else "missing", argv[0])
        elif target.dump:
            yield DoctorCheck(label, "ok" if (workspace.root / target.dump).is_file() else "missing", target.dump)
        elif module := plugin_hashes(workspace, target) and plugin_file(target.engine):
            yield DoctorCheck(label, "ok", str(module))


def runtime_checks() -> Iterator[DoctorCheck]:
    program = shutil.which(Containers.find().program)
    yield DoctorCheck("containers", "ok" if program else "missing", program or "Only --runtime needs docker or podman.")
    try:
        if image := sdk.declared_image():
            yield DoctorCheck("image", "ok", f"{image}, declared by {sdk.IMAGE_VARIABLE}")
        rocm = sdk.find_rocm()
        yield from _rocm(rocm)
        yield DoctorCheck("compile caches", "ok", str(Path(sdk.cache_environment(rocm)["TRITON_CACHE_DIR"])))
    except BadInput as error:
        yield DoctorCheck("runtime", "broken", str(error))


def _rocm(rocm: sdk.Rocm | None) -> Iterator[DoctorCheck]:
    if rocm is None:
        yield DoctorCheck(
            "rocm tree", "missing", "No ROCm library tree is installed. torch's own wheels may not need one."
        )
        return
    others = [str(tree) for tree in rocm.others if tree != rocm.build_tree]
    unused = f"; not used: {', '.join(others)}" if others else ""
    yield DoctorCheck("rocm tree", "ok", f"{rocm.tree}{unused}")
    if rocm.build_tree != rocm.tree:
        yield DoctorCheck("rocm build tree", "ok", str(rocm.build_tree))
    if rocm.strays:
        named = "; ".join(f"{variable} names {tree}" for variable, tree in rocm.strays)
        advice = "parity's jobs leave that out. Other programs can abort when they load COMGR from both"
        yield DoctorCheck("rocm mixture", "warning", f"{named}. {advice}.")
    profiler = rocm.tree / "bin/rocprofv3"
    yield DoctorCheck("rocprofv3", "ok" if shutil.which(profiler) else "missing", str(profiler))
