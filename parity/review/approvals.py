"""Aliases of names that have moved."""

from parity.review.actions.review import decide, subject_of

__all__ = ["decide", "subject_of"]
