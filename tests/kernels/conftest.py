import time

import pytest

from parity.kernels.harness import timing
from testkit.project import Project
from tests.support.kernels import add_tasks


@pytest.fixture
def hgemm(tmp_path, monkeypatch):
    """A workspace with the row `hgemm`. A kernel in a file called apart.py runs in a real process."""
    return add_tasks(Project.new(tmp_path / "project"), monkeypatch, "hgemm", apart=["apart.py"])


@pytest.fixture
def host_clock(monkeypatch):
    """Stands in for GPU events, so that the timed loop's own checks run on the CPU too."""

    def timed(work):
        start = time.perf_counter()
        work()
        return lambda: (time.perf_counter() - start) * 1e6

    monkeypatch.setattr(timing, "timed", timed)
    monkeypatch.setattr(timing, "slots_for", lambda size: 2)
