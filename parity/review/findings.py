"""Aliases of names that have moved."""

from parity.review.actions.findings import FindingOutcome, approvals_for, discard, update_findings
from parity.review.policy.symptoms import is_same_failure as is_same
from parity.review.policy.symptoms import symptoms_of

__all__ = ["FindingOutcome", "approvals_for", "discard", "is_same", "symptoms_of", "update_findings"]
