"""Counting a finding's failures and tries.

Each checkout counts its own runs in `.parity/`. Failures and passes that are written to findings/ carry the count on.
"""

from msgspec.structs import replace

from parity.host.files import read_bytes, write_atomic
from parity.ledger.receipts import StoredReceipt
from parity.review.log.event_log import Finding
from parity.review.log.working_log import WorkingEventLog
from parity.schema.codec import Record, Sha256, convert, parse_json, readable
from parity.schema.receipt import Receipt
from parity.schema.review import Passed, Tally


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
    if (path := log.workspace.state / _path(finding)).exists():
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
