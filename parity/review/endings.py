"""Aliases of names that have moved."""

from parity.review.policy.endings import are_other_weights
from parity.review.policy.endings import why_diagnosis_is_needed as what_remains

__all__ = ["are_other_weights", "what_remains"]
