"""What a kernel receipt says of its report: labels, the software under test and the judgement."""

from parity.kernels.evidence import inconclusive, would_catch
from parity.kernels.files import is_product
from parity.schema.judgement import Judgement
from parity.schema.kernel import KernelReport
from parity.schema.labels import Label

INTERPRETED = "interpreted on the CPU: small cases, correctness only"


def kernel_labels(report: KernelReport, *, trial: bool, some_cases: bool) -> list[str]:
    """Return the labels that follow from a report. The image and the profiler add their own."""
    labels = {
        INTERPRETED: report.backend == "cpu",
        Label.TRIAL.text(): trial,
        Label.SOME_CASES.text(): some_cases and not trial,
    }
    stops = [f"the {role} stopped early: {run.cannot_run}" for role, run in report.roles.items() if run.cannot_run]
    # A failure needs no more evidence, and the checks that follow a wrong first answer are skipped on purpose.
    reasons = inconclusive(report) if report.verdict != "fail" else []
    return [*(label for label, holds in labels.items() if holds), *stops, *reasons]


def executables_of(report: KernelReport) -> dict[str, str]:
    """The candidate is the software under test, so a change to it makes another build."""
    own = {name: found for name, found in report.sources.items() if is_product(name)}
    return own | report.roles["candidate"].imported


def judgement_of(report: KernelReport) -> Judgement:
    reason = "; ".join(inconclusive(report)) if report.verdict == "not-run" else None
    return Judgement("contract", "reference", [], report.problems, report.checks, reason, would_catch(report))
