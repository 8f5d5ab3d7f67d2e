"""Timing a candidate beside its peers: the other kernels that a user could pick for the same task."""

import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Literal

from msgspec.structs import replace

from parity.errors import CANNOT_RUN, FAILED, OK, BadInput
from parity.kernels import shapes
from parity.kernels.files import shown_path, task_files, task_path
from parity.kernels.harness.protocol import LEAST_LAUNCHES, RoleJob
from parity.kernels.judge import role_gap, role_problems
from parity.kernels.plan import KernelPlan, cases_for, contract_for
from parity.kernels.roles import StoppedEarly, run_role
from parity.kernels.sources import RoleFile, hash_sources
from parity.store.host.console import note
from parity.store.host.files import write_atomic
from parity.store.host.words import count, table
from parity.store.records.changes import changed_keys
from parity.store.records.codec import FORMAT, Record, readable
from parity.store.records.kernel_contract import Contract
from parity.store.records.kernel_report import CaseRun, Machine, RoleRun
from parity.store.workspace.root import Workspace

_PREFIX, _SUFFIX = "peer_", ".py"
_HEADINGS = {OK: "TIMED", FAILED: "FAIL", CANNOT_RUN: "NOT-RUN"}
_STATES = {"failed": "failed", "not-run": "did not run"}


class KernelOutcome(Record):
    """What one kernel did on one case. Only a kernel that met the contract has a time."""

    state: Literal["timed", "failed", "not-run"]
    microseconds: float | None = None
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.microseconds:.2f} us" if self.microseconds else self.state


_NOT_REACHED = KernelOutcome("not-run", reason="the run had not reached it.")


class PeerCase(Record):
    case: str
    candidate: KernelOutcome
    peers: dict[str, KernelOutcome]
    fastest: str | None
    speedup: float | None
    """The fastest peer's time over the candidate's."""


class PeerComparison(Record):
    format: int
    task: str
    contract: int
    candidate: str
    machine: Machine
    sources: dict[str, str]
    cases: list[PeerCase]
    speedup: float | None
    """The geometric mean over the cases, if every one has a speed-up."""
    unlisted: list[PeerCase]
    """Shapes that were drawn from the contract's range, for which no kernel can have been tuned."""
    unlisted_speedup: float | None
    shape_seed: int
    finished: bool

    @property
    def exit_status(self) -> int:
        if any(case.candidate.state == "failed" for case in self.cases + self.unlisted):
            return FAILED
        return OK if self.speedup and (self.unlisted_speedup or not self.unlisted) else CANNOT_RUN


def peer_files(workspace: Workspace, task: str, given: Sequence[str]) -> dict[str, RoleFile]:
    """Return by name the task's baseline, its `peer_NAME.py` files, and the kernels given as FILE[:FUNCTION]."""
    own = [name for name in task_files(workspace, task) if name.startswith(_PREFIX) and name.endswith(_SUFFIX)]
    names = {name: name.removeprefix(_PREFIX).removesuffix(_SUFFIX) for name in own if "/" not in name}
    files = {"baseline": RoleFile(workspace.root / task_path(task, "baseline.py"))}
    for name, short in names.items():
        # A file called peer_baseline.py keeps its whole name.
        files[name if short in files else short] = RoleFile(workspace.root / task_path(task, name))
    for file in (RoleFile.candidate(workspace, task, one) for one in given):
        if file not in files.values():
            files[file.shown(workspace)] = file
    return files


def time_beside_peers(
    workspace: Workspace, plan: KernelPlan, candidate: RoleFile, peers: dict[str, RoleFile], jobs: int, unlisted: int
) -> PeerComparison:
    """Check and time each kernel in a process of its own. Up to `jobs` are checked at once, and each is timed alone.

    Each result is shown as it comes, and the comparison so far is saved, so that stopping the run loses nothing.
    """
    if plan.backend == "cpu":
        raise BadInput("the CPU only interprets kernels, so it times nothing. Use --backend cuda or rocm.")
    if not candidate.path.is_file():
        raise BadInput(f"{candidate.shown(workspace)} is missing, so there is nothing to time.")
    contract, sources = contract_for(workspace, plan), hash_sources(workspace, plan.task, candidate)
    cases = cases_for(contract, plan.task, plan.backend, plan.cases)
    seed = shapes.new_seed() if plan.trial.seed is None else plan.trial.seed
    drawn = [] if plan.cases else shapes.shapes_to_time(contract, plan.backend, seed, unlisted)
    saved, lock = workspace.state / "peers" / f"{plan.task}.json", threading.Lock()
    outcomes: dict[tuple[str | None, str], KernelOutcome] = {}
    """By peer and case. The candidate is None."""

    def save(machine: Machine, *, finished: bool) -> PeerComparison:
        listed, others = ([_ranked(case, list(peers), outcomes) for case in some] for some in (cases, drawn))
        about = plan.task, contract.version, candidate.shown(workspace), machine, sources
        found = PeerComparison(FORMAT, *about, listed, _mean(listed), others, _mean(others), seed, finished)
        write_atomic(saved, readable(found))
        return found

    def keep(peer: str | None, machine: Machine, case: str, outcome: KernelOutcome) -> None:
        with lock:
            if outcomes.get((peer, case)) != outcome:
                outcomes[peer, case] = outcome
                save(machine, finished=False)
                note(f"{case}, {peer or 'candidate'}: {outcome}")

    def measure(peer: str | None) -> tuple[str | None, Machine]:
        job = (peers[peer] if peer else candidate).job(workspace, plan.task, contract, plan.backend, contract.seed)
        job = (
            replace(job, part="baseline" if peer == "baseline" else "peer")
            if peer
            else replace(job, launches=LEAST_LAUNCHES)
        )
        return peer, _measure(job, cases + drawn, plan, partial(keep, peer))

    note(f"timing {count(len(cases + drawn), 'case')}. Each result is added to {shown_path(workspace.root, saved)}")
    # This pool's threads do not keep an interrupted parity alive, as those of concurrent.futures would.
    with ThreadPool(jobs) as pool:
        machine = dict(pool.imap_unordered(measure, [None, *peers]))[None]  # Any kernel's error ends the run at once.
    if edited := changed_keys(sources, hash_sources(workspace, plan.task, candidate)):
        saved.unlink()
        raise BadInput(f"{', '.join(edited)} changed while the kernels ran. Time them again.")
    return save(machine, finished=True)


def _measure(
    job: RoleJob, cases: list[str], plan: KernelPlan, keep: Callable[[Machine, str, KernelOutcome], None]
) -> Machine:
    """Hand on a kernel's outcome on every case. A case that ends its process does not keep it from the later ones."""

    def on_case(machine: Machine, case: str, result: CaseRun) -> None:
        keep(machine, case, _outcome(job.contract, RoleRun({case: result}), case))

    while cases:
        try:
            machine, run = run_role(job, cases, plan.seconds, plan.env, on_case)
        except StoppedEarly as stopped:
            machine, run = stopped.machine, stopped.run
        # A process that finished no case has probably failed to load, and would do so again.
        reached = len(run.cases) + bool(run.cannot_run) if run.cases else len(cases)
        # A fault that shows only as the process ends counts against all of its cases.
        for case in cases[:reached]:
            keep(machine, case, _outcome(job.contract, run, case))
        cases = cases[reached:]
    return machine


def _outcome(contract: Contract, run: RoleRun, case: str) -> KernelOutcome:
    alone = replace(run, cases={case: run.cases[case]} if case in run.cases else {})
    if problems := role_problems(contract, "", alone):
        return KernelOutcome("failed", reason=f"{problems[0].code}{problems[0].message}")
    if not run.implemented:
        return KernelOutcome("not-run", reason="it is not implemented.")
    if gap := role_gap(contract, alone, [case], timed=True):
        return KernelOutcome("not-run", reason=f"it {gap}." if alone.cases or not run.cannot_run else run.cannot_run)
    time = run.cases[case].time
    assert time
    return KernelOutcome("timed", time.median)


def _mean(cases: list[PeerCase]) -> float | None:
    speedups = [case.speedup for case in cases if case.speedup]
    return statistics.geometric_mean(speedups) if cases and len(speedups) == len(cases) else None


def _ranked(case: str, names: list[str], outcomes: dict[tuple[str | None, str], KernelOutcome]) -> PeerCase:
    ours = outcomes.get((None, case), _NOT_REACHED)
    peers = {name: outcomes.get((name, case), _NOT_REACHED) for name in names}
    times = {name: outcome.microseconds for name, outcome in peers.items() if outcome.microseconds}
    fastest = min(times, key=times.__getitem__, default=None)
    speedup = times[fastest] / ours.microseconds if fastest and ours.microseconds else None
    return PeerCase(case, ours, peers, fastest, speedup)


def peer_lines(found: PeerComparison) -> Iterator[str]:
    names = list(found.cases[0].peers)
    yield f"{_HEADINGS[found.exit_status]:<7} {found.task}: {found.candidate} beside {count(len(names), 'peer')}"
    yield f"  ran: {found.machine.device['name']}, contract {found.contract}, one process for each kernel"
    rows = [["case", "candidate", *names, "fastest peer", "speed-up"]]
    cases = found.cases + found.unlisted
    for case in cases:
        times = map(str, (case.candidate, *case.peers.values()))
        rows.append([case.case, *times, case.fastest or "-", f"{case.speedup:.2f}x" if case.speedup else "-"])
    yield from table(rows, "  ")
    yield from _reasons("the candidate", {case.case: case.candidate for case in cases})
    for name in names:
        yield from _reasons(name, {case.case: case.peers[name] for case in cases})
    if found.speedup:
        mean = f"{found.speedup:.2f}x, the geometric mean of {count(len(found.cases), 'case')}"
        yield f"  speed-up over the fastest peer: {mean}"
    if found.unlisted_speedup:
        shapes = f"{count(len(found.unlisted), 'unlisted shape')}, drawn with seed {found.shape_seed}"
        yield f"  on {shapes}: {found.unlisted_speedup:.2f}x"
    if absent := [name for name in names if any(case.peers[name].state == "not-run" for case in cases)]:
        yield f"  note: a peer that did not run might be faster: {', '.join(absent)}"


def _reasons(name: str, outcomes: dict[str, KernelOutcome]) -> Iterator[str]:
    """Yield a line for each distinct reason why a kernel has no time, with the cases that it applies to."""
    for outcome in dict.fromkeys(one for one in outcomes.values() if one.state != "timed"):
        cases = [case for case, one in outcomes.items() if one == outcome]
        where = "" if len(cases) == len(outcomes) else f" on {', '.join(cases)}"
        yield f"  {name} {_STATES[outcome.state]}{where}: {outcome.reason}"
