"""Aliases of names that have moved."""

from parity.review.policy.pending import awaiting_review, unnamed_findings
from parity.review.policy.pending import objections_to as objections
from parity.review.policy.pending import still_applies as applies
from parity.review.policy.since_failure import changed_inputs as moved_inputs
from parity.review.policy.since_failure import changes_since_failure as since_failure
from parity.review.policy.since_failure import current_inputs
from parity.review.policy.uncovered import uncovered_changes as uncovered

__all__ = [
    "applies",
    "awaiting_review",
    "current_inputs",
    "moved_inputs",
    "objections",
    "since_failure",
    "uncovered",
    "unnamed_findings",
]
