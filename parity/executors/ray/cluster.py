"""Connecting to a Ray cluster, and learning which accelerators it has."""

import logging
import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from parity.errors import BadInput, CannotRun, brief

_TYPE = "accelerator_type:"
UNTYPED = "GPU on node "
"""With a node's ID, this stands for the type of a card that Ray has no name for."""


def accelerators(nodes: list[dict[str, Any]], backend: str) -> Counter[str]:
    """How many devices of each type the live nodes have for a backend. Ray calls AMD's and NVIDIA's both "GPU".

    Ray names every NVIDIA card, but few of AMD's Radeon cards, so a GPU without a type counts as AMD's.
    """
    found: Counter[str] = Counter()
    for node in (each for each in nodes if each["Alive"]):
        resources = node["Resources"]
        kinds = [name.removeprefix(_TYPE) for name in resources if name.startswith(_TYPE)]
        if backend == "rocm" and not kinds:
            found[UNTYPED + node["NodeID"]] += int(resources.get("GPU", 0))
        if backend == "cpu":
            found["CPU"] += int(resources.get("CPU", 0))
        for kind in kinds:
            if not kind.startswith("Intel") and backend == ("rocm" if kind.startswith("AMD") else "cuda"):
                found[kind] += int(resources.get("GPU", 0))
    return +found


@contextmanager
def connected(address: str) -> Iterator[Any]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise CannotRun("--ray needs Ray. Install parity's extra `fleet`, or use --jobs N.") from None
    _check_reachable(address)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise CannotRun(f"cannot join the Ray cluster at {address} ({brief(error)}).") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray retries a dead address for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except ValueError:
        raise BadInput(f"'{address}' is not a Ray address. Give HOST:PORT, ray://HOST:PORT or auto.") from None
    except OSError as error:
        raise CannotRun(f"no Ray cluster answers at {address} ({error.strerror or 'timed out'}).") from None
