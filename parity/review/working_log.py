"""Aliases of names that have moved."""

from parity.review.log.working_log import WorkingEventLog

__all__ = ["WorkingEventLog"]
