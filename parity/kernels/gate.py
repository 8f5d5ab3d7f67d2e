"""One run of a task: both roles, then the tools, and a report that is bound to its sources."""

from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun, unknown
from parity.kernels import tools
from parity.kernels.files import CANDIDATE, CONTRACT, read_contract, task_path
from parity.kernels.harness.protocol import RoleJob
from parity.kernels.history import had_candidate
from parity.kernels.judge import judge, role_problems, tool_problems, verdict_of
from parity.kernels.roles import StoppedEarly, run_role
from parity.kernels.sources import TAMPERED, RoleFile, hash_sources
from parity.schema.changes import changed_keys
from parity.schema.codec import FORMAT, now
from parity.schema.judgement import Problem
from parity.schema.kernel import Contract, Fault, KernelReport, Machine, Role, RoleRun, ToolRun, TrialOptions
from parity.schema.row import Backend
from parity.workspace.root import Workspace


@dataclass(frozen=True, slots=True)
class KernelPlan:
    task: str
    backend: Backend
    cases: list[str] = field(default_factory=list)
    """Empty for all that the backend runs."""
    repeat: int = 0
    seconds: float = 600.0
    env: dict[str, str] = field(default_factory=dict)
    choices: TrialOptions = field(default_factory=TrialOptions)
    row: str | None = None


def contract_for(workspace: Workspace, plan: KernelPlan) -> Contract:
    contract, version = read_contract(workspace, plan.task), plan.choices.contract
    for name in ("reference.py", "baseline.py"):
        if not workspace.has(path := task_path(plan.task, name)):
            raise BadInput(f"{path} is missing.")
    if version is not None and version not in contract.gates:
        raise unknown("contract version", str(version), map(str, contract.gates), task_path(plan.task, CONTRACT))
    return contract.at(version or contract.version)


def cases_for(contract: Contract, task: str, backend: Backend, asked: list[str]) -> list[str]:
    """The CPU takes the small cases, and a GPU the full ones. Either may be asked for any by name."""
    every = contract.cases | contract.small
    for case in asked:
        if case not in every:
            raise unknown("case", case, every, task_path(task, CONTRACT))
    if cases := [case for case in every if case in asked] or list(
        contract.small if backend == "cpu" else contract.cases
    ):
        return cases
    raise CannotRun(f"{task} has no cases for the CPU. Add a [small] table to its contract.")


def run_task(workspace: Workspace, plan: KernelPlan) -> KernelReport:
    task, contract = plan.task, contract_for(workspace, plan)
    cases = cases_for(contract, task, plan.backend, plan.cases)
    chosen = tools.chosen(workspace, plan.choices.tools, plan.backend)
    seed = contract.seed if plan.choices.seed is None else plan.choices.seed
    candidate = RoleFile.candidate(workspace, task, plan.choices.candidate)
    before = hash_sources(workspace, task, candidate)

    baseline = RoleFile(workspace.root / task_path(task, "baseline.py"))
    job = baseline.job(workspace, task, contract, plan.backend, seed, plan.repeat)
    machine, first = _run_baseline(plan, job, cases)
    job = candidate.job(workspace, task, contract, plan.backend, seed, plan.repeat)
    second, stop = _run_candidate(workspace, plan, job, cases)
    roles: dict[Role, RoleRun] = {"baseline": first, "candidate": second}
    problems, checks = judge(contract, roles)

    tool_runs: list[ToolRun] = []
    if second.implemented and not stop and not any(problem.code == "timeout" for problem in problems):
        for name, tool in chosen.items():
            # Overhanging tiles are where addresses go wrong, and only the small cases have them.
            watched = [*contract.small, *(cases if tool.cases == "all" or not contract.small else ())]
            watched = cases if plan.cases else list(dict.fromkeys(watched))
            try:
                tool_runs.append(tools.watch(workspace, name, tool, job, watched, plan.seconds, plan.env))
            except CannotRun as error:
                tool_runs.append(ToolRun(name, tool.required, False, False, False, reason=str(error)))
    problems += tool_problems(tool_runs) + _tampering(workspace, task, candidate, before)
    report = KernelReport(
        format=FORMAT,
        task=task,
        created=now(),
        backend=plan.backend,
        contract=contract,
        candidate=candidate.shown(workspace),
        sources=before,
        machine=machine,
        seed=seed,
        repeat=plan.repeat,
        cases=cases,
        roles=roles,
        problems=problems,
        checks=checks,
        verdict="not-run",
        tools=tool_runs,
        planted=True,
    )
    if stop and not problems:
        raise stop
    return replace(report, verdict=verdict_of(problems, report)).sealed()


def _run_baseline(plan: KernelPlan, job: RoleJob, cases: list[str]) -> tuple[Machine, RoleRun]:
    """A baseline that cannot go on raises CannotRun, unless it has already failed."""
    try:
        return run_role(job, cases, plan.seconds, plan.env)
    except StoppedEarly as stopped:
        if not role_problems(job.contract, "baseline", stopped.run):
            raise stopped.cause from None
        return stopped.machine, stopped.run


def _run_candidate(
    workspace: Workspace, plan: KernelPlan, job: RoleJob, cases: list[str]
) -> tuple[RoleRun, CannotRun | None]:
    """Return the candidate's run, and what kept it from finishing. That counts only if nothing else has failed."""
    try:
        run = run_role(job, cases, plan.seconds, plan.env)[1] if Path(job.file).exists() else RoleRun(implemented=False)
    except StoppedEarly as stopped:
        return stopped.run, stopped.cause
    except CannotRun as error:
        return RoleRun(cannot_run=str(error)), error
    if not run.implemented and not plan.choices.candidate and had_candidate(workspace, plan.task, plan.row):
        message = f"is missing or raises NotImplementedError, and this row has tracked a real one. Restore {CANDIDATE}"
        return replace(run, faults=[Fault("unimplemented", message)]), None
    return run, None


def _tampering(workspace: Workspace, task: str, candidate: RoleFile, before: dict[str, str]) -> list[Problem]:
    try:
        names = changed_keys(before, hash_sources(workspace, task, candidate))
    except BadInput:
        names = ["contract"]
    return [Problem(TAMPERED, f"these changed while the task ran: {', '.join(names)}")] if names else []
