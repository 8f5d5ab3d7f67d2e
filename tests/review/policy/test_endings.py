"""A revision ends a finding without a diagnosis only if the target or its weights are gone."""

import pytest
from msgspec.structs import replace

from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.store.workspace.root import Workspace
from testkit.models import save_tiny
from tests.support.breakages import DUMP, PROMPTS, ROW, break_kernel, kernel_run
from tests.support.kernels import add_tasks


def copy_then_remove(team):
    team.set_target("tiny", "copy", engine="file", path=DUMP, timeout=5.0)
    team.land()
    team.remove_target("tiny", "dump")


def rename_row(team):
    team.git("mv", ROW, "models/other.toml")
    team.git("mv", "goldens/tiny", "goldens/other")


SAME_TARGET_AND_WEIGHTS = {
    "timeout": lambda t: t.set_target("tiny", "dump", timeout=601.0),
    "cases": lambda t: t.set_target("tiny", "dump", cases=["prompts"]),
    "a prompt": lambda t: t.replace(PROMPTS, "France", "Spain"),
    "the pin's place": lambda t: t.replace(ROW, "[model]", "[model]\ntrust_remote_code = true"),
    "one more pinned file": lambda t: t.replace(ROW, "[model.files]", f'[model.files]\n"notes" = "{"a" * 64}"'),
    "the target's name": lambda t: t.replace(ROW, "[targets.dump]", "[targets.renamed]\nbatch_size = 2"),
    "a copy of the target": copy_then_remove,
    "the row's name": rename_row,
}


@pytest.mark.parametrize("edit", SAME_TARGET_AND_WEIGHTS)
def test_no_edit_ends_a_finding_without_a_diagnosis(team, edit):
    finding = team.fail()
    team.land()
    SAME_TARGET_AND_WEIGHTS[edit](team)
    team.approve(team.revise("--finding", finding, "--supersede"))
    assert team.findings("tiny") == [finding]
    assert f"parity diagnose {finding}" in team.parity("guard", "--base", "main", expect=1).out


@pytest.mark.parametrize("edit", ["timeout", "the pin's place", "the target's name", "the row's name"])
def test_the_next_steps_then_end_it(team, edit):
    finding = team.fail()
    team.land()
    SAME_TARGET_AND_WEIGHTS[edit](team)
    team.approve(team.revise("--finding", finding, "--supersede"))
    if f"parity reproduce {finding}" in team.parity("status", "tiny").out:
        team.parity("reproduce", finding, expect=1)
    assert f"parity diagnose {finding}" in team.parity("status", "tiny").out
    team.approve(team.diagnose(finding, "contract"))
    assert team.findings("tiny") == [] and team.guard() == []


def test_a_kernel_s_contract_does_not_end_a_finding_without_a_diagnosis(team, monkeypatch):
    add_tasks(team, monkeypatch, "hgemm")
    break_kernel(team)
    team.land()
    finding = kernel_run(team)["finding"]
    team.land()
    team.replace("specs/kernels/hgemm/contract.toml", "version = 1", "version = 2")
    team.approve(team.revise("--finding", finding, "--supersede"))
    assert team.findings("hgemm") == [finding] and team.guard() == ["open-finding"]


def test_a_finding_comes_back_with_its_weights_in_another_place(team, tiny_model, tmp_path):
    finding = team.fail()
    team.land()
    team.parity("pin", "tiny", "--model", save_tiny(tmp_path / "next", seed=1), expect=0)
    team.approve(team.propose("--finding", finding))
    assert team.findings("tiny") == []
    team.parity("pin", "tiny", "--model", tiny_model, expect=0)
    team.replace(ROW, "[model]", "[model]\ntrust_remote_code = true")
    assert team.findings("tiny") == [finding]


def test_a_revision_from_before_the_rule_keeps_its_effect_only_if_it_has_landed(team):
    finding = team.fail()
    team.land()
    team.set_target("tiny", "dump", timeout=601.0)
    signed = team.revise("--finding", finding, "--supersede")
    log = WorkingEventLog(Workspace(team.root))
    stored = log.events[signed]
    log.workspace.remove(stored.path)
    old = log.sign(stored.folder, replace(stored.event, strict=False, signature=None), team.keys["owner"])
    write_event(log.workspace, old)
    team.approve(old.id)
    assert team.guard() == ["open-finding"]
    team.git("branch", "-f", "main", team.commit())
    assert team.findings("tiny") == [] and team.guard() == []
