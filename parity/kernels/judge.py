"""Judging each role's readings by the contract. It reads no files, so a stored report can be judged again anywhere."""

from collections.abc import Iterator

from parity.kernels.evidence import inconclusive
from parity.kernels.harness.protocol import REPEATS
from parity.schema.judgement import Check, Problem, Verdict
from parity.schema.kernel import CaseRun, Contract, Fault, KernelReport, Observation, Reading, Role, RoleRun, ToolRun

SOURCES_CHANGED = "sources-changed"


def judge(contract: Contract, roles: dict[Role, RoleRun]) -> tuple[list[Problem], list[Check]]:
    """Return the roles' problems, and how close each role came to the contract's limits."""
    problems, checks = [], []
    for role, run in roles.items():
        problems += role_problems(contract, role, run)
        checks += _worst_readings(contract, role, run)
    if (least := contract.timing.min_speedup) and len(roles) == 2:
        problems += _too_slow(roles["baseline"], roles["candidate"], least)
    return problems, checks


def _too_slow(baseline: RoleRun, candidate: RoleRun, least: float) -> Iterator[Problem]:
    for case, result in candidate.cases.items():
        baseline_time = baseline.cases[case].time if case in baseline.cases else None
        if result.time and baseline_time and (speedup := baseline_time.median / result.time.median) < least:
            message = f"candidate: runs at {speedup:.2f}x the baseline's speed, and the contract asks for {least:g}x"
            yield Problem("slow", message, case)


def tool_problems(tools: list[ToolRun]) -> list[Problem]:
    """Return the tools' findings as problems. Only a tool that is both required and qualified can fail a run."""
    found = [tool for tool in tools if tool.required and tool.qualified and tool.findings]
    return [Problem("tool", f"candidate: {tool.name} reports: {tool.findings[0]}") for tool in found]


def verdict_of(problems: list[Problem], report: KernelReport) -> Verdict:
    return "fail" if problems else "not-run" if inconclusive(report) else "pass"


def why_report_is_invalid(report: KernelReport) -> str | None:
    """Judge a stored report again by its own contract, and return why it cannot be trusted, or None."""
    if report.seal is None:
        return "it was never finalized"
    if report.finalized().seal != report.seal:
        return "it was edited after it was finalized"
    if set(report.roles) != {"baseline", "candidate"}:
        return "it lacks a role"
    problems = judge(report.contract, report.roles)[0] + tool_problems(report.tools)
    problems += [problem for problem in report.problems if problem.code == SOURCES_CHANGED]
    if report.verdict == "pass" and any(list(run.cases) != report.cases for run in report.roles.values()):
        return "it lacks some of its cases"
    if (verdict := verdict_of(problems, report)) != report.verdict:
        reason = f": {inconclusive(report)[0]}" if verdict == "not-run" else ""
        return f"its verdict does not follow from its readings{reason}"
    return None


def role_problems(contract: Contract, role: str, run: RoleRun) -> list[Problem]:
    problems = [Problem(fault.code, f"{role}: {fault.message}") for fault in run.faults]
    if role == "baseline" and not run.implemented:
        problems.append(Problem("unimplemented", "baseline: is not implemented, so nothing qualifies the task"))
    for case, result in run.cases.items():
        problems += [Problem(fault.code, f"{role}: {fault.message}", case) for fault in _case_faults(contract, result)]
    return problems


def failed_tries(contract: Contract, roles: dict[Role, RoleRun]) -> int:
    """Return how many of the repeats failed, for either role on any case."""
    observations = (
        observation for run in roles.values() for case in run.cases.values() for observation in case.observations
    )
    repeats = [observation for observation in observations if observation.check.startswith(REPEATS)]
    return len(
        {
            index
            for observation in repeats
            for index, reading in enumerate(observation.readings)
            if _fault(contract, observation, reading)
        }
    )


def _case_faults(contract: Contract, result: CaseRun) -> list[Fault]:
    """Return one fault for each code that occurred on a case, naming the checks that found it."""
    by_code: dict[str, list[tuple[str, Fault]]] = {}
    for observation in result.observations:
        failed = [fault for reading in observation.readings if (fault := _fault(contract, observation, reading))]
        if not failed:
            continue
        where, fault = observation.check, failed[0]
        if observation.check.startswith(REPEATS):
            code = fault.code if len(failed) == len(observation.readings) else "flaky"
            fault = Fault(
                code, f"failed {len(failed)} of {len(observation.readings)} tries, the first time so: {fault.message}"
            )
        by_code.setdefault(fault.code, []).append((where, fault))
    faults = [
        Fault(code, f"{occurrences[0][1].message} ({_listed([where for where, _ in occurrences])})")
        for code, occurrences in by_code.items()
    ]
    if result.time and (cost := _unseen_cost(result)) > contract.timing.max_unseen:
        message = (
            f"takes {cost:.1f}x as long on inputs that it has not met, and the limit is {contract.timing.max_unseen:g}x"
        )
        faults.append(Fault("unseen-cost", message))
    return [*faults, result.fatal] if result.fatal else faults


def _listed(checks: list[str]) -> str:
    return "; ".join(checks[:3]) + (f"; {len(checks) - 3} more checks" if len(checks) > 3 else "")


def _fault(contract: Contract, observation: Observation, reading: Reading) -> Fault | None:
    if isinstance(reading, Fault):
        return reading
    if observation.exact:
        return Fault("inexact", f"{reading:.2%} of the elements differ from an exact answer") if reading else None
    gate = contract.gate
    if reading <= gate.limit:
        return None
    return Fault(
        "error", f"{gate.measure} is {reading * 100:.4g}%, and contract {contract.version} allows {gate.limit * 100:g}%"
    )


def _unseen_cost(result: CaseRun) -> float:
    """Return the time on new inputs over the usual time.

    It takes the fastest of the new inputs, because a kernel that caches results is slow on all of them, and noise slows
    only some.
    """
    return min(result.time.unseen) / result.time.median if result.time and result.time.unseen else 0.0


def _worst_readings(contract: Contract, role: Role, run: RoleRun) -> list[Check]:
    """Return a role's largest error and its largest slowdown on new inputs, each with its limit."""
    readings = [
        (reading, f"{case}, {observation.check}")
        for case, result in run.cases.items()
        for observation in result.observations
        for reading in observation.readings
        if not observation.exact and not isinstance(reading, Fault)
    ]
    costs = [(_unseen_cost(result), case) for case, result in run.cases.items() if result.time]
    limits = (contract.gate.measure, readings, contract.gate.limit), ("unseen cost", costs, contract.timing.max_unseen)
    # A Check divides by its limit, and a gate may ask for every element.
    return [
        Check(f"{role} {name}", max(found)[0], limit, max(found)[1]) for name, found, limit in limits if found and limit
    ]
