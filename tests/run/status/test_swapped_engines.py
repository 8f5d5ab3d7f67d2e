"""A pass speaks only for an engine that parity can identify now."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.support.deployer import PLACES, Deployer
from tests.support.developer import TARGET
from tests.support.engines import run, scripted
from tests.support.fake_server import serving
from tests.support.team import ROW


def shown(project, target=TARGET):
    [row] = project.parity("status", ROW, "--json").json["rows"]
    return next(each for each in row["targets"] if each["target"] == target)


@pytest.mark.parametrize("place", PLACES)
def test_a_pass_lasts_as_long_as_the_code_that_git_does_not_see(team, place):
    deployer = Deployer(team, place)
    assert deployer.run()["verdict"] == "pass" and shown(team)["status"] == "passing"
    deployer.deploy("wrong-token-2")
    assert shown(team)["status"] == "stale"
    deployer.deploy("none")
    assert shown(team)["status"] == "passing"


def test_a_fix_behind_a_wrapper_closes_its_finding(team):
    deployer = Deployer(team, "wrapper").play(["deploy wrong-token-2", "run", "review", "deploy none"])
    assert deployer.run()["closed"] and len(team.parity("history", ROW, "--json").json["runs"]) == 2


def test_a_server_at_a_url_has_only_last_passed(project, tiny_model):
    with serving("vllm", tiny_model) as server:
        assert run(project, expect=0, engine="vllm", url=server.url)["verdict"] == "pass"
    assert (shown(project)["status"], shown(project)["changed"]) == ("stale", [])
    assert "parity did not start its server" in project.parity("status", expect=0).out
    assert "did not start its server" in project.parity("report", "--html", "-", expect=0).out


def test_an_engine_on_another_machine_has_only_last_passed(project, tmp_path):
    command = shlex.join(scripted(project)["command"])
    (tmp_path / "docker").symlink_to("/bin/sh")
    run(project, expect=0, engine="command", command=[str(tmp_path / "docker"), "-c", f"{command}; true"])
    assert (shown(project)["status"], shown(project)["unidentified"]) == ("stale", "it runs behind docker")
    run(project, expect=0, command=["/bin/sh", "-c", f"{command}; true"])
    assert shown(project)["status"] == "passing"


def test_a_target_that_can_no_longer_run_is_no_longer_passing(project, tmp_path):
    run(project, expect=0, **scripted(project), build=["test", "!", "-e", str(tmp_path / "broken")])
    (tmp_path / "broken").touch()
    assert shown(project)["status"] == "passing"
    run(project, expect=3)
    assert shown(project)["status"] == "not-run"
    assert "the build exited" in project.parity("show", shown(project)["receipt"], expect=0).out
    project.parity("report", "--html", "-", expect=0)


def test_a_program_cannot_pass_for_a_device_that_the_machine_lacks(project, monkeypatch):
    monkeypatch.setattr("parity.store.host.machine.DEVICE_NODES", {"cuda": "/no/such/node"})
    assert "has no cuda device" in run(project, expect=3, **scripted(project), backend="cuda")["inconclusive"]
    monkeypatch.setattr("parity.store.host.machine.DEVICE_NODES", {"cuda": os.devnull})
    run(project, expect=0)


@pytest.mark.parametrize(("name", "status"), [("rope.zig", "stale"), ("Makefile", "stale"), ("run.log", "passing")])
def test_only_a_log_may_appear_during_a_run(project, name, status):
    run(project, expect=0, **scripted(project, f"Path({name!r}).write_text('new')"))
    assert shown(project)["status"] == status


def test_the_file_that_takes_parity_s_output_is_no_source(team):
    team.write("rope.def", "")
    with (team.root / "results.json").open("w") as results:
        argv = [sys.executable, "-m", "parity", "-C", team.root, "run", ROW, "--target", "dump", "--json"]
        subprocess.run(argv, stdout=results, check=True)
    assert shown(team, "dump")["status"] == "passing"
    team.write("rope.def", "wrong")
    assert shown(team, "dump")["changed"] == ["sources"]


@pytest.mark.parametrize("is_committed", [False, True])
def test_an_old_dump_does_not_speak_for_newer_sources(team, tmp_path, is_committed):
    team.write("README.md", "prose")
    team.run(expect=0)
    os.utime(team.root / "out/ids.json", (0, 0))
    team.write("engine.c", "wrong")
    if is_committed:
        team.commit()
        team = team.clone(tmp_path / "clone")
    assert "engine.c has changed since out/ids.json was written" in team.run(expect=3)["inconclusive"]
    assert shown(team, "dump")["status"] == "not-run"
    team.dump()
    os.utime(team.root / "out/ids.json", (2**31, 2**31))
    team.run(expect=0)


def test_an_edit_of_an_editable_install_is_neither_passing_nor_resumed(project, tmp_path, monkeypatch):
    (record := tmp_path / "site-packages/kernels-1.0.dist-info").mkdir(parents=True)
    origin = {"url": (tmp_path / "checkout").as_uri(), "dir_info": {"editable": True}}
    (record / "direct_url.json").write_text(json.dumps(origin))
    (record / "METADATA").write_text("Name: kernels\nVersion: 1.0\n")
    (module := tmp_path / "checkout/src/kernels/__init__.py").parent.mkdir(parents=True)
    module.write_text("size = 1\n")
    monkeypatch.syspath_prepend(record.parent)

    def is_resumed():
        return project.parity("run", ROW, "--backend", "cpu", "--resume", "--json", expect=0).result["historical"]

    assert (is_resumed(), is_resumed()) == (False, True)
    module.write_text("size = 2\n")
    assert shown(project, "cpu")["changed"] == ["engine"] and not is_resumed()
