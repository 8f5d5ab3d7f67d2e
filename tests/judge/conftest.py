from functools import cache

import pytest

from parity.run.measure import LoadedTarget
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job, read_row
from testkit.project import CHECKOUT


@pytest.fixture(scope="session")
def shipped_oracle():
    """Read the oracle of one of this repository's rows."""

    @cache
    def read(name):
        row = read_row(workspace := Workspace(CHECKOUT), name)
        return LoadedTarget.load(read_job(workspace, name, next(iter(row.targets)))).oracle

    return read
