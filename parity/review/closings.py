"""Aliases of names that have moved."""

from parity.review.policy.closings import unapproved_inputs

__all__ = ["unapproved_inputs"]
