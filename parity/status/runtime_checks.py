"""What `parity doctor` says about images, ROCm trees and compile caches."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from parity.errors import BadInput
from parity.host import sdk
from parity.host.containers import Containers

CheckFields = tuple[str, Literal["ok", "missing", "broken", "warning"], str]


def runtime_checks() -> Iterator[CheckFields]:
    program = shutil.which(Containers.find().program)
    yield "containers", "ok" if program else "missing", program or "Only --runtime needs docker or podman."
    try:
        if image := sdk.declared_image():
            yield "image", "ok", f"{image}, declared by {sdk.IMAGE_VARIABLE}"
        yield from _rocm(rocm := sdk.find_rocm())
        yield "compile caches", "ok", str(Path(sdk.cache_environment(rocm)["TRITON_CACHE_DIR"]))
    except BadInput as error:
        yield "runtime", "broken", str(error)


def _rocm(rocm: sdk.Rocm | None) -> Iterator[CheckFields]:
    if rocm is None:
        yield "rocm tree", "missing", "No ROCm library tree is installed. torch's own wheels may not need one."
        return
    others = [str(tree) for tree in rocm.others if tree != rocm.build_tree]
    unused = f"; not used: {', '.join(others)}" if others else ""
    yield "rocm tree", "ok", f"{rocm.tree}{unused}"
    if rocm.build_tree != rocm.tree:
        yield "rocm build tree", "ok", str(rocm.build_tree)
    if rocm.strays:
        named = "; ".join(f"{variable} names {tree}" for variable, tree in rocm.strays)
        advice = "parity's jobs leave that out. Other programs can abort when they load COMGR from both"
        yield "rocm mixture", "warning", f"{named}. {advice}."
    profiler = rocm.tree / "bin/rocprofv3"
    yield "rocprofv3", "ok" if shutil.which(profiler) else "missing", str(profiler)
