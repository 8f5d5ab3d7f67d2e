"""A team whose engine is a program with source files, so that it can be broken and fixed in git."""

import sys

import pytest

from tests.support.breakages import (
    ENGINE,
    FIXED,
    PADDING,
)


@pytest.fixture(scope="module")
def engine_template(team_template, tmp_path_factory):
    team = team_template.at(team_template.copy(tmp_path_factory.mktemp("engine") / "team").root)
    team.write("engine.py", ENGINE)
    team.write("fault.py", PADDING + FIXED)
    command = [sys.executable, "-B", "engine.py"]
    team.set_target("tiny", "engine", engine="command", command=command, logprobs=False)
    team.land()
    return team


@pytest.fixture
def engine(engine_template, tmp_path):
    """`team` with the target `engine`: a program that works until fault.py is broken."""
    return engine_template.at(engine_template.copy(tmp_path / "team").root)
