"""Whether a pass shows a fix or may be luck, and how many passes rule luck out."""

import math
from collections.abc import Mapping

from parity.review.log.event_log import EventLog, Finding
from parity.schema.receipt import Receipt
from parity.schema.review import Tally
from parity.workspace.row_kind import kind_of

_LUCK = 0.01
"""The chance that an engine which was not fixed gives the passes that close its finding."""


def what_differs(one: Receipt, other: Receipt) -> set[str]:
    """Return the ways in which two runs are known to have tested different things.

    An engine that crashed may have recorded less about itself, so a missing value is no evidence of a difference.
    """
    ran, also = one.identity, other.identity
    differs = {
        "inputs": _conflict(one.inputs, other.inputs),
        "dump": bool(ran.dump and also.dump and ran.dump != also.dump),
        "runtime": _conflict(ran.runtime, also.runtime),
        "program": _replaced(ran.executables, also.executables) or _conflict(ran.code, also.code),
        "weights": _replaced(ran.artifacts, also.artifacts),
    }
    if one.source and other.source and kind_of(one).rests_on_repository and one.source.tree != other.source.tree:
        is_only_other_files = one.source.code and one.source.code == other.source.code
        differs["other files" if is_only_other_files else "sources"] = True
    return {name for name in differs if differs[name]}


def _conflict(one: Mapping[str, object], other: Mapping[str, object]) -> bool:
    return any(one[name] != other[name] for name in one.keys() & other.keys())


def _replaced(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return not (one.items() <= other.items() or other.items() <= one.items())


def is_same_engine(one: Receipt, other: Receipt) -> bool:
    """Return whether two runs are known to have tested the same thing, so that they should end the same."""
    is_known = not (one.identity.unidentified or other.identity.unidentified)
    is_same_setting = (one.identity.platform, one.environment) == (other.identity.platform, other.environment)
    return is_known and is_same_setting and not what_differs(one, other)


def failed_runs(log: EventLog, finding: Finding) -> list[Receipt]:
    stored = (log.receipt(finding.id, failure.receipt) for failure in finding.failures)
    return [each.receipt for each in stored if each]


def tries_per_pass(log: EventLog, finding: Finding) -> int:
    """Return the --repeat that a pass needs, for a failure that showed in only some tries of one running engine."""
    return max((run.tries for run in failed_runs(log, finding) if 0 < run.failed_tries < run.tries), default=1)


def passes_to_close(log: EventLog, finding: Finding, tally: Tally, passed: Receipt | None = None) -> int:
    """Return how many runs in a row must pass. Without `passed`, the engine's code is taken to have been fixed.

    One is enough if the failure was steady and the engine has changed. Otherwise the failure's rate decides.
    """
    has_changed = passed is None or all(_has_changed(run, passed) for run in failed_runs(log, finding))
    is_steady = not tally.flaky and not any(failure.tally for failure in finding.failures)
    if has_changed and is_steady:
        return 1
    # Every rate is taken to be equally likely at first. Each pass then has the chance that Laplace's rule gives it.
    tries, luck = 0, 1.0
    while luck > _LUCK:
        luck *= (tally.tries - tally.failures + tries + 1) / (tally.tries + tries + 2)
        tries += 1
    return math.ceil(tries / tries_per_pass(log, finding))


def _has_changed(failed: Receipt, passed: Receipt) -> bool:
    """An edit of a README is no fix, and neither is one of sources that the engine may not have been built from."""
    doubtful = {"other files", "sources"} if passed.identity.unidentified else {"other files"}
    return bool(what_differs(failed, passed) - doubtful)
