"""Findings, diagnoses, revisions, signatures and the guard.

`policy/rules.py` states the policy. Each of these imports only from those after it: `guard.py` and `actions/`,
`policy/`, `diff/`, `log/`, `trust.py`.
"""
