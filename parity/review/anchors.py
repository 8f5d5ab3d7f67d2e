"""Aliases of names that have moved."""

from parity.review.diff.anchors import anchors_dropped_by, lost_anchors

__all__ = ["anchors_dropped_by", "lost_anchors"]
