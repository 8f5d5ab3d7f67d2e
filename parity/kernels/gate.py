"""Running a task once: the baseline, the candidate and then the tools, such as sanitizers."""

from pathlib import Path

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.kernels import tools
from parity.kernels.files import CANDIDATE, task_path
from parity.kernels.harness.protocol import RoleJob
from parity.kernels.history import had_candidate
from parity.kernels.judge import SOURCES_CHANGED, judge, role_problems, tool_problems, verdict_of
from parity.kernels.plan import KernelPlan as KernelPlan
from parity.kernels.plan import cases_for, contract_for
from parity.kernels.roles import StoppedEarly, run_role
from parity.kernels.sources import RoleFile, hash_sources
from parity.schema.changes import changed_keys
from parity.schema.codec import FORMAT, now
from parity.schema.judgement import Problem
from parity.schema.kernel_contract import Fault
from parity.schema.kernel_report import KernelReport, Machine, Role, RoleRun
from parity.schema.kernel_tools import ToolRun
from parity.workspace.root import Workspace


def run_task(workspace: Workspace, plan: KernelPlan) -> KernelReport:
    """Run and judge a task. The report holds the hashes of the files that it was made from."""
    task, contract = plan.task, contract_for(workspace, plan)
    cases = cases_for(contract, task, plan.backend, plan.cases)
    chosen = tools.chosen(workspace, plan.trial.tools, plan.backend)
    seed = contract.seed if plan.trial.seed is None else plan.trial.seed
    candidate = RoleFile.candidate(workspace, task, plan.trial.candidate)
    sources = hash_sources(workspace, task, candidate)

    baseline = RoleFile(workspace.root / task_path(task, "baseline.py"))
    job = baseline.job(workspace, task, contract, plan.backend, seed, plan.repeat)
    machine, baseline_run = _run_baseline(plan, job, cases)
    job = candidate.job(workspace, task, contract, plan.backend, seed, plan.repeat)
    candidate_run, stop = _run_candidate(workspace, plan, job, cases)
    roles: dict[Role, RoleRun] = {"baseline": baseline_run, "candidate": candidate_run}
    problems, checks = judge(contract, roles)

    tool_runs: list[ToolRun] = []
    if candidate_run.implemented and not stop and not any(problem.code == "timeout" for problem in problems):
        for name, tool in chosen.items():
            # Overhanging tiles are where addresses go wrong, and only the small cases have them.
            watched = [*contract.small, *(cases if tool.cases == "all" or not contract.small else ())]
            watched = cases if plan.cases else list(dict.fromkeys(watched))
            try:
                tool_runs.append(tools.watch(workspace, name, tool, job, watched, plan.seconds, plan.env))
            except CannotRun as error:
                tool_runs.append(ToolRun(name, tool.required, False, False, False, reason=str(error)))
    problems += tool_problems(tool_runs) + _changed_during_run(workspace, task, candidate, sources)
    report = KernelReport(
        format=FORMAT,
        task=task,
        created=now(),
        backend=plan.backend,
        contract=contract,
        candidate=candidate.shown(workspace),
        sources=sources,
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
    return replace(report, verdict=verdict_of(problems, report)).finalized()


def _run_baseline(plan: KernelPlan, job: RoleJob, cases: list[str]) -> tuple[Machine, RoleRun]:
    """Return the baseline's run. Raise CannotRun if it stopped early without having failed."""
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
    if not run.implemented and not plan.trial.candidate and had_candidate(workspace, plan.task, plan.row):
        message = f"is missing or raises NotImplementedError, and this row has tracked a real one. Restore {CANDIDATE}"
        return replace(run, faults=[Fault("unimplemented", message)]), None
    return run, None


def _changed_during_run(workspace: Workspace, task: str, candidate: RoleFile, sources: dict[str, str]) -> list[Problem]:
    try:
        names = changed_keys(sources, hash_sources(workspace, task, candidate))
    except BadInput:
        names = ["contract"]
    return [Problem(SOURCES_CHANGED, f"these changed while the task ran: {', '.join(names)}")] if names else []
