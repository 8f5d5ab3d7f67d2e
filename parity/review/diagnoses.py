"""Aliases of names that have moved."""

from parity.review.actions.diagnose import DiagnosisInput, diagnose

__all__ = ["DiagnosisInput", "diagnose"]
