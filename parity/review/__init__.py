"""Findings, diagnoses, revisions, signatures and the guard."""
