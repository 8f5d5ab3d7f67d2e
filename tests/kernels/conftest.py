import pytest

from testkit.project import Project
from tests.support.kernels import add_tasks


@pytest.fixture
def hgemm(tmp_path, monkeypatch):
    """A workspace with the row `hgemm`. A kernel in a file called apart.py runs in a real process."""
    return add_tasks(Project.new(tmp_path / "project"), monkeypatch, "hgemm", apart=["apart.py"])
