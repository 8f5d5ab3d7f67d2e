"""Aliases of names that have moved."""

from parity.review.actions.revise import RevisionRequest, named_findings, revise
from parity.review.actions.revise import draft_revision as draft

__all__ = ["RevisionRequest", "draft", "named_findings", "revise"]
