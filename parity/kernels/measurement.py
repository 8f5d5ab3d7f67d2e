"""Turning a kernel report into what its receipt says: the identity, the judgement and the labels."""

from parity.host.words import count
from parity.kernels.evidence import inconclusive, would_catch
from parity.kernels.files import is_candidate_file
from parity.kernels.judge import advisories, failed_tries
from parity.schema.job import Measurement
from parity.schema.judgement import Judgement
from parity.schema.kernel_report import KernelReport
from parity.schema.labels import Label
from parity.schema.receipt import Identity

INTERPRETED = "interpreted on the CPU: small cases, correctness only"


def measurement_of(report: KernelReport, *, trial: bool, some_cases: bool) -> Measurement:
    """Return all that a receipt says about a report. A receipt from another machine must agree with it."""
    machine = report.machine
    return Measurement(
        Identity(machine.platform, {"type": report.backend, **machine.device}, machine.runtime, _executables(report)),
        _judgement(report),
        labels=_labels(report, trial=trial, some_cases=some_cases),
        can_pass=report.verdict == "pass",
        partial=some_cases or trial,
        tries=max(report.repeat, 1),
        failed_tries=failed_tries(report.contract, report.roles),
        report=report,
    )


def _labels(report: KernelReport, *, trial: bool, some_cases: bool) -> list[str]:
    """Return the labels that follow from a report. The image and the profiler add their own."""
    labels = {
        INTERPRETED: report.backend == "cpu",
        Label.TRIAL.text(): trial,
        Label.SOME_CASES.text(): some_cases and not trial,
    }
    stops = [f"the {role} stopped early: {run.cannot_run}" for role, run in report.roles.items() if run.cannot_run]
    missed = [
        f"the {role} misses the advisory check {advisory.check}"
        for role, run in sorted(report.roles.items())
        for advisory in advisories(report.contract, role, run)
    ]
    # A failure needs no more evidence, and the checks that follow a wrong first answer are skipped on purpose.
    reasons = inconclusive(report) if report.verdict != "fail" else []
    return [*(label for label, holds in labels.items() if holds), *stops, *missed, *_left_to_torch(report), *reasons]


def _left_to_torch(report: KernelReport) -> list[str]:
    """Say where the candidate's speed is not its own. That fails nothing."""
    runs = [run for case, run in report.roles["candidate"].cases.items() if case in report.cases]
    products = ", ".join(sorted({name for run in runs for name in run.torch_products}))
    if runs and all(run.only_torch for run in runs):
        return ["the candidate has no kernel of its own: it only calls torch, the baseline's library"]
    leaning = [run for run in runs if run.only_torch or run.torch_products]
    cases = f"{len(leaning)} of {count(len(runs), 'case')}"
    return [f"the candidate leaves {products or 'all'} to torch, the baseline's library, on {cases}"] if leaning else []


def _executables(report: KernelReport) -> dict[str, str]:
    """Return the hashes of the software under test: the candidate, its helpers and what it imported."""
    own = {name: found for name, found in report.sources.items() if is_candidate_file(name)}
    return own | report.roles["candidate"].imported


def _judgement(report: KernelReport) -> Judgement:
    reason = "; ".join(inconclusive(report)) if report.verdict == "not-run" else None
    return Judgement("contract", "reference", [], report.problems, report.checks, reason, would_catch(report))
