"""Which model targets run a kernel row's candidate, and where both stand."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from parity.errors import BadInput
from parity.kernels.patches.files import kernel_row_of
from parity.schema.row import Row
from parity.status.row_cache import RowCache


@dataclass(frozen=True, slots=True)
class KernelLink:
    row: str
    target: str
    backend: str
    kernel_row: str
    status: str = "not-run"
    kernel_status: str = "not-run"
    """That of the kernel row's targets on the same backend."""


def kernel_links(rows: dict[str, Row]) -> Iterator[KernelLink]:
    """Yield a link, without statuses, for each target of these rows that names a kernel row."""
    for name, row in rows.items():
        for target_name, target in row.targets.items():
            if kernel_row := kernel_row_of(target):
                yield KernelLink(name, target_name, target.backend, kernel_row)


def readable_rows(cache: RowCache, names: Iterable[str]) -> dict[str, Row]:
    """Return the rows that can be read. Each of the others reports its error in its own status."""
    rows = {}
    for name in sorted(names):
        with suppress(BadInput):
            rows[name] = cache.read(name, with_items=False).row
    return rows
