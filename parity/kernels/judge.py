"""Judging each role's readings by the contract, and whether a run in which nothing failed showed enough to pass.

It reads no files, so a stored report can be judged again anywhere.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from parity.kernels.harness.protocol import ALLOCATIONS, CHOICE, REPEATS, SCALED, SOAK
from parity.store.records.judgement import CaughtFault, Check, Problem, Verdict
from parity.store.records.kernel_contract import OUT, Contract, Fault, Reading
from parity.store.records.kernel_report import CaseRun, KernelReport, Observation, PlantedFault, Role, RoleRun, ToolRun

SOURCES_CHANGED = "sources-changed"
UNLISTED_SHAPE = "unlisted-shape"
ONLY_ADDED = ", only on an added check's inputs"
_OF_VALUES = ("error", "inexact", "unwritten", "non-finite", "zeros", "stale", "range", "race")
"""The codes of faults that lie in one output. The others are faults of the whole call."""
_ALWAYS = ("first call", "new addresses", "new values", "inputs restored")
_TIMED = ("first call, as measured", "new values, as measured", "timed calls", "unseen draws")
_MUST_CATCH: dict[PlantedFault, float] = {
    "zeros": 1.0,
    "scale": 0.5,
    "tail": 0.25,
    "constant": 1.0,
    "shift": 1.0,
    "no-update": 1.0,
}
"""The size at which the gate must catch each planted fault, on every case."""
_NOT_ALWAYS_PLANTED = ("constant", "shift", "no-update")
"""The first two need elements that differ, and the last an output that is updated in place."""


@dataclass(frozen=True, slots=True)
class Advisory:
    """An advisory check that a role missed, with what was seen on the first of those cases."""

    check: str
    role: str
    code: str
    message: str
    cause: str
    cases: list[str]


def judge(
    contract: Contract, roles: dict[Role, RoleRun], more_cases: Sequence[str] = ()
) -> tuple[list[Problem], list[Check]]:
    """Return the roles' problems, and how close each role came to the contract's limits."""
    problems, checks = [], []
    for role, run in roles.items():
        problems += _by_shape(contract, role, role_problems(contract, role, run), more_cases)
        checks += _worst_readings(contract, role, run)
    if (least := contract.timing.min_speedup) and len(roles) == 2:
        problems += _too_slow(roles["baseline"], roles["candidate"], least)
    return problems, checks


def _by_shape(contract: Contract, role: str, problems: list[Problem], more_cases: Sequence[str]) -> list[Problem]:
    """Return the problems on the run's own cases, or else one for the first of the other shapes that failed.

    Each run draws other shapes, so naming them all would make the same failure look new each time.
    """
    own = [problem for problem in problems if problem.case not in more_cases]
    if any(problem.case for problem in own) or own == problems:
        return own
    first = next(problem for problem in problems if problem.case in more_cases)
    failed = len({problem.case for problem in problems} - {None})
    message = (
        f"{role}: is right on the listed cases, and wrong on {failed} of {len(more_cases)} other shapes, as when "
        f"a kernel needs sizes that fill its tiles. On this one, {first.code}{first.message.removeprefix(role)}"
    )
    if not contract.is_promised(str(first.case)):
        message += ". If it is not meant for this shape, make it raise an error, or state [shapes] in contract.toml"
    return [*own, Problem(UNLISTED_SHAPE, message, first.case)]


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
    cases = (case for run in report.roles.values() for case in run.cases.values())
    if {seen.output for case in cases for seen in case.observations} - report.contract.all_outputs.keys():
        return "it has readings of an output that its contract lacks"
    problems = judge(report.contract, report.roles, report.more_cases)[0] + tool_problems(report.tools)
    problems += [problem for problem in report.problems if problem.code == SOURCES_CHANGED]
    owed = {"baseline": report.cases, "candidate": report.cases + report.more_cases}
    if report.verdict == "pass" and any(list(run.cases) != owed[role] for role, run in report.roles.items()):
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
        problems += [Problem(fault.code, f"{role}: {fault.message}", case) for fault in case_faults(contract, result)]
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
            if not observation.gate(contract).passes(reading)
        }
    )


def advisories(contract: Contract, role: str, run: RoleRun) -> list[Advisory]:
    """Return the advisory checks that a role missed. A case that failed outright says nothing about their causes."""
    found: dict[str, Advisory] = {}
    for case, result in run.cases.items():
        if case_faults(contract, result):
            continue
        for check, fault, cause in _advisory_misses(contract, result):
            advisory = found.setdefault(check, Advisory(check, role, fault.code, fault.message, cause, []))
            if case not in advisory.cases:
                advisory.cases.append(case)
    return list(found.values())


def _advisory_misses(contract: Contract, result: CaseRun) -> Iterator[tuple[str, Fault, str]]:
    for observation in result.observations:
        if (check := observation.added) and (misses := observation.misses(contract)):
            yield check, _fault(contract, observation, misses[0]), result.causes.get(check, "")
    if result.refused:
        cause = "The contract states no [shapes], so a kernel may refuse any that it does not list."
        yield "unlisted_shapes", Fault("refused", result.refused.removesuffix(".")), cause
    if result.false_assumptions:
        fault = Fault("undefined", f"the condition of tl.assume is false in {'; '.join(result.false_assumptions)}")
        yield "false_assumption", fault, "The values are right here, but a compiler may then produce any code."


def case_faults(contract: Contract, result: CaseRun) -> list[Fault]:
    """Return one fault for each code that occurred on a case, naming the checks that found it.

    If only added checks failed, each gets a fault of its own, which gives the cause that the check looks for.
    """
    failed = [(observation, misses) for observation in result.observations if (misses := observation.fails(contract))]
    only_added = all(observation.added for observation, _ in failed)
    by_kind: dict[tuple[str, str | None], tuple[str, list[str]]] = {}
    for observation, misses in failed:
        fault, tries = _fault(contract, observation, misses[0]), len(observation.readings)
        if observation.check.startswith(REPEATS):
            code = fault.code if len(misses) == tries else "flaky"
            fault = Fault(code, f"failed {len(misses)} of {tries} tries, the first time so: {fault.message}")
        added = observation.added if only_added and fault.code != "race" else None
        cause = result.causes.get(added or "", "").removesuffix(".")
        message = fault.message + ONLY_ADDED * bool(added) + f". {cause}" * bool(cause)
        by_kind.setdefault((fault.code, added), (message, []))[1].append(observation.check)
    faults = [
        Fault(code, f"{message} ({_listed(list(dict.fromkeys(checks)))})")
        for (code, _), (message, checks) in by_kind.items()
    ]
    if result.time and (cost := _unseen_cost(result)) > contract.timing.max_unseen:
        message = (
            f"takes {cost:.1f}x as long on inputs that it has not met, and the limit is {contract.timing.max_unseen:g}x"
        )
        faults.append(Fault("unseen-cost", message))
    return [*faults, result.fatal] if result.fatal else faults


def _listed(checks: list[str]) -> str:
    return "; ".join(checks[:3]) + (f"; {len(checks) - 3} more checks" if len(checks) > 3 else "")


def _fault(contract: Contract, observation: Observation, miss: Reading) -> Fault:
    """Put a reading that missed its gate into words. Where there are several outputs, they name the one."""
    gate = observation.gate(contract)
    if isinstance(miss, Fault):
        fault = miss
    elif observation.exact:
        fault = Fault("inexact", f"{miss:.2%} of the elements differ from an exact answer")
    else:
        allowed = f"contract {contract.version} allows {gate.limit * 100:g}%"
        fault = Fault("error", f"{gate.measure} is {miss * 100:.4g}%, and {allowed}")
    named = observation.output != OUT or len(contract.outputs) > 1
    return (
        Fault(fault.code, f"'{observation.output}': {fault.message}") if named and fault.code in _OF_VALUES else fault
    )


def gated_readings(contract: Contract, result: CaseRun, output: str) -> list[tuple[float, str]]:
    """Return the figures that the contract's gate for an output limits, each with its check."""
    return [
        (reading, observation.check)
        for observation in result.observations
        if observation.output == output and not observation.exact and not contract.is_advisory(observation.added)
        for reading in observation.readings
        if not isinstance(reading, Fault)
    ]


def _unseen_cost(result: CaseRun) -> float:
    """Return the time on new inputs over the usual time.

    It takes the fastest of the new inputs, because a kernel that caches results is slow on all of them, and noise slows
    only some.
    """
    return min(result.time.unseen) / result.time.median if result.time and result.time.unseen else 0.0


def _worst_readings(contract: Contract, role: Role, run: RoleRun) -> list[Check]:
    """Return a role's largest error in each output and its largest slowdown on new inputs, each with its limit."""
    limits = []
    for output in contract.all_outputs:
        gate = contract.gate_of(output)
        readings = [
            (reading, f"{case}, {check}")
            for case, result in run.cases.items()
            for reading, check in gated_readings(contract, result, output)
        ]
        limits.append((gate.measure + f" in {output}" * (output != OUT), readings, gate.limit))
    costs = [(_unseen_cost(result), case) for case, result in run.cases.items() if result.time]
    limits.append(("unseen cost", costs, contract.timing.max_unseen))
    # A Check divides by its limit, and a gate may ask for every element.
    return [
        Check(f"{role} {name}", max(found)[0], limit, max(found)[1]) for name, found, limit in limits if found and limit
    ]


def inconclusive(report: KernelReport) -> list[str]:
    """Return the reasons why a run is no pass even if nothing in it failed."""
    if not report.roles["candidate"].implemented:
        return ["the candidate is not implemented, so this qualifies the task and its baseline only"]
    if reason := missing_evidence(report) or (_missed_fault(report) if report.planted else None):
        return [reason]
    silent = [tool for tool in report.tools if tool.required and not tool.clean and not tool.findings]
    return [f"the required tool {tool.name} shows nothing: {tool.reason}" for tool in silent]


def missing_evidence(report: KernelReport) -> str | None:
    """Return the first case, check or timing that a role lacks, or None.

    Both roles get the same inputs, so both must have the same checks, but for an autotuner's and the candidate's own.
    """
    for role, run in report.roles.items():
        if gap := role_gap(report.contract, run, report.cases, timed=report.backend != "cpu", repeat=report.repeat):
            return f"the {role} {gap}"
    for case in report.cases:
        checks = {role: _common_checks(run.cases[case]) for role, run in report.roles.items()}
        for role, own in checks.items():
            if lacking := set().union(*checks.values()) - own:
                return f"the {role} has no reading for '{min(lacking)}' on case {case}"
    for case in report.more_cases:
        result = report.roles["candidate"].cases.get(case, CaseRun([]))
        is_excused = result.refused and not report.contract.is_promised(case)
        if not is_excused and not any(seen.readings for seen in result.observations):
            return f"the candidate has no reading on case {case}"
    if report.shape_seed is not None and report.backend != "cpu" and not _fewest_launches(report):
        return "the candidate's launches were not compared with each other"
    return None


def _common_checks(result: CaseRun) -> set[str]:
    return {
        seen.check for seen in result.observations if not seen.check.startswith((CHOICE, ALLOCATIONS, SCALED, SOAK))
    }


def _fewest_launches(report: KernelReport) -> int:
    return min(report.roles["candidate"].cases[case].launches for case in report.cases)


def role_gap(contract: Contract, run: RoleRun, cases: list[str], *, timed: bool, repeat: int = 0) -> str | None:
    """Return what one role's run lacks, as words that follow the role's name, or None."""
    if not cases:
        return "ran no case"
    for case in cases:
        if case not in run.cases:
            return f"did not run case {case}"
        if lack := _case_gap(contract, run.cases[case], timed, repeat):
            return f"has {lack} on case {case}"
    return None


def _case_gap(contract: Contract, result: CaseRun, timed: bool, repeat: int) -> str | None:
    counts = {(seen.check, seen.output): len(seen.readings) for seen in result.observations}
    readings = {check: min(counts.get((check, output), 0) for output in contract.all_outputs) for check, _ in counts}
    named = [*(f"replay {name}" for name in contract.replays), *(f"added {name}" for name in contract.checks)]
    required = [*_ALWAYS, *named, *(_TIMED if timed else ()), *readings]
    if lacking := [check for check in required if not readings.get(check)]:
        return f"no reading for '{lacking[0]}'"
    if readings.get(REPEATS, 0) < repeat:
        return f"only {readings.get(REPEATS, 0)} of {repeat} repeats"
    if timed and not (result.time and result.time.unseen and len(result.time.samples) >= contract.timing.samples):
        return "no complete timing"
    return None


def _missed_fault(report: KernelReport) -> str | None:
    """Return a message about the first planted fault that the gate should have caught and did not."""
    for case in report.cases:
        result = report.roles["candidate"].cases[case]
        caught = result.planted
        for fault, required in _MUST_CATCH.items():
            if fault in _NOT_ALWAYS_PLANTED and fault not in caught:
                continue
            if (size := caught.get(fault)) is None or size > required:
                output = f" for '{result.weakest[fault]}'" if fault in result.weakest else ""
                return (
                    f"on case {case} the gate{output} would also accept {_describe_fault(fault, required)}. "
                    "Tighten [gate] in contract.toml, or draw inputs that show such a fault"
                )
    return None


def would_catch(report: KernelReport) -> list[CaughtFault]:
    """Return the planted faults that a pass caught on every one of its cases, each at the smallest such size."""
    if report.verdict != "pass":
        return []
    found = []
    for fault in ("scale", "tail", "shift"):
        sizes = [report.roles["candidate"].cases[case].planted.get(fault) for case in report.cases]
        if None not in sizes:
            size = max(filter(None, sizes), default=0.0)
            found.append(CaughtFault(fault, _describe_fault(fault, size), None if fault == "shift" else size))
    # A fault with a rate of 3 in n launches shows in n launches with a probability of 95%.
    period = _fewest_launches(report) // 3
    if period > 1:
        text = f"a fault in one launch of {period:,} on any one case, with 95% confidence"
        found.append(CaughtFault("race", text, 1 / period))
    return found


def _describe_fault(fault: PlantedFault, size: float) -> str:
    share = f"{size * 100:g}%"
    return {
        "zeros": "an output of zeros",
        "constant": "one value repeated over the whole output",
        "shift": "an output shifted by one element",
        "no-update": "an in-place output that was not updated",
        "scale": f"an output scaled by {share}",
        "tail": f"the last {f'{share} of the elements' if size else 'element'} off by the largest output value",
    }[fault]
