"""Finishing an interrupted set of jobs. A result is reused only where all that it rests on is known and the same."""

import dataclasses
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path

from parity.errors import BadInput, ParityError
from parity.host import machine, sdk
from parity.host.files import read_bytes, sha256, write_atomic
from parity.host.python import PACKAGE
from parity.ledger import receipts
from parity.ledger.receipts import StoredReceipt
from parity.schema.codec import FORMAT, Record, Sha256, convert, digest, parse_json, readable
from parity.schema.receipt import Receipt
from parity.workflows.measure import LoadedTarget, RunOptions
from parity.workflows.plan import JobSpec
from parity.workflows.run import Pending, RunResult
from parity.workflows.runtime_binding import named_runtime, pinned_image
from parity.workspace.items import changed_kinds, inputs_of
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace
from parity.workspace.source import describe_source

_GPU_FACTS = {
    "cuda": ("proc/driver/nvidia/version", "proc/driver/nvidia/gpus/*/information"),
    "rocm": ("sys/module/amdgpu/version", "sys/class/kfd/kfd/topology/nodes/*/properties"),
}


class Finished(Record):
    """Written last of all, so a job that was killed has none."""

    format: int
    receipt: Sha256
    setting: dict[str, Sha256]


class Resumption:
    """Splits a set of jobs into those that --resume can reuse and the rest, and notes each as it finishes."""

    def __init__(
        self, workspace: Workspace, tasks: list[JobSpec], options: RunOptions, *, unknown: bool = False
    ) -> None:
        """`unknown` says that the jobs run on other machines or builds, of which nothing is known beforehand."""
        self.reused: list[Pending] = []
        self.remaining: list[JobSpec] = []
        self._journals: dict[str, Journal] = {}
        self._earlier: dict[str, StoredReceipt | str] = {}
        machine_facts = cache(_machine_facts)
        for task in tasks:
            earlier: StoredReceipt | str = "its runtime is not known beforehand"
            # A job that is set up wrongly says so itself, when it runs.
            with suppress(ParityError):
                if not unknown:
                    facts = machine_facts(task.target.backend, bool(options.runtime))
                    journal = self._journals[str(task)] = Journal(workspace, task, options, facts)
                    earlier = journal.earlier() if options.resume else earlier
            if options.resume:
                self._earlier[str(task)] = earlier
            if isinstance(earlier, StoredReceipt):
                self.reused.append((task, partial(attrgetter("receipt"), earlier)))
            else:
                self.remaining.append(task)

    def finish(self, task: JobSpec, result: RunResult) -> RunResult:
        earlier = self._earlier.get(str(task))
        if isinstance(earlier, StoredReceipt):
            return dataclasses.replace(result, historical=True)
        if result.sealed and str(task) in self._journals:
            self._journals[str(task)].finish(result.sealed)
        return dataclasses.replace(result, not_reused=earlier)


class Journal:
    """One target's last finished job on this machine. Make it before the job starts."""

    def __init__(self, workspace: Workspace, task: JobSpec, options: RunOptions, facts: dict[str, object]) -> None:
        self._workspace, self._task, self._options = workspace, task, options
        kind = "trials" if options.kernel.is_trial else "finished"
        self._path = workspace.state / "jobs" / kind / task.row_name / f"{task.target_name}.json"
        self._setting = {name: digest(value) for name, value in (self._facts() | facts).items()}

    def finish(self, sealed: StoredReceipt) -> None:
        # Without this note the job is only run again, which is no reason to lose its verdict on a full disk.
        with suppress(OSError):
            write_atomic(self._path, readable(Finished(FORMAT, sealed.id, self._setting)))

    def earlier(self) -> StoredReceipt | str:
        """The result to reuse, or why there is none."""
        if not self._path.exists():
            return "it has no finished run here"
        try:
            last = convert(parse_json(read_bytes(self._path), ""), Finished, "")
            sealed = receipts.find(self._workspace, last.receipt)
        except BadInput:
            return "its last result is missing or damaged"
        if sealed.receipt.verdict == "not-run":
            return "its last run reached no verdict"
        if changed := [name for name, value in self._setting.items() if last.setting.get(name) != value]:
            return f"{changed[0]} changed"
        return self._changed_inputs(sealed.receipt) or self._changed_product(sealed.receipt) or sealed

    def _facts(self) -> dict[str, object]:
        """What a receipt either does not hold, or holds in a form that takes torch to compare."""
        workspace, task, options = self._workspace, self._task, self._options
        image = named_runtime(workspace, options.runtime).image if options.runtime else sdk.declared_image()
        named = (workspace.root / word.rpartition("=")[2] for word in task.target.command or task.target.serve or ())
        weights = options.weights and str(options.weights.resolve())
        return {
            "the image": [image, bool(options.runtime), pinned_image(workspace, task)],
            "the options": [weights, sorted(options.cases), options.repeat, options.profile, options.kernel],
            "a file of its command": _stamps(named),
        }

    def _changed_inputs(self, receipt: Receipt) -> str | None:
        task = self._task
        items = row_items(self._workspace, task.row_name, task.row)
        now = inputs_of(items, task.row_name, task.target_name, receipt.identity.platform)
        kinds = changed_kinds(receipt.inputs, now)
        return f"its {' and '.join(kinds)} changed" if kinds else None

    def _changed_product(self, receipt: Receipt) -> str | None:
        workspace, task, target = self._workspace, self._task, self._task.target
        if task.row.kernel:
            from parity.kernels.sources import mismatches
            from parity.workflows.kernel_run import report_of

            return next(iter(mismatches(workspace, report_of(receipt))), None)
        if target.path or target.borrows_server:
            return "nothing shows that its dump or server is the same"
        source = describe_source(workspace, target.sources)
        if (source and source.tree) != (receipt.source and receipt.source.tree):
            return "the source tree changed"
        if not (argv := target.command or target.serve):
            return None
        if source is None:
            return "outside git, nothing shows that its source is the same"
        # In a container, a program from PATH is the image's, and the digest covers it.
        if self._options.runtime:
            return None
        from parity.engines.program import Program

        with suppress(ParityError):
            job = LoadedTarget.read(workspace, task.row_name, task.row, task.target_name).job(self._options.weights)
            if Program(job, argv).executables == receipt.identity.executables:
                return None
        return "its executable changed"


def _machine_facts(backend: str, in_container: bool) -> dict[str, object]:
    rocm = sdk.find_rocm() if backend == "rocm" else None
    software = [sys.version, sdk.installed(), rocm and _stamps(rocm.tree.glob("lib/libamd*"))]
    return {
        "the installed software": None if in_container else software,
        "parity itself": [sha256(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))],
        "the device": _device(backend),
        "the environment": machine.environment(),
    }


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    files = sorted(path for path in paths if os.path.isfile(path))  # noqa: PTH113 (a long argument makes Path raise)
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _device(backend: str) -> list[object]:
    """Where the driver says nothing about the card, only the same boot of the same machine is trusted."""
    root, facts = Path("/"), []
    for path in (path for pattern in _GPU_FACTS.get(backend, ()) for path in sorted(root.glob(pattern))):
        with suppress(OSError):
            facts.append(path.read_text(errors="replace"))
    if backend != "cpu" and not facts:
        boot = root / "proc/sys/kernel/random/boot_id"
        facts.append(boot.read_text() if boot.exists() else os.urandom(8).hex())
    return [machine.cpu_name(), machine.cpu_platform(), facts]
