"""Comparing the speed of two kernels, with a confidence interval."""

import math
import statistics
from typing import Literal

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.kernels.harness.protocol import LEAST_LAUNCHES
from parity.kernels.judge import role_gap, role_problems, why_report_is_invalid
from parity.kernels.plan import KernelPlan, cases_for, contract_for
from parity.kernels.roles import StoppedEarly, run_role
from parity.kernels.sources import RoleFile, hash_sources
from parity.store.records.changes import changed_keys
from parity.store.records.codec import FORMAT, Record, digest
from parity.store.records.judgement import Problem, Verdict
from parity.store.records.kernel_report import KernelReport, Machine, Samples
from parity.store.workspace.root import Workspace

MAX_ROUNDS = 6
# Student's t for 95%, by degrees of freedom. A round of four processes adds four, less two for the means.
_STUDENT_T = {2: 4.303, 6: 2.447, 10: 2.228, 14: 2.145, 18: 2.101, 22: 2.074}
_NORMAL_95 = 1.96


class Ratio(Record):
    """The second kernel's time over the first's, with its 95% interval."""

    case: str
    first: float
    second: float
    ratio: float
    low: float
    high: float

    def against(self, limit: float) -> Literal["slower", "within", "undecided"]:
        """Return whether the whole interval lies above the allowed slowdown, within it, or on both sides."""
        return "slower" if self.low > 1 + limit else "within" if self.high <= 1 + limit else "undecided"


class Comparison(Record):
    format: int
    task: str
    first: str
    second: str
    machine: Machine
    processes: int
    max_slowdown: float | None
    ratios: list[Ratio]
    problems: list[Problem]
    verdict: Verdict
    samples: dict[str, list[dict[str, Samples]]]
    """The timings of each process, under the keys `first` and `second`."""
    inconclusive: str | None = None
    """What a process failed to report, so that nothing could be compared."""


def ratio_of(case: str, first: list[Samples], second: list[Samples]) -> Ratio:
    """Return the ratio of two kernels' times on one case, from one set of samples for each process.

    Each process counts as one observation. Its samples share addresses and clock speeds, so they agree more closely
    than two processes do.
    """
    sides = [[math.log(one.median) for one in side] for side in (first, second)]
    within = sum(_median_variance(one) / len(side) ** 2 for side in (first, second) for one in side)
    margin = _NORMAL_95 * math.sqrt(within)
    if freedom := len(first) + len(second) - 2:
        between = sum(statistics.variance(side) / len(side) for side in sides)
        margin = max(margin, _STUDENT_T[freedom] * math.sqrt(between))
    old, new = map(statistics.fmean, sides)
    return Ratio(case, *(round(math.exp(x), 4) for x in (old, new, new - old, new - old - margin, new - old + margin)))


def _median_variance(time: Samples) -> float:
    """Estimate the variance of the median's logarithm from ranks, which assumes no distribution of the noise."""
    ordered, count = sorted(time.samples), len(time.samples)
    rank = max(0, math.floor((count - _NORMAL_95 * math.sqrt(count)) / 2))
    return (math.log(ordered[-1 - rank] / ordered[rank]) / (2 * _NORMAL_95)) ** 2


def compare(workspace: Workspace, plan: KernelPlan, first: RoleFile, second: RoleFile) -> Comparison:
    """Time two kernels in rounds of A, B, B, A until every case is decided. That order cancels a steady drift."""
    if plan.backend == "cpu":
        raise BadInput("the CPU only interprets kernels, so it times nothing. Use --backend cuda or rocm.")
    task, contract, files = plan.task, contract_for(workspace, plan), {"first": first, "second": second}
    cases, limit = cases_for(contract, task, plan.backend, plan.cases), contract.timing.max_slowdown
    sources = {side: hash_sources(workspace, task, file) for side, file in files.items()}
    times: dict[str, list[dict[str, Samples]]] = {"first": [], "second": []}
    machines: list[Machine] = []
    problems: list[Problem] = []
    ratios: list[Ratio] = []
    gap = None
    for side in ("first", "second", "second", "first") * MAX_ROUNDS:
        job = files[side].job(workspace, task, contract, plan.backend, contract.seed)
        # Only each kernel's first process compares many launches.
        job = job if times[side] else replace(job, launches=LEAST_LAUNCHES)
        try:
            machine, run = run_role(job, cases, plan.seconds, plan.env)
        except StoppedEarly as stopped:
            machine, run = stopped.machine, stopped.run
            if not (role_problems(contract, side, run) or _slowdowns(ratios, limit)):
                raise stopped.cause from None
        except CannotRun:
            if not _slowdowns(ratios, limit):
                raise
            break
        machines.append(machine)
        if not run.implemented:
            raise BadInput(f"{files[side].shown(workspace)} is not implemented, so there is nothing to time.")
        if problems := role_problems(contract, files[side].shown(workspace), run):
            ratios = []
            break
        if lack := role_gap(contract, run, cases, timed=True):
            gap = f"{files[side].shown(workspace)} {lack}"
            break
        _require_comparable(_machine_differences(machines[0], machine))
        edited = changed_keys(sources[side], hash_sources(workspace, task, files[side]))
        _require_comparable([f"{name} (it changed meanwhile)" for name in edited])
        times[side].append({case: result.time for case, result in run.cases.items() if result.time})
        if len(machines) % 4 == 0:
            ratios = [ratio_of(case, *([each[case] for each in times[name]] for name in files)) for case in cases]
            # With no limit to decide on, two rounds give a useful interval.
            if all(one.against(limit) != "undecided" for one in ratios) if limit else len(machines) == 8:
                break
    problems += _slowdowns(ratios, limit)
    undecided = limit and any(one.against(limit) == "undecided" for one in ratios)
    verdict: Verdict = "fail" if problems else "not-run" if undecided or gap else "pass"
    names = first.shown(workspace), second.shown(workspace)
    return Comparison(FORMAT, task, *names, machines[0], len(machines), limit, ratios, problems, verdict, times, gap)


def _slowdowns(ratios: list[Ratio], limit: float | None) -> list[Problem]:
    slower = [one for one in ratios if limit and one.against(limit) == "slower"]
    return [
        Problem("slower", f"takes {one.ratio - 1:.1%} longer, and the contract allows {limit:.1%}", one.case)
        for one in slower
    ]


def compare_reports(first: KernelReport, second: KernelReport) -> Comparison:
    """Compare two stored runs. Each is a single process, so the interval is too narrow to apply a limit to."""
    for name, report in (("first", first), ("second", second)):
        if reason := why_report_is_invalid(report):
            raise BadInput(f"the {name} report cannot be used: {reason}.")
        if report.verdict != "pass" or report.backend == "cpu":
            raise BadInput(f"the {name} report has no timings to compare: only a pass on a GPU has.")
    _require_comparable(
        changed_keys(_timing_conditions(first), _timing_conditions(second))
        + _machine_differences(first.machine, second.machine)
    )
    times = [{case: time for case in one.cases if (time := one.time("candidate", case))} for one in (first, second)]
    ratios = [ratio_of(case, [times[0][case]], [times[1][case]]) for case in times[0]]
    samples = {"first": [times[0]], "second": [times[1]]}
    return Comparison(
        FORMAT, first.task, first.candidate, second.candidate, first.machine, 2, None, ratios, [], "pass", samples
    )


def _timing_conditions(report: KernelReport) -> dict[str, str]:
    """Return what a time depends on, apart from the kernel and the machine."""
    contract, hashed = report.contract, ("harness", "reference")
    basis = {"task": report.task, "timing method": contract.timing.method, "cases": " ".join(report.cases)}
    basis["contract"] = digest(replace(contract, description=""))
    return basis | {name: found for name, found in report.sources.items() if name.startswith(hashed)}


def _machine_differences(first: Machine, second: Machine) -> list[str]:
    old, new = ({"platform": one.platform, "device": one.device, **one.runtime} for one in (first, second))
    return [f"{name} ({old.get(name)} and {new.get(name)})" for name in changed_keys(old, new)]


def _require_comparable(differences: list[str]) -> None:
    if differences:
        raise BadInput(
            f"these timings are not comparable. They differ in: {'; '.join(differences)}. Time both in one run."
        )
