"""Remembering whether each task's candidate compiled, for `parity status`."""

from contextlib import suppress
from pathlib import Path

from parity.errors import BadInput
from parity.host.files import read_bytes, write_atomic
from parity.kernels.compiling.protocol import ARCHITECTURES
from parity.kernels.sources import RoleFile, changed_imports, hash_sources
from parity.schema.codec import convert, parse_json, readable
from parity.schema.compiled import CompileReport
from parity.workspace.root import Workspace


def save_report(workspace: Workspace, report: CompileReport) -> None:
    write_atomic(_path(workspace, report.task, report.arch), readable(report))


def _path(workspace: Workspace, task: str, arch: str) -> Path:
    return workspace.state / "compiled" / f"{task}.{arch}.json"


def compile_states(workspace: Workspace, task: str) -> dict[str, str]:
    """Return `compiles`, `fails` or `stale` for each architecture that the task was compiled for here."""
    states, current = {}, hash_sources(workspace, task, RoleFile.candidate(workspace, task, None))
    for arch in ARCHITECTURES:
        with suppress(BadInput):
            path = _path(workspace, task, arch)
            report = convert(parse_json(read_bytes(path), str(path)), CompileReport, str(path))
            if report.sources != current or changed_imports(workspace, report.imported):
                states[arch] = "stale"
            elif report.verdict != "not-run":
                states[arch] = "compiles" if report.verdict == "pass" else "fails"
    return states
