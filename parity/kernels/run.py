"""Running a kernel row's target."""

import tempfile
from pathlib import Path

from parity.errors import CannotRun
from parity.kernels import tools
from parity.kernels.files import read_contract
from parity.kernels.gate import run_task
from parity.kernels.measurement import measurement_of
from parity.kernels.plan import KernelPlan, cases_for, plan_for
from parity.kernels.sources import RoleFile
from parity.kernels.workers import environment_for
from parity.schema.job import Measurement
from parity.schema.kernel_report import KernelReport
from parity.schema.labels import Label
from parity.workspace.job import JobSpec


def measure(job: JobSpec) -> Measurement:
    """Run the target's task, and profile the candidate if that was asked for."""
    plan, is_trial = plan_for(job), job.options.trial.is_trial
    all_cases = cases_for(read_contract(job.workspace, plan.task), plan.task, plan.backend, job.target.cases or [])
    report = run_task(job.workspace, plan)
    measurement = measurement_of(report, trial=is_trial, some_cases=not set(all_cases) <= set(report.cases))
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
