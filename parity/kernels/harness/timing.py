"""Timing calls between two GPU events, with the caches emptied first."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from parity.kernels.harness.loading import RoleFailed
from parity.store.records.kernel_contract import Fault

_ROTATION_BYTES = 512 << 20
_MAX_SLOTS = 32
# Twice the MI355X's last-level cache, and ten times an H100's.
_FLUSH_BYTES = 512 << 20
_OTHER_STREAMS = 32


def slots_for(size: int) -> int:
    """Return how many calls one sample makes, each on its own buffers of `size` bytes.

    The events and a graph's launch cost some microseconds, which must be spread over many calls if these are short.
    """
    return max(2, min(_MAX_SLOTS, _ROTATION_BYTES // size))


def captured(work: Callable[[], None]) -> Callable[[], None]:
    """Record `work` in a CUDA graph, and return the function that replays it."""
    graph = torch.cuda.CUDAGraph()
    errors: list[Exception] = []
    # A capture that `work` has spoiled also fails to end. Only the first of the two errors says what spoiled it.
    with (
        _collecting(errors),
        warnings.catch_warnings(record=True, action="always") as caught,
        torch.cuda.graph(graph),
        _collecting(errors),
    ):
        work()
    if errors:
        raise errors[0]
    if any("Graph is empty" in str(warning.message) for warning in caught):
        raise RoleFailed(Fault("empty-graph", "nothing was captured: launch on torch's current stream"))
    return graph.replay


@contextmanager
def _collecting(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error)


def _use_other_streams() -> None:
    """Launch on many other streams, so that every sample starts from the same state.

    After such launches an H100 takes 0.35 us longer over each later one, until another process runs. Without this, a
    sample would depend on earlier cases, on the role's own streams and on other jobs.
    """
    cell = _flush_buffer()[0]
    for stream in _streams():
        with torch.cuda.stream(stream):
            cell.fill_(1)
        torch.cuda.synchronize()


@cache
def _streams() -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream() for _ in range(_OTHER_STREAMS)]


@cache
def _flush_buffer() -> torch.Tensor:
    return torch.ones(_FLUSH_BYTES // 4, device="cuda")


def timed(work: Callable[[], None]) -> Callable[[], float]:
    """Queue `work`, and return a function that waits for it and returns its time in microseconds."""
    _use_other_streams()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # A read leaves the cache with nothing to write back, and keeps the card busy while the host queues the rest.
    _flush_buffer().sum()
    start.record()
    work()
    end.record()

    def elapsed() -> float:
        torch.cuda.synchronize()
        return float(start.elapsed_time(end)) * 1000

    return elapsed
