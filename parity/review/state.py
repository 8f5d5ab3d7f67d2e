"""Aliases of names that have moved."""

from parity.review.policy.state import FindingState, open_findings, state_of

__all__ = ["FindingState", "open_findings", "state_of"]
