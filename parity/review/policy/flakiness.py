"""Whether a pass shows a fix or may be luck, and how many passes rule luck out.

Each checkout counts a finding's failures and tries in `.parity/`. The events under findings/ carry the count on.
"""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from parity.review.log.event_log import EventLog, Finding
from parity.review.log.working_log import WorkingEventLog
from parity.store.host.files import read_bytes, write_atomic
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.codec import Record, Sha256, convert, parse_json, readable
from parity.store.records.receipt import Receipt
from parity.store.records.review import Passed, Tally
from parity.store.workspace.row_kind import kind_of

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
    if soaks := [run.judgement.stages["soak"].figures for run in failed_runs(log, finding) if _failed_in_soak(run)]:
        return _soaks_to_close(soaks, passed)
    if has_changed and is_steady:
        return 1
    # Every rate is taken to be equally likely at first. Each pass then has the chance that Laplace's rule gives it.
    tries, luck = 0, 1.0
    while luck > _LUCK:
        luck *= (tally.tries - tally.failures + tries + 1) / (tally.tries + tries + 2)
        tries += 1
    return math.ceil(tries / tries_per_pass(log, finding))


def _failed_in_soak(run: Receipt) -> bool:
    return "soak" in run.judgement.stages and run.judgement.stages["soak"].verdict == "fail"


def _soaks_to_close(failed: list[dict[str, Any]], passed: Receipt | None) -> int:
    """Return how many clean soaks together rule out the lowest rate that the fault had, whatever has changed."""
    requests_a_fault = max(each.get("requests", 1) / max(each.get("corrupted", 1), 1) for each in failed)
    clean: dict[str, Any] = (
        passed.judgement.stages["soak"].figures if passed and "soak" in passed.judgement.stages else failed[0]
    )
    return max(math.ceil(-math.log(_LUCK) * requests_a_fault / max(clean.get("requests", 1), 1)), 1)


def _has_changed(failed: Receipt, passed: Receipt) -> bool:
    """An edit of a README is no fix, and neither is one of sources that the engine may not have been built from."""
    doubtful = {"other files", "sources"} if passed.identity.unidentified else {"other files"}
    return bool(what_differs(failed, passed) - doubtful)


class CountedRuns(Record):
    tally: Tally
    receipts: list[Sha256]
    streak: int = 0
    """The passes toward a closing since the last failure. They enter the tally only if a failure follows."""


def tally_of_run(receipt: Receipt) -> Tally:
    """Tries of one running engine that all end alike count once, since a fault may come and go with each start."""
    if 0 < receipt.failed_tries < receipt.tries:
        return Tally(receipt.failed_tries, receipt.tries, flaky=True)
    return Tally(int(receipt.verdict == "fail"), 1)


def recorded_tallies(log: WorkingEventLog, finding: Finding) -> list[Tally]:
    opening = finding.opening_receipt()
    later = [each.tally for each in finding.failures] + [each.event.tally for each in log.of(finding.id, Passed)]
    return [tally_of_run(opening) if opening else Tally(1, 1), *filter(None, later)]


def count_of(log: WorkingEventLog, finding: Finding) -> CountedRuns:
    """Return a finding's count: this checkout's or the recorded one, whichever has more tries."""
    here = CountedRuns(Tally(0, 0), [])
    path = log.workspace.state / _path(finding)
    if path.exists():
        here = convert(parse_json(read_bytes(path), str(path)), CountedRuns, str(path))
    tallies = [here.tally, *recorded_tallies(log, finding)]
    most = max(tallies, key=lambda tally: tally.tries)
    return replace(here, tally=replace(most, flaky=any(tally.flaky for tally in tallies)))


def count_run(
    log: WorkingEventLog, finding: Finding, stored: StoredReceipt, *, flaky: bool = False, in_streak: bool = False
) -> CountedRuns:
    """Add a run to a finding's count, unless it is already in it. `flaky` says that this run shows the target to be."""
    count, run = count_of(log, finding), tally_of_run(stored.receipt)
    if stored.id in count.receipts or finding.holds(stored.id):
        return count
    tally, streak = count.tally, count.streak + 1
    if not in_streak:
        lucky_passes = count.streak if run.failures else 0
        flaky = flaky or tally.flaky or run.flaky or lucky_passes > 0
        tally = Tally(tally.failures + run.failures, tally.tries + run.tries + lucky_passes, flaky)
        streak = count.streak - lucky_passes
    count = CountedRuns(tally, [*count.receipts, stored.id], streak)
    write_atomic(log.workspace.state / _path(finding), readable(count))
    return count


def drop_count(log: WorkingEventLog, finding: Finding) -> None:
    """The passes that closed a finding must not count again if it is reopened."""
    (log.workspace.state / _path(finding)).unlink(missing_ok=True)


def _path(finding: Finding) -> str:
    """The first receipt is part of the name, so that a finding that is discarded and opened again starts afresh."""
    return f"tallies/{finding.id}-{finding.first.receipt[:12]}.json"
