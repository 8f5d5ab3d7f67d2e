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
from parity.run.executor import FinishedJob
from parity.run.result import RunResult
from parity.run.status.staleness import Staleness
from parity.store.host import machine, sdk
from parity.store.host.files import read_bytes, write_atomic
from parity.store.host.python import own_code_digest
from parity.store.ledger import receipts
from parity.store.ledger.index import ReceiptSummary
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.codec import FORMAT, Record, Sha256, convert, digest, parse_json, readable
from parity.store.workspace.images import named_runtime, pinned_image
from parity.store.workspace.job import JobSpec
from parity.store.workspace.protected import row_items

_GPU_FACTS = {
    "cuda": ("proc/driver/nvidia/version", "proc/driver/nvidia/gpus/*/information"),
    "rocm": ("sys/module/amdgpu/version", "sys/class/kfd/kfd/topology/nodes/*/properties"),
}
_CHANGE_WORDS = {
    "candidate": "candidate has changed",
    "sources": "the source tree changed",
    "engine": "its executable changed",
}


class JournalEntry(Record):
    """A job's receipt and the digests of its setting. It is written last of all, so a job that was killed has none."""

    format: int
    receipt: Sha256
    setting: dict[str, Sha256]


class Resumption:
    """Splits jobs into those that --resume can reuse and the rest, and notes each as it finishes."""

    def __init__(self, jobs: list[JobSpec], *, resume: bool, is_repeatable: bool) -> None:
        """Jobs are not repeatable where they run on other machines or commits, of which nothing is known beforehand."""
        self.reused: list[FinishedJob] = []
        self.remaining: list[JobSpec] = []
        self._journals: dict[str, Journal] = {}
        self._earlier: dict[str, StoredReceipt | str] = {}
        machine_facts, staleness = cache(_machine_facts), cache(Staleness)
        for job in jobs:
            earlier: StoredReceipt | str = "its runtime is not known beforehand"
            # A job that is set up wrongly says so itself, when it runs.
            with suppress(ParityError):
                if is_repeatable:
                    facts = machine_facts(job.target.backend, bool(job.options.runtime))
                    journal = self._journals[str(job)] = Journal(job, facts)
                    earlier = journal.earlier(staleness(job.workspace)) if resume else earlier
            if resume:
                self._earlier[str(job)] = earlier
            if isinstance(earlier, StoredReceipt):
                self.reused.append((job, partial(attrgetter("receipt"), earlier)))
            else:
                self.remaining.append(job)

    def is_reused(self, job: JobSpec) -> bool:
        return isinstance(self._earlier.get(str(job)), StoredReceipt)

    def finish(self, job: JobSpec, result: RunResult) -> RunResult:
        earlier = self._earlier.get(str(job))
        if isinstance(earlier, StoredReceipt):
            return dataclasses.replace(result, historical=True)
        if result.stored and str(job) in self._journals:
            self._journals[str(job)].finish(result.stored)
        return dataclasses.replace(result, not_reused=earlier)


class Journal:
    """One target's last finished job on this machine. Make it before the job starts."""

    def __init__(self, job: JobSpec, machine_facts: dict[str, object]) -> None:
        self._job = job
        folder = "trials" if job.options.trial.is_trial else "finished"
        self._path = job.workspace.state / "jobs" / folder / job.row_name / f"{job.target_name}.json"
        self._setting = {name: digest(value) for name, value in (_job_facts(job) | machine_facts).items()}

    def finish(self, stored: StoredReceipt) -> None:
        # Without this note the job is only run again, which is no reason to lose its verdict on a full disk.
        with suppress(OSError):
            write_atomic(self._path, readable(JournalEntry(FORMAT, stored.id, self._setting)))

    def earlier(self, staleness: Staleness) -> StoredReceipt | str:
        """Return the result to reuse, or why there is none."""
        job, target = self._job, self._job.target
        if not self._path.exists():
            return "it has no finished run here"
        try:
            last = convert(parse_json(read_bytes(self._path), ""), JournalEntry, "")
            stored = receipts.find(job.workspace, last.receipt)
        except BadInput:
            return "its last result is missing or damaged"
        if stored.receipt.verdict == "not-run":
            return "its last run reached no verdict"
        if changed := [name for name, value in self._setting.items() if last.setting.get(name) != value]:
            return f"{changed[0]} changed"
        if target.dump or stored.receipt.identity.unidentified:
            return "nothing shows that its dump or engine is the same"
        if target.program and stored.receipt.source is None:
            return "outside git, nothing shows that its source is the same"
        run = ReceiptSummary.of(stored.id, stored.receipt)
        changes = staleness.changes(job, row_items(job.workspace, job.row_name, job.row), run)
        # The image is part of the setting, and a run outside the pinned one would only be repeated there.
        words = (_CHANGE_WORDS.get(change, f"its {change} changed") for change in changes if change != "runtime")
        return next(words, stored)


def _job_facts(job: JobSpec) -> dict[str, object]:
    """Return what a receipt either does not hold, or holds in a form that takes torch to compare."""
    workspace, options = job.workspace, job.options
    image = named_runtime(workspace, options.runtime).image if options.runtime else sdk.declared_image()
    named = (workspace.root / word.rpartition("=")[2] for word in job.target.program or ())
    weights = options.weights and str(options.weights.resolve())
    return {
        "the image": [image, bool(options.runtime), pinned_image(job)],
        "the options": [weights, sorted(options.cases), options.repeat, options.profile, options.trial],
        "a file of its command": _stamps(named),
    }


def _machine_facts(backend: str, in_container: bool) -> dict[str, object]:
    rocm = sdk.find_rocm() if backend == "rocm" else None
    software = [sys.version, sdk.installed(), rocm and _stamps(rocm.tree.glob("lib/libamd*"))]
    return {
        "the installed software": None if in_container else software,
        "parity itself": own_code_digest(),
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
