"""Fixtures that every part of the suite may use."""

import os
import shutil

import pytest

from testkit.models import save_tiny
from testkit.project import CHECKOUT, Project
from tests.support.team import ROW, TARGET, Team, make_key

pytest_plugins = ["tests.support.chat", "tests.support.jobs"]

PROMPTS = "The capital of France is\nOne, two,\n  indented \n"


def pytest_configure():
    """Tests meet no user's git settings, and no CI runner but those that they pretend to be."""
    for name in [name for name in os.environ if name.startswith(("GIT_", "GITHUB_"))]:
        del os.environ[name]
    os.environ.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
    for role in ("AUTHOR", "COMMITTER"):
        os.environ.update({f"GIT_{role}_NAME": "owner", f"GIT_{role}_EMAIL": "owner@example.org"})


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def empty(tmp_path):
    """A git repository with a workspace and no rows."""
    return Project.new(tmp_path / "empty")


@pytest.fixture(scope="session")
def project_template(tmp_path_factory, tiny_model):
    project = Project.new(tmp_path_factory.mktemp("template") / "project")
    prompts = project.root.parent / "prompts.txt"
    prompts.write_text(PROMPTS)
    arguments = ("--model", tiny_model, "--prompts", prompts, "--tokens", 8, "--owner", "owner@example.org")
    project.parity("add", ROW, *arguments, expect=0)
    project.commit("Add a row")
    return project


@pytest.fixture
def project(project_template, tmp_path):
    """A git repository with the committed row `tiny`: three prompts of eight tokens, in the case `prompts`."""
    return project_template.copy(tmp_path / "project")


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    return {name: make_key(folder, name) for name in ("owner", "reviewer", "third", "spare")}


@pytest.fixture(scope="session")
def team_template(project_template, keys, tmp_path_factory):
    team = Team(project_template.copy(tmp_path_factory.mktemp("template") / "team").root, keys)
    team.add_signer("owner")
    team.add_signer("reviewer")
    team.set_target(ROW, TARGET, engine="file", path="out/ids.json")
    team.dump()
    team.commit("Add signers and a target")
    team.git("checkout", "-q", "-b", "change")
    return team


@pytest.fixture
def team(team_template, tmp_path):
    """`project` with two signers and the target `dump` on main, checked out on the branch `change`."""
    return team_template.at(team_template.copy(tmp_path / "team").root)


@pytest.fixture
def shipped(tmp_path):
    """A copy of this repository's own workspace, with an empty ledger."""
    for folder in ("models", "goldens", "specs", "findings"):
        shutil.copytree(CHECKOUT / folder, tmp_path / "shipped" / folder)
    return Project(tmp_path / "shipped")
