"""When a target is flaky, and which of its differing failures then join one finding."""

from parity.review.log.event_log import Finding
from parity.review.log.tallies import tally_of
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.likeness import failure_kind
from parity.review.policy.permissions import valid_approvals
from parity.review.policy.symptoms import first_symptoms, symptoms_of
from parity.schema.receipt import Receipt


def is_unstable(receipt: Receipt) -> bool:
    """Return whether some of a run's tries failed and some did not."""
    return 0 < receipt.failed_tries < receipt.tries


def repeats_a_failing_run(log: WorkingEventLog, finding: Finding, receipt: Receipt) -> bool:
    """Return whether nothing on record differs between a run and one that failed, so that it should end the same."""
    failed = (log.receipt(finding.id, each.receipt) for each in finding.failures if each.build == receipt.build)
    return any(stored and _conditions(stored.receipt) == _conditions(receipt) for stored in failed)


def _conditions(receipt: Receipt) -> object:
    return receipt.inputs, receipt.identity, receipt.environment, sorted(receipt.judgement.cases)


def joins_as_flaky(log: WorkingEventLog, finding: Finding, receipt: Receipt) -> bool:
    """Return whether a failure belongs to a finding although its tokens or positions differ.

    It must be of the same kind. A diagnosis that was approved for a steady failure covers no other one.
    """
    if failure_kind(symptoms_of(receipt)) != failure_kind(first_symptoms(finding)):
        return False
    if finding.left_only_its_anchor and any(each.code != "divergence" for each in receipt.judgement.problems):
        return False  # rounding must not come to stand for a broken limit
    if tally_of(log.workspace, finding).flaky:
        return True
    return not valid_approvals(log, finding) and repeats_a_failing_run(log, finding, receipt)
