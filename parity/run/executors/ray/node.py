"""What runs inside a Ray worker. It is sent by value and imports nothing of parity's, because a node may keep
parity and torch in another Python than Ray's."""

import io
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

_LOG_BYTES = 1500


def work(
    root: str, marker: str, bundle: bytes, prefix: str, request: str, answer_folder: str, gpu: bool
) -> tuple[dict[str, bytes], str, bool]:
    """Run in `root` if `marker` shows that it is the caller's own folder, and otherwise in a copy made from `bundle`.

    Gives the files left in `answer_folder`, the log's end, and whether it used `root`.
    """
    shared = Path(root, marker).exists()
    if not shared and not bundle:
        return {}, "The node does not share the workspace, which is too large to send.", shared
    # Ray leaves every GPU visible to a task that asked for none.
    env = {**os.environ, **({} if gpu else {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""})}
    with tempfile.TemporaryDirectory(prefix="parity-") as scratch, tempfile.TemporaryFile() as log:
        if not shared:
            _unpack(bundle, scratch)
        folder = Path(root) if shared else Path(scratch, prefix)
        argv = [*_parity(), "job", request]
        with subprocess.Popen(argv, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log) as job:
            job.wait()
        files = {path.name: path.read_bytes() for path in (folder / answer_folder).glob("*.*")}
        shutil.rmtree(folder / answer_folder, ignore_errors=True)
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return files, log.read().decode(errors="replace").strip(), shared


def _parity() -> list[str]:
    if command := os.environ.get("PARITY_COMMAND"):
        return shlex.split(command)
    beside = shutil.which("parity", path=Path(sys.executable).parent)
    return [beside or shutil.which("parity") or "parity"]


def _unpack(bundle: bytes, folder: str) -> None:
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        for member in archive.infolist():
            Path(archive.extract(member, folder)).chmod(member.external_attr >> 16 & 0o777)
