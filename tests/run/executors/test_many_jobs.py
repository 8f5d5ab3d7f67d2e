"""Shards, local jobs, and a real Ray cluster of two nodes on loopback. Its GPU is only declared."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from parity.run.executors.ray import node
from parity.run.executors.ray.executor import accelerators, bundle
from parity.run.executors.worker import encode_request, read_answer
from parity.store.host.process import free_port
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job
from tests.support.engines import scripted

MI355X = "AMD-Instinct-MI355X-OAM"
SAY_DEVICES = "reply['runtime'] = {'visible': os.environ.get('CUDA_VISIBLE_DEVICES')}"
ALONE_ON_THE_GPU = "os.mkdir('gpu'); time.sleep(0.5); os.rmdir('gpu'); reply['runtime'] = {'device': 'rocm'}"


@pytest.fixture
def team(team):
    for name in ("cpu", "cuda", "rocm", "cpu-bf16", "cuda-bf16", "rocm-bf16"):
        team.remove_target("tiny", name)
    return team


def add(team, name, script="", backend="cpu"):
    team.set_target("tiny", name, backend=backend, **scripted(team, script))


def by_target(text):
    return {result["target"]: result for result in json.loads(text)["results"]}


def verdicts(results):
    return {name: result["verdict"] for name, result in results.items()}


def test_shards_share_out_every_target_once(team):
    for number in range(4):
        team.set_target("tiny", f"more-{number}", engine="file", path="out/ids.json")
    parts = [by_target(team.parity("run", "--all", "--shard", f"{i}/2", "--json", expect=0).out) for i in (1, 2)]
    assert [len(part) for part in parts] == [3, 2] and len(parts[0] | parts[1]) == 5
    team.parity("run", "--all", "--shard", "6/6", expect=3)
    assert "from 1 to N" in team.parity("run", "--all", "--shard", "0/2", expect=2).err


def test_local_jobs_gather_into_one_ledger_and_never_share_a_gpu(team):
    add(team, "wrong", "first['ids'][0] ^= 1")
    add(team, "first", ALONE_ON_THE_GPU, "rocm")
    add(team, "second", ALONE_ON_THE_GPU, "rocm")
    results = by_target(team.parity("run", "--all", "--jobs", 4, "--json", expect=1).out)
    assert list(verdicts(results).items()) == [
        ("dump", "pass"),
        ("wrong", "fail"),
        ("first", "pass"),
        ("second", "pass"),
    ]
    assert team.findings("tiny") == [results["wrong"]["finding"]] and team.status("tiny", "second") == "passing"


def test_a_local_job_that_dies_is_lost_alone_and_counts(team):
    add(team, "fatal", "os.kill(os.getppid(), 9)")
    results = by_target(team.parity("run", "--all", "--jobs", 2, "--json", expect=3).out)
    assert verdicts(results) == {"dump": "pass", "fatal": "not-run"} and results["fatal"]["lost"]


def test_a_node_without_the_workspace_gets_a_copy_and_builds_it(team):
    team.write(".gitignore", "built.json\n")
    team.write("build.sh", "#!/bin/sh\ncp out/ids.json built.json\n").chmod(0o755)
    team.set_target("tiny", "dump", path="built.json", build=["./build.sh"])
    workspace = Workspace(team.root)
    task = read_job(workspace, "tiny", "dump")
    order = encode_request(task, Path("answer"), root=Path())
    files, log, shared = node.work(str(team.root), "no such token", *bundle(workspace), order, "answer", gpu=False)
    assert read_answer(files, "", log).verdict == "pass" and not shared and not (team.root / "built.json").exists()


def test_a_job_s_pass_closes_a_reviewed_finding(team):
    finding = team.reviewed("product")
    team.dump()
    assert team.run("--jobs", 2, expect=0)["closed"] == [finding]


def test_a_backend_gets_only_its_own_maker_s_live_devices():
    def machine(kind, alive=True):
        return {"Alive": alive, "Resources": {"CPU": 2, "GPU": 8, f"accelerator_type:{kind}": 1}}

    nodes = [machine(MI355X), machine("H100"), machine("A100", alive=False), machine("Intel-GPU-Max-1550")]
    assert [accelerators(nodes, backend) for backend in ("rocm", "cuda", "cpu")] == [
        {MI355X: 8},
        {"H100": 8},
        {"CPU": 6},
    ]


def test_a_gpu_that_ray_has_no_name_for_gets_rocm_jobs():
    nodes = [{"Alive": True, "NodeID": name, "Resources": {"GPU": count}} for name, count in (("a", 2), ("b", 0))]
    assert [accelerators(nodes, backend) for backend in ("rocm", "cuda")] == [{"GPU on node a": 2}, {}]


def test_a_cluster_that_is_not_there_cannot_run(team):
    pytest.importorskip("ray")
    assert "no Ray cluster answers" in team.parity("run", "--all", "--ray", f"127.0.0.1:{free_port()}", expect=3).err
    assert "not a Ray address" in team.parity("run", "--all", "--ray", "nonsense", expect=2).err


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    # Without this file Ray's head asks the clouds' metadata addresses where it is, even with usage reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps every address on loopback
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(pytest.importorskip("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", False)
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    quick = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0, "health_check_failure_threshold": 3}
    cluster = Cluster(
        True, head_node_args={"num_cpus": 1, "include_dashboard": False, "_system_config": quick, **small}
    )
    try:
        cluster.add_node(num_cpus=0, num_gpus=1, resources={f"accelerator_type:{MI355X}": 1}, **small)
        yield cluster
    finally:
        cluster.shutdown()


def test_a_ray_cluster_serves_what_it_can_and_a_killed_node_loses_only_its_own_jobs(team, cluster):
    add(team, "here", SAY_DEVICES)
    add(team, "first", ALONE_ON_THE_GPU, "rocm")
    add(team, "second", ALONE_ON_THE_GPU, "rocm")
    add(team, "nvidia", backend="cuda")
    command = ("run", "--all", "--ray", cluster.address, "--json")

    out, err = (process := team.spawn(*command)).communicate(timeout=180)

    assert process.returncode == 0, err
    results = by_target(out)
    assert verdicts(results) == {"dump": "pass", "here": "pass", "first": "pass", "second": "pass", "nvidia": "not-run"}
    assert "no node" in results["nvidia"]["reason"] and team.status("tiny", "first") == "passing"
    assert team.receipt(results["here"]["receipt"])["identity"]["runtime"]["visible"] == ""

    for name in ("first", "second"):
        add(team, name, "note('started', 1); time.sleep(600)", "rocm")
    process = team.spawn(*command)
    while not (team.root / "started").exists():
        assert process.poll() is None
        time.sleep(0.1)
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    results = by_target(process.communicate(timeout=180)[0])

    assert process.returncode == 3 and results["here"]["verdict"] == "pass"
    assert {name for name, result in results.items() if result["lost"]} == {"first", "second"}
    assert team.read("started") == "1\n" and team.findings("tiny") == []

    # Ray gives a Radeon card no accelerator type.
    cluster.add_node(num_cpus=0, num_gpus=1, object_store_memory=100 << 20, node_ip_address="127.0.0.1")
    add(team, "first", ALONE_ON_THE_GPU, "rocm")
    out, err = team.spawn(*command, "--target", "first").communicate(timeout=180)
    assert verdicts(by_target(out)) == {"first": "pass"}, err
