"""Holding what a role did to its contract. Pure, so that a stored report can be judged again anywhere."""

from parity.kernels.evidence import inconclusive
from parity.kernels.harness.protocol import REPEATS
from parity.schema.judgement import Check, Problem, Verdict
from parity.schema.kernel import CaseRun, Contract, Fault, KernelReport, Observation, Reading, Role, RoleRun, ToolRun


def judge(contract: Contract, roles: dict[Role, RoleRun]) -> tuple[list[Problem], list[Check]]:
    problems, checks = [], []
    for role, run in roles.items():
        problems += role_problems(contract, role, run)
        checks += _closest(contract, role, run)
    if (least := contract.timing.min_speedup) and len(roles) == 2:
        for case, ours in roles["candidate"].cases.items():
            theirs = roles["baseline"].cases.get(case)
            if ours.time and theirs and theirs.time and (speedup := theirs.time.median / ours.time.median) < least:
                message = (
                    f"candidate: runs at {speedup:.2f}x the baseline's speed, and the contract asks for {least:g}x"
                )
                problems.append(Problem("slow", message, case))
    return problems, checks


def tool_problems(tools: list[ToolRun]) -> list[Problem]:
    """Only a tool that is both required and qualified can fail a run."""
    found = [tool for tool in tools if tool.required and tool.qualified and tool.findings]
    return [Problem("tool", f"candidate: {tool.name} reports: {tool.findings[0]}") for tool in found]


def verdict_of(problems: list[Problem], report: KernelReport) -> Verdict:
    return "fail" if problems else "not-run" if inconclusive(report) else "pass"


def role_problems(contract: Contract, role: str, run: RoleRun) -> list[Problem]:
    problems = [Problem(fault.code, f"{role}: {fault.message}") for fault in run.faults]
    if role == "baseline" and not run.implemented:
        problems.append(Problem("unimplemented", "baseline: is not implemented, so nothing qualifies the task"))
    for case, result in run.cases.items():
        problems += [Problem(fault.code, f"{role}: {fault.message}", case) for fault in _case_faults(contract, result)]
    return problems


def failed_tries(contract: Contract, roles: dict[Role, RoleRun]) -> int:
    """How many of the repeats failed, for either role on any case."""
    observations = (seen for run in roles.values() for case in run.cases.values() for seen in case.observations)
    repeats = [seen for seen in observations if seen.check.startswith(REPEATS)]
    return len(
        {index for seen in repeats for index, reading in enumerate(seen.readings) if _fault(contract, seen, reading)}
    )


def _case_faults(contract: Contract, result: CaseRun) -> list[Fault]:
    """One for each kind of fault, naming the checks that met it."""
    by_code: dict[str, list[tuple[str, Fault]]] = {}
    for seen in result.observations:
        failed = [fault for reading in seen.readings if (fault := _fault(contract, seen, reading))]
        if not failed:
            continue
        where, fault = seen.check, failed[0]
        if seen.check.startswith(REPEATS):
            code = fault.code if len(failed) == len(seen.readings) else "flaky"
            fault = Fault(
                code, f"failed {len(failed)} of {len(seen.readings)} tries, the first time so: {fault.message}"
            )
        by_code.setdefault(fault.code, []).append((where, fault))
    faults = [
        Fault(code, f"{met[0][1].message} ({_listed([where for where, _ in met])})") for code, met in by_code.items()
    ]
    if result.time and (cost := _unseen_cost(result)) > contract.timing.max_unseen:
        message = (
            f"takes {cost:.1f}x as long on inputs that it has not met, and the limit is {contract.timing.max_unseen:g}x"
        )
        faults.append(Fault("unseen-cost", message))
    return [*faults, result.fatal] if result.fatal else faults


def _listed(checks: list[str]) -> str:
    return "; ".join(checks[:3]) + (f"; {len(checks) - 3} more checks" if len(checks) > 3 else "")


def _fault(contract: Contract, seen: Observation, reading: Reading) -> Fault | None:
    if isinstance(reading, Fault):
        return reading
    if seen.exact:
        return Fault("inexact", f"{reading:.2%} of the elements differ from an exact answer") if reading else None
    gate = contract.gate
    if reading <= gate.limit:
        return None
    return Fault(
        "error", f"{gate.measure} is {reading * 100:.4g}%, and contract {contract.version} allows {gate.limit * 100:g}%"
    )


def _unseen_cost(result: CaseRun) -> float:
    """A cache makes every unseen draw dear, and noise only some."""
    return min(result.time.unseen) / result.time.median if result.time and result.time.unseen else 0.0


def _closest(contract: Contract, role: Role, run: RoleRun) -> list[Check]:
    readings = [
        (reading, f"{case}, {seen.check}")
        for case, result in run.cases.items()
        for seen in result.observations
        for reading in seen.readings
        if not seen.exact and not isinstance(reading, Fault)
    ]
    costs = [(_unseen_cost(result), case) for case, result in run.cases.items() if result.time]
    limits = (contract.gate.measure, readings, contract.gate.limit), ("unseen cost", costs, contract.timing.max_unseen)
    # A Check divides by its limit, and a gate may ask for every element.
    return [
        Check(f"{role} {name}", max(found)[0], limit, max(found)[1]) for name, found, limit in limits if found and limit
    ]
