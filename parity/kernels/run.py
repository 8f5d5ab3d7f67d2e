"""Running a kernel row's target: the baseline, the candidate and then the tools, such as sanitizers."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.kernels import shapes, tools
from parity.kernels.files import CANDIDATE, task_path
from parity.kernels.harness.protocol import LEAST_LAUNCHES, RoleJob
from parity.kernels.judge import SOURCES_CHANGED, case_faults, judge, role_problems, tool_problems, verdict_of
from parity.kernels.plan import KernelPlan, cases_for, contract_for, plan_for
from parity.kernels.roles import StoppedEarly, run_role, started_early
from parity.kernels.sources import RoleFile, hash_sources
from parity.kernels.verify import measurement_of
from parity.kernels.workers import environment_for
from parity.store.host.process import Child
from parity.store.ledger import receipts
from parity.store.ledger.index import Ledger
from parity.store.records.changes import changed_keys
from parity.store.records.codec import FORMAT, now
from parity.store.records.job import Measurement
from parity.store.records.judgement import Problem
from parity.store.records.kernel_contract import Contract, Fault
from parity.store.records.kernel_report import KernelReport, Machine, Role, RoleRun, ToolRun
from parity.store.records.labels import Label
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace


def measure(job: JobSpec) -> Measurement:
    """Run the target's task, and profile the candidate if that was asked for."""
    plan, is_trial = plan_for(job), job.options.trial.is_trial
    report = run_task(job.workspace, plan)
    measurement = measurement_of(report, trial=is_trial, some_cases=plan.only_cases)
    if job.options.profiler and (failure := _profile(job, plan, report)):
        measurement.labels.append(Label.PROFILER_FAILED.text(failure))
    return measurement


def _profile(job: JobSpec, plan: KernelPlan, report: KernelReport) -> str | None:
    """Call the candidate again under the profiler, apart from the timed calls. Return what went wrong, if any."""
    candidate = RoleFile.candidate(job.workspace, plan.task, plan.trial.candidate)
    role_job = candidate.job(job.workspace, plan.task, report.contract, plan.backend, report.seed)
    command = [*job.options.profiler, *tools.once_command(role_job, report.cases)]
    env = environment_for(plan.backend, plan.env)
    with tempfile.NamedTemporaryFile() as log:
        try:
            return tools.run_logged(command, job.workspace.root, env, plan.backend, plan.seconds, Path(log.name))
        except CannotRun as error:
            return f"could not run: {error}"


def run_task(workspace: Workspace, plan: KernelPlan) -> KernelReport:
    """Run and judge a task. The report holds the hashes of the files that it was made from."""
    task, contract = plan.task, contract_for(workspace, plan)
    cases = cases_for(contract, task, plan.backend, plan.cases)
    chosen = tools.chosen(workspace, plan.trial.tools, plan.backend)
    seed = contract.seed if plan.trial.seed is None else plan.trial.seed
    shape_seed = shapes.new_seed() if plan.trial.seed is None else plan.trial.seed
    more_cases = [] if plan.only_cases else _more_cases(workspace, plan, contract, cases, shape_seed)
    candidate = RoleFile.candidate(workspace, task, plan.trial.candidate)
    sources = hash_sources(workspace, task, candidate)

    baseline = RoleFile(workspace.root / task_path(task, "baseline.py"))
    baseline_job = baseline.job(workspace, task, contract, plan.backend, seed, plan.repeat)
    job = candidate.job(workspace, task, contract, plan.backend, seed, plan.repeat)
    with started_early(job, plan.env) as process:
        machine, baseline_run, more_cases = _run_baseline(plan, baseline_job, cases, more_cases)
        soaked = replace(job, untimed=more_cases, launches=LEAST_LAUNCHES)
        candidate_run, stop = _run_candidate(workspace, plan, soaked, cases + more_cases, process)
    roles: dict[Role, RoleRun] = {"baseline": baseline_run, "candidate": candidate_run}
    problems, checks = judge(contract, roles, more_cases)

    tool_runs: list[ToolRun] = []
    if candidate_run.implemented and not stop and not any(problem.code == "timeout" for problem in problems):
        for name, tool in chosen.items():
            # Overhanging tiles are where addresses go wrong, and the full cases seldom have them.
            taken = [case for case, result in candidate_run.cases.items() if case in more_cases and not result.refused]
            watched = [*contract.small, *(cases + taken if tool.cases == "all" or not contract.small else ())]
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
        more_cases=more_cases,
        shape_seed=None if plan.only_cases else shape_seed,
    )
    if stop and not problems:
        raise stop
    return replace(report, verdict=verdict_of(problems, report)).finalized()


def _more_cases(workspace: Workspace, plan: KernelPlan, contract: Contract, cases: list[str], seed: int) -> list[str]:
    """Return the small cases, the shapes that have failed before, and then new ones."""
    small = [] if plan.backend == "cpu" else list(contract.small)
    failed = failed_cases(workspace, plan.row, plan.backend) if plan.row else []
    again = [case for case in failed if case not in contract.listed and contract.has_case(case)]
    drawn = shapes.shapes_to_check(contract, cases, plan.backend, seed)
    return [case for case in dict.fromkeys(small + again + drawn) if case not in cases]


def _run_baseline(
    plan: KernelPlan, job: RoleJob, cases: list[str], more_cases: list[str]
) -> tuple[Machine, RoleRun, list[str]]:
    """Return the baseline's run, and those of `more_cases` that the candidate must face.

    Where the contract promises no shapes, a drawn one counts only if the reference and the baseline can take it.
    Raise CannotRun if the baseline stopped early without having failed.
    """
    guesses = [case for case in more_cases if not job.contract.is_promised(case)]
    try:
        machine, run = run_role(replace(job, untimed=guesses, part="baseline"), cases + guesses, plan.seconds, plan.env)
    except StoppedEarly as stopped:
        machine, run = stopped.machine, stopped.run
        if not role_problems(job.contract, "baseline", _on(run, cases)):
            raise stopped.cause from None
    met = [case for case, result in run.cases.items() if not (result.refused or case_faults(job.contract, result))]
    return machine, _on(run, cases), [case for case in more_cases if case in met or case not in guesses]


def _on(run: RoleRun, cases: list[str]) -> RoleRun:
    return replace(run, cases={case: result for case, result in run.cases.items() if case in cases})


def _run_candidate(
    workspace: Workspace, plan: KernelPlan, job: RoleJob, cases: list[str], process: Child | None
) -> tuple[RoleRun, CannotRun | None]:
    """Return the candidate's run, and what kept it from finishing. That counts only if nothing else has failed."""
    try:
        run = RoleRun(implemented=False)
        if Path(job.file).exists():
            _, run = run_role(job, cases, plan.seconds, plan.env, process=process)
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


def failed_cases(workspace: Workspace, row: str, backend: str) -> list[str]:
    """Return the cases that a row's findings name. A shape among them is checked for good, not left to chance."""
    paths = (
        path for path in workspace.list("findings") if path.startswith(f"findings/{row}-") and "/receipts/" in path
    )
    found = [receipts.parse_stored(workspace.read(path), path).receipt for path in paths if path.endswith(".json")]
    own = [receipt for receipt in found if (receipt.row, receipt.backend) == (row, backend)]
    own.sort(key=lambda receipt: receipt.created)
    return [problem.case for receipt in own for problem in receipt.judgement.problems if problem.case]


def had_candidate(workspace: Workspace, task: str, row: str | None) -> bool:
    """Return whether the row has passed here, or git holds a version of the task's candidate that was no stub."""
    if row and any(entry.verdict == "pass" and not entry.partial for entry in Ledger(workspace).history(row)):
        return True
    if not (repository := workspace.repository):
        return False
    path = repository.prefix + task_path(task, CANDIDATE)
    commits = repository.ask("log", "--format=%H", "--diff-filter=AM", "--", path) or ""
    return any(b"NotImplementedError" not in repository.git("show", f"{commit}:{path}") for commit in commits.split())
