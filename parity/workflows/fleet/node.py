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
    root: str, token: str, bundle: bytes, prefix: str, orders: tuple[bytes, bytes], gpu: bool
) -> tuple[bytes, str, bool]:
    """Run in `root` if `token` shows that it is the caller's own folder, and otherwise in a copy made from `bundle`.

    Gives the job's reply, the end of its log, and whether the folder was shared.
    """
    shared = Path(root, token).exists()
    # Ray leaves every GPU visible to a task that asked for none.
    hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory(prefix="parity-") as scratch, tempfile.TemporaryFile() as log:
        if not shared:
            if not bundle:
                return b"", "The node does not share the workspace, which is too large to send.", shared
            _unpack(bundle, scratch)
        with subprocess.Popen(
            [*_parity(), "job"],
            cwd=root if shared else Path(scratch, prefix),
            env={**os.environ, **hidden},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as job:
            assert job.stdin and job.stdout
            job.stdin.write(orders[0 if shared else 1] + b"\n")
            job.stdin.flush()
            reply = job.stdout.readline()
        log.seek(max(0, log.tell() - _LOG_BYTES))
        return reply, log.read().decode(errors="replace").strip(), shared


def _parity() -> list[str]:
    if command := os.environ.get("PARITY_COMMAND"):
        return shlex.split(command)
    beside = shutil.which("parity", path=Path(sys.executable).parent)
    return [beside or shutil.which("parity") or "parity"]


def _unpack(bundle: bytes, folder: str) -> None:
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        for member in archive.infolist():
            Path(archive.extract(member, folder)).chmod(member.external_attr >> 16 & 0o777)
