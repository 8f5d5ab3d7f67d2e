"""Running a kernel row's target through the gate."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.kernels import tools
from parity.kernels.files import read_contract
from parity.kernels.gate import KernelPlan, cases_for, run_task
from parity.kernels.judge import failed_tries
from parity.kernels.labels import executables_of, judgement_of, kernel_labels
from parity.kernels.roles import environment_for
from parity.kernels.sources import RoleFile
from parity.schema.codec import Record, convert
from parity.schema.job import Measurement
from parity.schema.kernel import KernelReport
from parity.schema.labels import Label
from parity.schema.receipt import Identity
from parity.workspace.job import JobSpec

ENGINE = "kernel"


class KernelTargetOptions(Record):
    """A kernel target's `options` table."""

    tools: list[str] = []


def plan_for(job: JobSpec) -> KernelPlan:
    target, options = job.target, job.options
    if target.engine != ENGINE:
        raise BadInput(f"{job.table}: a kernel row's engine is '{ENGINE}', not '{target.engine}'.")
    own_tools = convert(target.options, KernelTargetOptions, f"{job.table}: options").tools
    choices = replace(options.trial, tools=[*own_tools, *options.trial.tools])
    cases, repeat = options.cases or target.cases or [], options.repeat if options.repeat > 1 else 0
    seconds = choices.timeout or target.timeout
    return KernelPlan(str(job.row.kernel), target.backend, cases, repeat, seconds, target.env, choices, job.row_name)


def measure(job: JobSpec) -> Measurement:
    plan, is_trial = plan_for(job), job.options.trial.is_trial
    all_cases = cases_for(read_contract(job.workspace, plan.task), plan.task, plan.backend, job.target.cases or [])
    report = run_task(job.workspace, plan)
    some_cases, machine = not set(all_cases) <= set(report.cases), report.machine
    labels = kernel_labels(report, trial=is_trial, some_cases=some_cases)
    if job.options.profiler and (failure := _profile(job, plan, report)):
        labels.append(Label.PROFILER_FAILED.text(failure))
    return Measurement(
        Identity(machine.platform, {"type": plan.backend, **machine.device}, machine.runtime, executables_of(report)),
        judgement_of(report),
        labels=labels,
        can_pass=report.verdict == "pass",
        partial=some_cases or is_trial,
        tries=job.options.repeat,
        failed_tries=failed_tries(report.contract, report.roles),
        report=report,
    )


def _profile(job: JobSpec, plan: KernelPlan, report: KernelReport) -> str | None:
    """Call the candidate once more under the profiler, which is so in none of the timings. Return how that failed."""
    candidate = RoleFile.candidate(job.workspace, plan.task, plan.choices.candidate)
    role_job = candidate.job(job.workspace, plan.task, report.contract, plan.backend, report.seed)
    command = [*job.options.profiler, *tools.once_command(role_job, report.cases)]
    env = environment_for(plan.backend, plan.env)
    with tempfile.NamedTemporaryFile() as log:
        try:
            return tools.run_logged(command, job.workspace.root, env, plan.backend, plan.seconds, Path(log.name))
        except CannotRun as error:
            return f"could not run: {error}"
