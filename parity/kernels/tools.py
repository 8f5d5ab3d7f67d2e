"""Running sanitizers and other checkers on a candidate.

A tool's result counts only if the tool is qualified: it finds nothing in a correct control program, and finds the bug
in a faulty one.
"""

import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from parity.errors import BadInput, unknown
from parity.kernels.files import parse_tools, read_tools
from parity.kernels.harness.protocol import FINISHED, RoleJob
from parity.kernels.workers import GpuLock, environment_for
from parity.store.host.console import step
from parity.store.host.process import Child, describe_exit
from parity.store.host.python import python_command
from parity.store.records.kernel_report import Tool, ToolRun
from parity.store.workspace.root import Workspace

CONTROLS = Path(__file__).parent / "controls"
_MAX_FINDINGS = 20


def declared(workspace: Workspace) -> dict[str, Tool]:
    """Return all tools by name. A workspace's own declaration replaces a shipped one of the same name."""
    shipped = CONTROLS / "tools.toml"
    return parse_tools(shipped.read_bytes(), str(shipped)) | read_tools(workspace)


def chosen(workspace: Workspace, names: list[str], backend: str | None = None) -> dict[str, Tool]:
    """Return the tools with these names. NAME also selects every tool that is called NAME.something."""
    known = declared(workspace) if names else {}
    found: dict[str, Tool] = {}
    for name in names:
        if not (some := {key: tool for key, tool in known.items() if name in (key, key.partition(".")[0])}):
            raise unknown("tool", name, {*known, *(key.partition(".")[0] for key in known)})
        found |= some
    for name, tool in found.items():
        if backend and tool.backend != backend:
            raise BadInput(f"the tool {name} is for {tool.backend}, not {backend}.")
    return found


@dataclass(frozen=True, slots=True)
class ToolOutput:
    findings: list[str]
    unfinished: str | None
    """Why the tool may not have seen the whole program, or None if it did."""

    def __str__(self) -> str:
        return f"found: {self.findings[0]}" if self.findings else self.unfinished or "clean"


def once_command(job: RoleJob, cases: list[str]) -> list[str]:
    """Return the command that calls a role once on each case, for a tool or a profiler to watch."""
    return python_command("parity.kernels.harness.once", msgspec.json.encode(job).decode(), *cases)


def qualify(workspace: Workspace, name: str, tool: Tool, seconds: float, env: dict[str, str]) -> ToolRun:
    """Run a tool on its two control programs, and return whether it can be trusted here."""
    run = ToolRun(name, tool.required, available=False, qualified=False, ran=False)
    env = environment_for(tool.backend, env)
    try:
        command, env = _expanded(tool.command, env), _tool_environment(tool, env)
        controls = [_expanded(control, env) for control in (tool.safe, tool.bug)]
    except KeyError as error:
        return replace(run, reason=f"it needs the variable {error.args[0]}, which is not set")
    if command:
        local = str(workspace.root / command[0]) if "/" in command[0] else command[0]
        if not (program := shutil.which(local, path=env.get("PATH"))):
            return replace(run, reason=f"{command[0]} is not installed")
        run = replace(run, executable=workspace.hashes.sha256(Path(program)))
    safe, bug = (_run_tool(workspace, tool, [*command, *control], env, seconds) for control in controls)
    run = replace(run, controls={"safe": str(safe), "bug": str(bug)})
    if safe.findings:
        return replace(run, available=True, reason=f"it reports its safe control: {safe.findings[0]}")
    if safe.unfinished:
        return replace(run, reason=f"its safe control {safe.unfinished}")
    if not bug.findings:
        return replace(run, available=True, reason="it misses its known bug")
    return replace(run, available=True, qualified=True)


def watch(
    workspace: Workspace, name: str, tool: Tool, job: RoleJob, cases: list[str], seconds: float, env: dict[str, str]
) -> ToolRun:
    """Qualify a tool and then run the candidate under it.

    It is qualified every time, since a driver or a virtual machine can silence a tool without changing it.
    """
    run = qualify(workspace, name, tool, seconds, env)
    if not run.qualified:
        return run
    env = environment_for(tool.backend, env)
    command = [*_expanded(tool.command, env), *once_command(job, cases)]
    output = _run_tool(workspace, tool, command, _tool_environment(tool, env), seconds, FINISHED)
    reason = f"the candidate {output.unfinished}" if output.unfinished else ""
    return replace(run, ran=not output.unfinished, findings=output.findings, reason=reason)


def _expanded(words: list[str], env: dict[str, str]) -> list[str]:
    """Replace each ${NAME} with its value. Other forms stay, so that a shell's own $@ passes through."""
    values = {**os.environ, **env, "python": sys.executable, "controls": str(CONTROLS)}
    return [re.sub(r"\$\{(\w+)}", lambda match: values[match[1]], word) for word in words]


def _tool_environment(tool: Tool, env: dict[str, str]) -> dict[str, str]:
    return env | dict(zip(tool.env, _expanded(list(tool.env.values()), env), strict=True))


def run_logged(
    command: list[str], cwd: Path, env: dict[str, str], backend: str, seconds: float, log: Path
) -> str | None:
    """Run a program with all of its output in `log`, and say what went wrong, if anything."""
    with step(f"running {Path(command[0]).name}"), GpuLock(backend) as gpu_lock:
        gpu_lock.share()
        child = Child(["/bin/sh", "-c", 'exec "$@" >"$0" 2>&1', str(log), *command], cwd, env)
        status = child.run_to_end(seconds)
    if status is None:
        return f"did not finish within {seconds:g} s"
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2000))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip("= ")]
    # Sanitizers and profilers begin their lines with "==", and have the last word after the program's own error.
    of_program = [line for line in lines if not line.startswith("==")][-1:]
    shown = [line for line in of_program if line not in lines[-2:]] + lines[-2:]
    last_words = " ".join(line[:300] for line in shown)
    return f"{describe_exit(status)}: {last_words}".removesuffix(": ") if status else None


def _run_tool(
    workspace: Workspace, tool: Tool, command: list[str], env: dict[str, str], seconds: float, final_line: str = ""
) -> ToolOutput:
    findings: dict[str, None] = {}
    awaited = {"the tool never said that it had finished": tool.finished, "was never called": re.escape(final_line)}
    with tempfile.TemporaryDirectory(prefix="parity-tool-") as folder:
        log = Path(folder) / "log"
        failure = run_logged(command, workspace.root, env, tool.backend, seconds, log)
        with log.open(errors="replace") as lines:
            for line in lines:
                if len(findings) < _MAX_FINDINGS and re.search(tool.finding, line):
                    findings[line.strip("= \n")[:300]] = None
                awaited = {why: words for why, words in awaited.items() if words and not re.search(words, line)}
    silent = next((f"ended, but {why}" for why, words in awaited.items() if words), None)
    return ToolOutput(list(findings), failure or silent)
