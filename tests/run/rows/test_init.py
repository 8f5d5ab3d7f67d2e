"""The CI jobs and the hook that `parity init` writes. Their shell steps really run here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from parity.run.rows.init import render_workflow
from testkit.project import CHECKOUT, Project
from testkit.tools import need_tool

WORKFLOWS = ("parity.yml", "parity-nightly.yml")


@pytest.fixture(autouse=True)
def parity_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def steps(name):
    jobs = yaml.safe_load(render_workflow(name, "", "."))["jobs"]
    return {f"{job}/{step.get('name')}": step["run"] for job in jobs for step in jobs[job]["steps"] if "run" in step}


def run_step(project, script, **variables):
    environment = {**os.environ, "WORKSPACE": ".", **{name: str(value) for name, value in variables.items()}}
    return subprocess.run(["bash", "-ec", script], cwd=project.root, env=environment, capture_output=True, text=True)


def test_the_workflows_pass_actionlint_at_the_repository_s_top(tmp_path):
    project = Project.new(tmp_path, "our: checks #1")
    project.parity("init", "--ci", "github", expect=0)
    written = [tmp_path / ".github/workflows" / name for name in WORKFLOWS]
    assert yaml.safe_load(written[0].read_text())["env"]["WORKSPACE"] == "our: checks #1"
    ours = (CHECKOUT / ".github/workflows").glob("*.yml")
    done = subprocess.run([need_tool("actionlint"), *written, *ours], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", WORKFLOWS)
def test_no_expression_is_expanded_into_a_shell_line(name):
    assert steps(name) and not any("${{" in script for script in steps(name).values())


@pytest.mark.parametrize("name", WORKFLOWS)
def test_this_repository_uses_the_workflows_that_it_ships(name):
    assert (CHECKOUT / ".github/workflows" / name).read_text() == render_workflow(name, "", ".")


def test_a_workflow_that_exists_is_kept(empty):
    empty.write(".github/workflows/parity.yml", "ours")
    assert "kept .github/workflows/parity.yml" in empty.parity("init", "--ci", "github", expect=0).out
    assert empty.read(".github/workflows/parity.yml") == "ours"


def test_the_guard_step_blocks_an_unreviewed_limit(team):
    script = steps("parity.yml")["guard/Guard"]
    assert run_step(team, script, BASE="0" * 40).returncode == 0
    team.set_target("tiny", "cpu", limits={"drift": 1.0})
    team.commit()
    assert run_step(team, script, BASE="main").returncode == 1


def test_the_nightly_job_proposes_a_new_failure_once(team, tmp_path):
    team.dump(wrong_at=2)
    team.git("branch", "-f", "main", team.commit())
    # It refuses the first pull request, as GitHub does until the repository's settings allow them.
    stand_in = f"""#!/bin/sh
        cd {tmp_path}
        if [ "$2" = list ]; then cat opened 2>/dev/null; exit 0; fi
        if [ ! -e allowed ]; then touch allowed; exit 1; fi
        echo 1 >> opened
    """
    gh = Project(tmp_path).write("bin/gh", stand_in)
    gh.chmod(0o755)
    for night, status in (("first", 1), ("second", 0), ("third", 0)):
        runner, proposer = (team.at(tmp_path / f"{night}-{job}") for job in ("run", "propose"))
        for checkout in (runner, proposer):
            team.git("clone", "-q", team.root, checkout.root)
        finding = runner.run("--allow-known", "--export", tmp_path / night / "receipts", expect=1)["finding"]
        script = steps("parity-nightly.yml")["propose/Propose the findings"]
        done = run_step(proposer, script, RUNNER_TEMP=tmp_path / night, PATH=f"{gh.parent}:{os.environ['PATH']}")
        assert done.returncode == status, done.stderr

    assert (tmp_path / "opened").read_text() == "1\n"
    team.git("checkout", "-q", team.git("branch", "--list", "parity-findings-*"))
    assert team.findings("tiny") == [finding] and team.guard() == []


def test_the_hook_stops_a_commit_until_its_revision_is_approved(team):
    team.parity("init", "--hook", expect=0)
    team.set_target("tiny", "cpu", limits={"drift": 1.0})
    with pytest.raises(AssertionError, match="needs-revision"):
        team.commit()
    team.approve(team.revise())
    team.commit()
    assert "kept the pre-commit hook" in team.parity("init", "--hook", expect=0).out
