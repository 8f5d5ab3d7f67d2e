"""The workflows' jobs from end to end, each with only the packages that it installs."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from parity.run.rows.init import render_workflow
from testkit.project import CHECKOUT
from tests.support.engines import scripted
from tests.support.runner import Runner, other_modules

WHEEL = "./.github/parity/parity.whl"
NODE_24 = {"checkout": 5, "setup-python": 6, "cache": 5, "upload-artifact": 6, "download-artifact": 7}


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path / "runner")


@pytest.mark.parametrize("path", sorted((CHECKOUT / ".github/workflows").glob("*.yml")), ids=lambda path: path.name)
def test_no_action_is_a_node_20_major(path):
    used = re.findall(r"uses: actions/([\w-]+)@v(\d+)", path.read_text())
    assert used and all(int(major) >= NODE_24[name] for name, major in used)


@pytest.mark.parametrize("name", ["parity.yml", "parity-nightly.yml"])
def test_every_job_has_the_history_and_every_run_is_required(name):
    for job in yaml.safe_load(render_workflow(name, "", "."))["jobs"].values():
        assert job["steps"][0]["with"]["fetch-depth"] == 0
        runs = [step for step in job["steps"] if " run --all" in step.get("run", "")]
        assert all("--require" in step["run"] and "HF_TOKEN" in step["env"] for step in runs)


def test_an_install_from_a_path_gives_ci_a_wheel_that_git_keeps(empty):
    empty.write(".gitignore", "*.whl\n")
    empty.parity("init", "--ci", "github", expect=0)
    empty.commit()
    wheel = yaml.safe_load(empty.read(".github/workflows/parity.yml"))["env"]["PARITY_REQUIREMENT"]
    assert empty.git("ls-files", wheel)
    names = zipfile.ZipFile(empty.root / wheel).namelist()
    assert {"parity/run/rows/templates/parity.yml", "parity/kernels/shipped-tasks/hgemm/contract.toml"} <= set(names)
    before = (empty.root / wheel).read_bytes()
    (empty.root / wheel).unlink()
    empty.parity("init", "--ci", "github", expect=0)
    assert (empty.root / wheel).read_bytes() == before


def test_codeowners_lines_take_nothing_from_the_owners_who_are_there(team):
    team.write("docs/CODEOWNERS", "\ufeff* @acme/all\r\n")
    for _ in range(2):
        team.parity("init", "--ci", "github", expect=0)
    owned = ("/.github/", "/docs/CODEOWNERS", "/specs/signers", "/specs/policy.toml")
    lines = [f"{path} owner@example.org reviewer@example.org" for path in owned]
    assert (team.root / "docs/CODEOWNERS").read_bytes().decode().split("\r\n")[1:] == [*lines, "", "* @acme/all", ""]
    assert not (team.root / ".github/CODEOWNERS").exists()


def test_without_an_address_the_codeowners_lines_are_comments(empty):
    assert "name an owner in .github/CODEOWNERS" in empty.parity("init", "--ci", "github", expect=0).out
    assert all(line.startswith("#") for line in empty.read(".github/CODEOWNERS").splitlines())


def bring_in(project, requirement, code="agreed"):
    project.write(".github/workflows/parity.yml", render_workflow("parity.yml", "", requirement))
    project.write(".github/parity/parity.whl", code)
    return project.commit()


def install_for_guard(runner, project, base, requirement):
    [script] = [
        step["run"]
        for step in yaml.safe_load(render_workflow("parity.yml", "", requirement))["jobs"]["guard"]["steps"]
        if step.get("name", "").startswith("Install")
    ]
    return runner.step(project, script, BASE=base, PARITY_REQUIREMENT=requirement)


@pytest.mark.parametrize(("agreed", "proposed"), [(WHEEL, WHEEL), (".", "."), (WHEEL, "./own.whl")])
def test_the_guard_s_code_comes_from_the_base(empty, runner, agreed, proposed):
    base = bring_in(empty, agreed)
    empty.write("own.whl", "lenient")
    bring_in(empty, proposed, "lenient")
    assert install_for_guard(runner, empty, base, proposed).returncode == 0
    assert Path(runner.requirement, WHEEL if agreed == "." else "").read_text() == "agreed"
    assert empty.git("status", "--porcelain") == ""


def test_a_url_is_the_base_s_too(empty, runner):
    base = bring_in(empty, agreed := "parity @ git+https://example.org/parity@0123")
    bring_in(empty, WHEEL)
    assert install_for_guard(runner, empty, base, WHEEL).returncode == 0 and runner.requirement == agreed


def test_only_the_change_that_brings_parity_in_is_guarded_by_its_own_copy(empty, runner):
    before = empty.commit()
    bring_in(empty, WHEEL)
    assert "::warning" in install_for_guard(runner, empty, before, WHEEL).stdout and runner.requirement == WHEEL
    empty.git("rm", "-q", WHEEL)
    without = empty.commit()
    bring_in(empty, WHEEL, "lenient")
    assert install_for_guard(runner, empty, without, WHEEL).returncode == 1
    assert install_for_guard(runner, empty, "origin/unknown", WHEEL).returncode != 0


def test_the_guard_job_needs_only_what_it_installs(team, runner):
    team.write("specs/prompts/tiny/prompts.jsonl", '{"text": "Another prompt"}\n')
    team.approve(team.propose())
    team.dump()
    team.reviewed("product")
    team.set_target("tiny", "cpu", limits={"drift": 1.0})
    team.commit()
    done = runner.job(team, "parity.yml", "guard", BASE="main")
    assert done.returncode == 1 and "needs-revision" in done.stdout, done.stderr
    assert "blocked" in runner.summary and "needs-revision" in runner.summary


def test_the_nightly_job_joins_two_runners_and_proposes_a_closing_and_a_finding(team, runner, tmp_path):
    team.set_target("tiny", "gpu", engine="file", path="out/gpu.json", backend="rocm")
    team.write("out/gpu.json", team.read("out/ids.json"))
    team.set_target("tiny", "mine", **scripted(team, "first['ids'][3] = first['logprobs'][3][1][0]"))
    team.write(".gitignore", "pids\n")
    fixed = team.reviewed("product")
    team.dump()
    base = team.commit()
    export = ("--allow-known", "--export", runner.temp / "receipts")
    first, second = (team.clone(tmp_path / name) for name in ("first", "second"))
    first.run(*export, expect=1)
    first.run(*export, target="cpu", expect=0)
    found = first.run(*export, target="mine", expect=1)["finding"]
    second.run(*export, target="gpu", expect=0)

    done = runner.job(team.clone(tmp_path / "propose"), "parity-nightly.yml", "propose", RESULT="failure")

    assert done.returncode == 0, done.stderr
    shown = dict(re.findall(r"\| <code>(\w+)</code> \| \S+ (\w+) \|", runner.summary))
    assert shown == {"mine": "failing", "dump": "passing", "cpu": "passing", "gpu": "passing"}
    assert "left no new finding" not in runner.summary and "gpu" in (runner.temp / "report.html").read_text()
    for branch, still_open in zip(runner.pull_requests, ([], [fixed, found]), strict=True):
        merged = team.clone(tmp_path / branch, "--branch", branch)
        assert merged.findings("tiny") == still_open and merged.guard(base) == []


def test_the_nightly_job_proposes_the_pass_of_a_target_that_was_fixed_without_a_diagnosis(team, runner, tmp_path):
    finding = team.fail()
    team.dump()
    base = team.commit()
    team.clone(tmp_path / "first").run("--allow-known", "--export", runner.temp / "receipts", expect=1)
    runner.job(team.clone(tmp_path / "propose"), "parity-nightly.yml", "propose", RESULT="failure")
    [branch] = runner.pull_requests
    merged = team.clone(tmp_path / branch, "--branch", branch)
    assert branch.startswith("parity-passes-") and merged.guard(base) == []
    assert merged.run("--allow-known", expect=0)["finding"] == finding


def test_a_run_that_failed_without_a_receipt_is_reported(team, runner, tmp_path):
    done = runner.job(team.clone(tmp_path / "propose"), "parity-nightly.yml", "propose", RESULT="failure")
    assert done.returncode == 0, done.stderr
    assert "left no new finding" in runner.summary and "✅" not in runner.summary and runner.pull_requests == []


def test_the_nightly_job_can_load_what_judges_any_engine_s_or_kernel_s_receipt():
    packages = re.search(r"pip install (filelock .*)", render_workflow("parity-nightly.yml", "", "."))[1].split()
    script = f"""
import sys
sys.modules.update(dict.fromkeys({other_modules(packages)}))
import parity.kernels.text, parity.kernels.verify, parity.engines.registry as registry
print(*(registry.engine_class(name).__name__ for name in registry.BUILT_IN))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "FileEngine" in done.stdout, done.stderr
