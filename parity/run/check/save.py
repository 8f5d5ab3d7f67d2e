"""Turning a check into a tracked row."""

import os
from pathlib import Path

from msgspec.structs import replace

from parity.errors import BadInput
from parity.run.check.entry import CheckResult
from parity.run.check.request import CheckRequest
from parity.run.rows.add import DEFAULT_TARGETS, NewRow, add_model, check_free
from parity.run.rows.edit import editing_row
from parity.store.host.console import note
from parity.store.records.codec import plain
from parity.store.workspace.goldens import oracle_path, read_golden
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import row_path


def workspace_to_save_in(request: CheckRequest, name: str) -> Workspace:
    """Return the workspace around this folder, or a new one here. What would stop the saving is refused now."""
    here = Path.cwd().resolve()
    try:
        workspace = Workspace.find()
    except BadInput:
        workspace = Workspace(here)
    check_free(workspace, name)
    if request.command and workspace.root != here:
        raise BadInput(f"a saved command starts in the workspace's own folder. Run this check from {workspace.root}.")
    return workspace


def save_row(workspace: Workspace, name: str, request: CheckRequest, result: CheckResult) -> Path:
    """Add a row with a full golden, give it the checked target under its engine's name, and return the row's file."""
    server, ran = result.server, result.stored.receipt.judgement.stages
    applying = [each for each in result.job.target.stages or () if ran[each].verdict != "not-applicable"]
    target = replace(result.job.target, stages=request.stages or (applying if server else None))
    note(f"capturing the full golden of the row {name}")
    new = NewRow(name, "", request.prompts, request.tokens, request.reference_backend, request.accept_incomplete)
    row = add_model(workspace, new, request.model, request.revision, request.trust_remote_code)
    if server:
        prompts = read_golden(workspace, oracle_path(name)).prompts
        if too_long := {prompt.case for prompt in prompts if not server.fits(prompt)}:
            note(
                f"warning: the server's context is too small for {', '.join(sorted(too_long))}, which it will not run."
            )
            target = replace(target, cases=[case for case in row.cases if case not in too_long])
    table = plain(target)
    for key in ("path", "quantized"):
        if key in table and Path(table[key]).exists():
            table[key] = _from_workspace(workspace, Path(table[key]))
    with editing_row(workspace, name) as document:
        document["targets"] = {target.engine: table} | plain(DEFAULT_TARGETS)
    return workspace.root / row_path(name)


def _from_workspace(workspace: Workspace, path: Path) -> str:
    """Return a path as a row gives it: relative if it lies in the workspace, so that a clone finds it too."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (a link inside the workspace stays a relative path)
    return (path.relative_to(workspace.root) if path.is_relative_to(workspace.root) else path).as_posix()
