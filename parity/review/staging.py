"""Aliases of names that have moved."""

from parity.review.actions.staging import stage

__all__ = ["stage"]
