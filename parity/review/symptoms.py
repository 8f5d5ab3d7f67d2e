"""Aliases of names that have moved."""

from parity.review.policy.symptoms import symptoms_of

__all__ = ["symptoms_of"]
