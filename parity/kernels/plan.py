"""Deciding what one run of a kernel task covers: its contract, cases, tools and deadline."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun, unknown
from parity.kernels.files import CONTRACT, read_contract, task_path
from parity.store.records.codec import Record, convert
from parity.store.records.kernel_contract import Contract
from parity.store.records.kernel_report import TrialOptions
from parity.store.records.row import Backend
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace

ENGINE = "kernel"


class KernelTargetOptions(Record):
    """A kernel target's `options` table."""

    tools: list[str] = []


@dataclass(frozen=True, slots=True)
class KernelPlan:
    task: str
    backend: Backend
    cases: list[str] = field(default_factory=list)
    """The cases to run. An empty list means all of the backend's."""
    repeat: int = 0
    seconds: float = 600.0
    """The deadline for each case."""
    env: dict[str, str] = field(default_factory=dict)
    trial: TrialOptions = field(default_factory=TrialOptions)
    row: str | None = None
    only_cases: bool = False
    """Whether the command line named the cases, so that no others are added."""


def plan_for(job: JobSpec) -> KernelPlan:
    """Return the plan for a row's target, with the command line's options applied."""
    target, options = job.target, job.options
    if target.engine != ENGINE:
        raise BadInput(f"{job.table}: a kernel row's engine is '{ENGINE}', not '{target.engine}'.")
    own_tools = convert(target.options, KernelTargetOptions, f"{job.table}: options").tools
    trial = replace(options.trial, tools=[*own_tools, *options.trial.tools])
    cases, repeat = options.cases or target.cases or [], options.repeat if options.repeat > 1 else 0
    seconds = trial.timeout or target.timeout
    task, only_cases = str(job.row.kernel), bool(options.cases)
    return KernelPlan(task, target.backend, cases, repeat, seconds, target.env, trial, job.row_name, only_cases)


def contract_for(workspace: Workspace, plan: KernelPlan) -> Contract:
    """Return the task's contract, at the earlier version that a trial asks for, if any."""
    contract, version = read_contract(workspace, plan.task), plan.trial.contract
    for name in ("reference.py", "baseline.py"):
        path = task_path(plan.task, name)
        if not workspace.has(path):
            raise BadInput(f"{path} is missing.")
    if version is not None and version not in contract.gates:
        raise unknown("contract version", str(version), map(str, contract.gates), task_path(plan.task, CONTRACT))
    return contract.at(version or contract.version)


def cases_for(contract: Contract, task: str, backend: Backend, asked: list[str]) -> list[str]:
    """Return the cases that were asked for, or else the small ones on the CPU and the full ones on a GPU."""
    for case in asked:
        if "=" in case and not contract.has_case(case):
            raise BadInput(f"{case} is not among the shapes of {task_path(task, CONTRACT)}. Give every parameter.")
        if not contract.has_case(case):
            raise unknown("case", case, contract.listed, task_path(task, CONTRACT))
    default = contract.small if backend == "cpu" else contract.cases
    if cases := [case for case in dict.fromkeys([*contract.listed, *asked]) if case in asked] or list(default):
        return cases
    raise CannotRun(f"{task} has no cases for the CPU. Add a [small] table to its contract.")
