"""Deciding whether a run in which nothing failed showed enough to pass, and which faults it could have caught."""

from parity.kernels.harness.protocol import ALLOCATIONS, CHOICE, REPEATS, SCALED, SOAK
from parity.schema.judgement import CaughtFault
from parity.schema.kernel_contract import Contract
from parity.schema.kernel_report import CaseRun, KernelReport, PlantedFault, RoleRun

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
