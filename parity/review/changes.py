"""Aliases of names that have moved."""

from parity.review.diff.changes import change_of, describe, golden_at, is_refresh

__all__ = ["change_of", "describe", "golden_at", "is_refresh"]
