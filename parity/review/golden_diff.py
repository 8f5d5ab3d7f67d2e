"""Aliases of names that have moved."""

from parity.review.diff.golden_diff import GoldenDiff, golden_diff, proposed_golden
from parity.review.diff.golden_diff import TokenChange as Moved

__all__ = ["GoldenDiff", "Moved", "golden_diff", "proposed_golden"]
