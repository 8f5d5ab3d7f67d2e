"""What the release c2f7112 stored works whole with today's code. `write_later_fixture.py` says how it was made."""

import json
import tarfile

import pytest

from tests.compatibility import scenarios
from tests.compatibility.test_released import STORED, lost_values, same_software, workspace  # noqa: F401


@pytest.fixture
def later(workspace):  # noqa: F811
    with tarfile.open(scenarios.LATER_ARCHIVE) as archive:
        archive.extractall(workspace.root, filter="data")
    workspace.git("reset", "-q", "--hard")
    released = json.loads(workspace.read(".parity/later.json"))
    workspace.ids, workspace.answers = released["ids"], released["status"]
    return workspace


@pytest.mark.usefixtures("same_software")
def test_the_record_reads_as_it_did_and_passes_the_guard(later):
    before = later.files(*STORED)
    assert lost_values(later.answers, later.parity("status", "later", "--json", expect=1).json) == []
    assert "flaky: 2 of 4 tries failed" in later.parity("status", "later").out
    for finding in later.ids.values():
        assert "drift" in later.parity("show", finding, expect=0).out
    later.parity("report", "--html", "-", expect=0)
    assert later.guard() == [] and later.files(*STORED) == before


@pytest.mark.parametrize("target", ["flaky", "abridged"])
def test_a_numerical_failure_is_still_known_until_it_grows(later, target):
    again = later.run_later(target, 0.01, "--no-record")
    assert (again["failure"], again["finding"]) == ("known", later.ids[target])
    assert later.run_later(target, 0.03, "--no-record")["failure"] == "changed"


def test_its_golden_passes_a_right_engine_and_its_approval_closes_a_finding(later):
    assert later.run_later("abridged", 0)["closed"] == [later.ids["abridged"]]
