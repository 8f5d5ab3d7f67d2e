"""Aliases of names that have moved."""

from parity.review.policy.permissions import changed_fields, is_new_model, reviewed_causes
from parity.review.policy.rules import CONTRACT_FIELDS, PERMISSIONS

__all__ = ["ALLOWS", "CONTRACT_FIELDS", "changed_fields", "is_new_model", "reviewed_causes"]
ALLOWS = {cause: each.summary for cause, each in PERMISSIONS.items()}
