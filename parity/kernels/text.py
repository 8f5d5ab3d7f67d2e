"""Kernel runs, comparisons, compilations and tools, as text and as JSON."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from parity.kernels.compare import Comparison
from parity.kernels.compiling.protocol import Compiled, CompileReport
from parity.kernels.harness.protocol import CHOICE
from parity.kernels.judge import Advisory, advisories, case_faults, gated_readings
from parity.kernels.verify import report_of
from parity.store.host.words import count, table
from parity.store.records.codec import plain
from parity.store.records.judgement import Problem
from parity.store.records.kernel_report import CaseRun, KernelReport, Role, ToolRun
from parity.store.records.receipt import Receipt

_ROLES: tuple[Role, ...] = ("baseline", "candidate")


def kernel_lines(receipt: Receipt) -> Iterator[str]:
    report = report_of(receipt)
    yield f"  contract {report.contract.version}, candidate {report.candidate}"
    gates = {name: report.contract.gate_of(name) for name in sorted(report.contract.all_outputs)}
    several = len(gates) > 1
    if several:
        yield "  outputs: " + ", ".join(f"{name} ({gate.measure})" for name, gate in gates.items())
    heading = " / ".join(gates) if several else next(iter(gates.values())).measure
    rows = [["case", "verdict", f"{heading}: baseline", "candidate"]]
    timed = any(report.time(role, case) for role in _ROLES for case in report.cases)
    rows[0] += ["time: baseline", "candidate", "speed-up"] * timed
    for case in _cases(report, report.cases):
        errors = [" / ".join(_format(case[role]["errors"][name], "{:.3%}") for name in gates) for role in _ROLES]
        times = [
            *(_format(case[role]["microseconds"], "{:.2f} us") for role in _ROLES),
            _format(case["speedup"], "{:.2f}x"),
        ]
        rows.append([case["case"], case["verdict"], *errors, *times * timed])
    yield from table(rows, "  ")
    if mean := _mean_speedup(report):
        yield f"  speed-up over the baseline: {mean:.2f}x, the geometric mean of {count(len(report.cases), 'case')}"
    if report.shape_seed is not None:
        yield f"  also checked: {_more_cases_text(report)}"
    yield from _advisory_lines(report)
    yield from _launch_lines(report)
    for tool in report.tools:
        yield from (f"  {line}" for line in tool_lines(tool))


def _more_cases_text(report: KernelReport) -> str:
    verdicts = Counter(case["verdict"] for case in _cases(report, report.more_cases))
    tally = ", ".join(f"{number} {verdict}" for verdict, number in verdicts.items()) or "none"
    source = "from [shapes]" if report.contract.shapes else "near the listed cases, as the contract states no [shapes]"
    return f"{count(len(report.more_cases), 'other shape')} ({tally}), drawn with seed {report.shape_seed} {source}"


def _advisories(report: KernelReport) -> list[Advisory]:
    return [each for role in _ROLES for each in advisories(report.contract, role, report.roles[role])]


def _advisory_lines(report: KernelReport) -> Iterator[str]:
    for each in _advisories(report):
        cases = f"{len(each.cases)} of {count(len(report.cases + report.more_cases), 'case')}"
        yield f"  advisory {each.check} ({each.role}, {cases}): {each.message}. {each.cause}".rstrip()


def _launch_lines(report: KernelReport) -> Iterator[str]:
    cases = report.roles["candidate"].cases
    if ignored := sorted({option for result in cases.values() for option in result.ignored_options}):
        yield f"  launched without AMD's options, which this card does not have: {', '.join(ignored)}"
    for case, result in cases.items():
        if case in report.more_cases:
            continue
        checked = len({seen.check for seen in result.observations if seen.check.startswith(CHOICE)})
        for kernel, config in result.tuned.items():
            yield f"  autotuned ({case}): {kernel} chose {config}; {count(checked, 'configuration')} checked"


def kernel_json(receipt: Receipt) -> dict[str, Any]:
    report = report_of(receipt)
    cases, more_cases = _cases(report, report.cases), _cases(report, report.more_cases)
    kernel = {"task": report.task, "contract": report.contract.version, "candidate": report.candidate, "cases": cases}
    kernel |= {"speedup": _mean_speedup(report), "sources": report.sources, "tools": [*map(tool_json, report.tools)]}
    kernel["advisories"] = [*map(asdict, _advisories(report))]
    kernel |= {"more_cases": more_cases, "shape_seed": report.shape_seed}
    return {"cases": {case["case"]: case["verdict"] for case in cases}, "kernel": kernel}


def _cases(report: KernelReport, names: list[str]) -> list[dict[str, Any]]:
    failed = {problem.case for problem in report.problems}
    cases, conclusive = [], report.verdict != "not-run"
    for case in names:
        results = [run.cases[case] for run in report.roles.values() if case in run.cases]
        ran = len(results) == (len(report.roles) if case in report.cases else 1) and not any(
            result.refused for result in results
        )
        is_wrong = {case, None} & failed or any(case_faults(report.contract, result) for result in results)
        verdict = "fail" if is_wrong else "pass" if ran and conclusive else "not-run"
        roles: dict[str, Any] = {role: _role(report, role, case) for role in _ROLES}
        cases.append({"case": case, "verdict": verdict, **roles, "speedup": report.speedup(case)})
    return cases


def _role(report: KernelReport, role: Role, case: str) -> dict[str, Any]:
    """Return one role's results on a case. `error` is the largest of its outputs' `errors`."""
    run, time = report.roles[role].cases.get(case, CaseRun([])), report.time(role, case)
    errors = {
        output: max((reading for reading, _ in gated_readings(report.contract, run, output)), default=None)
        for output in report.contract.all_outputs
    }
    return {
        "error": max((error for error in errors.values() if error is not None), default=None),
        "errors": errors,
        "microseconds": time.median if time else None,
        "launches": run.launches,
        "tuned": run.tuned,
        "ignored_options": run.ignored_options,
    }


def _mean_speedup(report: KernelReport) -> float | None:
    speedups = [report.speedup(case) for case in report.cases]
    return statistics.geometric_mean(filter(None, speedups)) if all(speedups) else None


def _format(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def tool_lines(tool: ToolRun) -> Iterator[str]:
    if not tool.available:
        state = "cannot run here"
    elif not tool.qualified:
        state = "unqualified"
    elif tool.findings:
        state = f"qualified, {count(len(tool.findings), 'finding')}"
    else:
        state = "qualified, ran, found nothing" if tool.ran else "qualified" + ", did not finish" * bool(tool.reason)
    reason = f": {tool.reason}" if tool.reason else ""
    yield f"{tool.name} ({'required' if tool.required else 'advisory'}): {state}{reason}"
    yield from (f"  {finding}" for finding in tool.findings[:3])


def tool_json(tool: ToolRun) -> dict[str, Any]:
    return {"findings": [], "reason": "", "controls": {}, **plain(tool)}


def _problem_lines(problems: list[Problem]) -> Iterator[str]:
    return (f"  {each.code}{f' ({each.case})' if each.case else ''}: {each.message}" for each in problems)


def comparison_lines(comparison: Comparison) -> Iterator[str]:
    limit, device = comparison.max_slowdown, comparison.machine.device["name"]
    yield f"{comparison.verdict.upper():<7} {comparison.task}: {comparison.second} against {comparison.first}"
    yield f"  ran: {device}, in {comparison.processes} processes"
    rows = [["case", "first", "second", "second / first", "95% interval", f"limit {1 + limit:g}" if limit else ""]]
    for one in comparison.ratios:
        times = [f"{one.first:.2f} us", f"{one.second:.2f} us", f"{one.ratio:.3f}", f"{one.low:.3f} to {one.high:.3f}"]
        rows.append([one.case, *times, one.against(limit) if limit else ""])
    yield from table(rows, "  ") if comparison.ratios else ()
    yield from _problem_lines(comparison.problems)
    if comparison.inconclusive:
        yield f"  inconclusive: {comparison.inconclusive}"
    elif comparison.verdict == "not-run":
        yield "  too noisy, or too close to the limit, to decide. Try again on a quiet card."
    if comparison.processes == 2 and comparison.ratios:
        yield "  note: historical, and one process each: the interval leaves out the noise between runs"


def compile_lines(report: CompileReport) -> Iterator[str]:
    word = {"pass": "COMPILES", "fail": "FAIL", "not-run": "NOT-RUN"}[report.verdict]
    used_triton = report.triton and (not report.compilers or any(each.language == "Triton" for each in report.kernels))
    compilers = " and ".join([f"Triton {report.triton}"] * bool(used_triton) + report.compilers)
    yield f"{word:<8} {report.task} for {report.arch}" + f", with {compilers}" * bool(compilers)
    rows = [["case", "kernel", "warps", "registers", "spills", "LDS bytes", "matrix instructions"]]
    yield from table([*rows, *map(_compiled_row, report.kernels)], "  ") if report.kernels else ()
    for reason in dict.fromkeys(report.skipped.values()):
        cases = ", ".join(case for case, why in report.skipped.items() if why == reason)
        yield f"  not compiled ({cases}): {reason}"
    yield from _problem_lines(report.problems)
    for language in report.controls:
        yield f"  the {language} controls were caught: a spill, too much LDS, and a product with no matrix instruction"


def _compiled_row(kernel: Compiled) -> list[str]:
    figures = (kernel.settings["num_warps"], kernel.registers, kernel.spills, kernel.shared)
    matrix = ", ".join(f"{number} {name}" for name, number in kernel.matrix.items())
    return [kernel.case, kernel.kernel, *map(str, figures), matrix or "-"]
