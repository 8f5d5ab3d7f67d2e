"""Counting a finding's failures and tries.

Each checkout counts its own runs in `.parity/`. A flaky target's failures carry the count into git.
"""

from parity.host.files import read_bytes, write_atomic
from parity.ledger.receipts import StoredReceipt
from parity.review.log.event_log import Finding
from parity.schema.codec import Record, Sha256, convert, parse_json, readable
from parity.schema.review import Tally
from parity.workspace.root import Workspace


class _CountedRuns(Record):
    tally: Tally
    receipts: list[Sha256]


def _path(finding: Finding) -> str:
    """The first receipt is part of the name, so that a finding that is discarded and opened again starts afresh."""
    return f"tallies/{finding.id}-{finding.first.receipt[:12]}.json"


def _counted(workspace: Workspace, finding: Finding) -> _CountedRuns:
    tallies = [failure.tally for failure in finding.failures if failure.tally]
    opening, receipts = finding.opening_receipt(), []
    tallies.append(Tally(max(opening.failed_tries, 1), opening.tries) if opening else Tally(1, 1))
    if (path := workspace.state / _path(finding)).exists():
        here = convert(parse_json(read_bytes(path), str(path)), _CountedRuns, str(path))
        tallies, receipts = [*tallies, here.tally], here.receipts
    most = max(tallies, key=lambda tally: tally.tries)
    return _CountedRuns(Tally(most.failures, most.tries, any(tally.flaky for tally in tallies)), receipts)


def tally_of(workspace: Workspace, finding: Finding) -> Tally:
    """Return a finding's count: this checkout's or the committed one, whichever has more tries."""
    return _counted(workspace, finding).tally


def count_run(workspace: Workspace, finding: Finding, stored: StoredReceipt, *, flaky: bool) -> Tally:
    """Add a run to a finding's count, unless it is already in it. `flaky` says that this run shows the target to be."""
    counted, receipt = _counted(workspace, finding), stored.receipt
    if stored.id in counted.receipts or finding.holds(stored.id):
        return counted.tally
    failures = max(receipt.failed_tries, 1) if receipt.verdict == "fail" else 0
    tally = Tally(counted.tally.failures + failures, counted.tally.tries + receipt.tries, counted.tally.flaky or flaky)
    write_atomic(workspace.state / _path(finding), readable(_CountedRuns(tally, [*counted.receipts, stored.id])))
    return tally
