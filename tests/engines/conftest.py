import pytest

from parity.reference.cases.built_in import BASIC
from testkit.models import END, save_tiny
from testkit.project import Project
from tests.support.team import ROW


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """Its context allows every built-in case, and it has enough end tokens to reach some."""
    ends = [END, *range(20, 240, 20)]
    return save_tiny(tmp_path_factory.mktemp("roomy"), end_ids=ends, max_position_embeddings=4096)


@pytest.fixture(scope="session")
def cases_template(tmp_path_factory, roomy_model):
    project = Project.new(tmp_path_factory.mktemp("template") / "cases")
    project.parity("add", ROW, "--model", roomy_model, *(f"--case={case}" for case in BASIC), expect=0)
    project.commit("Add a row")
    return project


@pytest.fixture
def with_cases(cases_template, tmp_path):
    """A repository whose row `tiny` has the four basic cases."""
    return cases_template.copy(tmp_path / "cases")
