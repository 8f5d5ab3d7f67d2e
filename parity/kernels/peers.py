"""Timing a candidate beside its peers: the other kernels that a user could pick for the same task."""

import statistics
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from typing import Literal

from msgspec.structs import replace

from parity.errors import CANNOT_RUN, FAILED, OK, BadInput
from parity.kernels.evidence import role_gap
from parity.kernels.files import task_files, task_path
from parity.kernels.harness.protocol import RoleJob
from parity.kernels.judge import role_problems
from parity.kernels.plan import KernelPlan, cases_for, contract_for
from parity.kernels.roles import StoppedEarly, run_role
from parity.kernels.sources import RoleFile, hash_sources
from parity.schema.changes import changed_keys
from parity.schema.codec import FORMAT, Record
from parity.schema.kernel_contract import Contract
from parity.schema.kernel_report import Machine, RoleRun
from parity.workspace.root import Workspace

_PREFIX, _SUFFIX = "peer_", ".py"


class KernelOutcome(Record):
    """What one kernel did on one case. Only a kernel that met the contract has a time."""

    state: Literal["timed", "failed", "not-run"]
    microseconds: float | None = None
    reason: str = ""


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

    @property
    def exit_status(self) -> int:
        if any(case.candidate.state == "failed" for case in self.cases):
            return FAILED
        return OK if self.speedup else CANNOT_RUN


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
    workspace: Workspace, plan: KernelPlan, candidate: RoleFile, peers: dict[str, RoleFile], jobs: int
) -> PeerComparison:
    """Check and time each kernel in a process of its own. Up to `jobs` are checked at once, and each is timed alone."""
    if plan.backend == "cpu":
        raise BadInput("the CPU only interprets kernels, so it times nothing. Use --backend cuda or rocm.")
    if not candidate.path.is_file():
        raise BadInput(f"{candidate.shown(workspace)} is missing, so there is nothing to time.")
    contract, sources = contract_for(workspace, plan), hash_sources(workspace, plan.task, candidate)
    cases = cases_for(contract, plan.task, plan.backend, plan.cases)

    def measure(file: RoleFile) -> tuple[Machine, dict[str, KernelOutcome]]:
        return _measure(file.job(workspace, plan.task, contract, plan.backend, contract.seed), cases, plan)

    # This pool's threads do not keep an interrupted parity alive, as those of concurrent.futures would.
    with ThreadPool(jobs) as pool:
        (machine, ours), *theirs = pool.imap(measure, [candidate, *peers.values()])
    if edited := changed_keys(sources, hash_sources(workspace, plan.task, candidate)):
        raise BadInput(f"{', '.join(edited)} changed while the kernels ran. Time them again.")
    by_peer = {name: outcomes for name, (_, outcomes) in zip(peers, theirs, strict=True)}
    results = [_ranked(case, ours[case], {name: found[case] for name, found in by_peer.items()}) for case in cases]
    speedups = [result.speedup for result in results if result.speedup]
    mean = statistics.geometric_mean(speedups) if len(speedups) == len(cases) else None
    return PeerComparison(
        FORMAT, plan.task, contract.version, candidate.shown(workspace), machine, sources, results, mean
    )


def _measure(job: RoleJob, cases: list[str], plan: KernelPlan) -> tuple[Machine, dict[str, KernelOutcome]]:
    """Return a kernel's outcome on every case. A case that ends its process does not keep it from the later ones."""
    outcomes: dict[str, KernelOutcome] = {}
    while left := [case for case in cases if case not in outcomes]:
        try:
            machine, run = run_role(job, left, plan.seconds, plan.env)
        except StoppedEarly as stopped:
            machine, run = stopped.machine, stopped.run
        # A process that finished no case has probably failed to load, and would do so again.
        reached = left[: len(run.cases) + bool(run.cannot_run)] if run.cases else left
        outcomes |= {case: _outcome(job.contract, run, case) for case in reached}
    return machine, outcomes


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


def _ranked(case: str, ours: KernelOutcome, peers: dict[str, KernelOutcome]) -> PeerCase:
    times = {name: outcome.microseconds for name, outcome in peers.items() if outcome.microseconds}
    fastest = min(times, key=times.__getitem__, default=None)
    speedup = times[fastest] / ours.microseconds if fastest and ours.microseconds else None
    return PeerCase(case, ours, peers, fastest, speedup)
