"""The receipts that opened findings, kept in a form that is quick to read once their hashes have been checked."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from parity.ledger.receipts import StoredReceipt
from parity.review.log.event_log import Finding
from parity.review.log.events import receipt_path
from parity.review.log.working_log import WorkingEventLog
from parity.schema.codec import convert
from parity.schema.receipt import Receipt
from parity.workspace.cache import MIN_AGE_NS, Stamp, read_cache, stamp_of, write_cache

_NAME = "findings"


def preload_receipts(log: WorkingEventLog, findings: Iterable[Finding]) -> None:
    """Give the log each finding's opening receipt, from the cache unless its file has changed."""
    settled, root = time.time_ns() - MIN_AGE_NS, log.workspace.root
    cached, kept = read_cache(log.workspace, _NAME, dict[str, tuple[Stamp, Any]]) or {}, {}
    has_changed = False
    for finding in findings:
        path = receipt_path(finding.id, name := finding.first.receipt)
        stamp = stamp_of(f"{root}/{path}")
        if path in cached and cached[path][0] == stamp:
            _, content = kept[path] = cached[path]
            log.add_receipt(finding.id, StoredReceipt(name, convert(content, Receipt, path), content))
        elif stamp and stamp[-1] < settled and (stored := log.receipt(finding.id, name)) and stored.id == name:
            kept[path], has_changed = (stamp, stored.content), True
    if has_changed:
        with suppress(OverflowError, UnicodeError):  # an engine may report a value that MessagePack cannot hold
            write_cache(log.workspace, _NAME, kept)
