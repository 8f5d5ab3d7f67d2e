"""CI is never green on the strength of another target while this one is broken."""

import json
import resource
import shutil
import subprocess
import sys

import pytest

from tests.support.engines import problems, run, scripted

CI = ("run", "--all", "--allow-known")


@pytest.fixture
def ci(team):
    """A workspace whose only targets are a passing dump, and those that a test adds."""
    for name in ("cpu", "cuda", "rocm", "cpu-bf16", "cuda-bf16", "rocm-bf16"):
        team.remove_target("tiny", name)
    return team


def test_a_server_that_segfaults_while_loading_fails(ci):
    ci.parity(*CI, expect=0)
    ci.set_target("tiny", "server", engine="llama-cpp", serve=["sh", "-c", "kill -SEGV $$ # {port}"])
    assert "signal 11" in ci.parity(*CI, expect=1).out
    assert ci.status("tiny", "server") == "failing"


def test_a_server_that_dies_for_want_of_its_device_is_only_not_run(ci, monkeypatch):
    monkeypatch.setattr("parity.store.host.machine.DEVICE_NODES", {"cuda": "/no/such/node"})
    ci.set_target("tiny", "server", engine="vllm", backend="cuda", serve=["sh", "-c", "exit 1 # {port}"])
    done = ci.parity(*CI, expect=0)
    assert "no cuda device" in done.err and "WARNING" not in done.err
    ci.parity(*CI, "--require", "cuda", expect=3)


def test_a_missing_binary_is_warned_of_and_can_be_required(ci, monkeypatch):
    assert "WARNING" not in ci.parity(*CI, "--require", "cpu", expect=0).text
    ci.set_target("tiny", "mine", engine="command", command=["./build/renamed"])
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    done = ci.parity(*CI, expect=0)
    assert "WARNING: tiny mine did not run" in done.err and "::warning" in done.out
    assert "tiny mine had to run" in ci.parity(*CI, "--require", "cpu", expect=3).out
    ci.set_target("tiny", "mine", required=True)
    ci.parity(*CI, expect=3)
    ci.parity("run", "tiny", expect=3)


@pytest.mark.parametrize(("present", "status"), [(False, 0), (True, 3)])
def test_a_required_target_is_required_only_where_its_device_is(ci, monkeypatch, present, status):
    monkeypatch.setattr("parity.store.host.machine.has_device", lambda backend: present)
    ci.set_target("tiny", "mine", engine="command", backend="cuda", command=["./build/engine"], required=True)
    ci.parity(*CI, expect=status)


def test_a_requirement_that_cannot_hold_is_refused(ci):
    assert "Did you mean 'cuda'" in ci.parity(*CI, "--require", "cude", expect=2).err
    assert "cannot hold" in ci.parity(*CI, "--backend", "cpu", "--require", "cuda", expect=2).err
    assert "cannot hold" in ci.parity(*CI, "--require", "cuda", expect=2).err


@pytest.mark.parametrize("flags", [[], ["--jobs", 2]])
def test_every_run_builds_once_and_a_failed_build_counts(ci, flags):
    ci.write(".gitignore", "built.json\nbuilds\n")
    build = ["sh", "-c", "echo >> builds; cp out/ids.json built.json"]
    for name in ("one", "two"):
        ci.set_target("tiny", name, engine="file", path="built.json", build=build)
    ci.parity(*CI, *flags, expect=0)
    assert ci.read("builds") == "\n"
    ci.dump(wrong_at=2)
    assert ci.run("--no-record", *flags, target="one", expect=1)["verdict"] == "fail"
    ci.dump()
    ci.set_target("tiny", "one", build=["sh", "-c", "echo no compiler; false"])
    assert "no compiler" in ci.parity(*CI, *flags, expect=3).err


def test_a_later_try_that_cannot_run_erases_no_failure(project, monkeypatch):
    from parity.engines.file import FileEngine
    from parity.errors import CannotRun

    ids = project.oracle_ids("tiny")
    ids[0][2] += 1
    project.write("ids.json", json.dumps(ids))
    calls, decode = [], FileEngine.decode

    def once(engine, requests):
        calls.append(requests)
        if len(calls) > 1:
            raise CannotRun("the device is gone")
        return decode(engine, requests)

    monkeypatch.setattr(FileEngine, "decode", once)
    result = run(project, "--repeat", 2, expect=1, engine="file", path="ids.json")
    assert {"divergence", "crash"} <= problems(result).keys()


def test_a_run_without_a_verdict_erases_no_failure_from_the_status(team):
    team.set_target("tiny", "dump", reported={"source": "a bug report"})
    team.dump(wrong_at=2)
    team.run("--no-record", expect=1)
    team.dump()
    assert team.run(expect=1)["verdict"] == "not-run"
    assert team.status("tiny") == "failing"


@pytest.mark.parametrize("flags", [[], ["--no-record"]])
def test_ci_is_red_until_the_closing_of_a_fixed_finding_is_committed(ci, flags):
    ci.reviewed("product")
    ci.dump()
    ci.commit()
    assert "its closing is not committed" in ci.parity(*CI, *flags, expect=1).out
    ci.run(expect=0)
    ci.commit()
    ci.parity(*CI, expect=0)


def no_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


@pytest.mark.parametrize(("wrong_at", "verdict", "status"), [(2, "FAIL", 1), (None, "PASS", 2)])
def test_a_full_disk_still_gives_the_verdict(team, wrong_at, verdict, status):
    team.dump(wrong_at)
    shutil.rmtree(team.root / ".parity")
    process = team.spawn("run", "tiny", "--target", "dump", "--export", "receipts", preexec_fn=no_room)
    out, err = process.communicate()
    assert (process.returncode, out.split()[0]) == (status, verdict) and "NOT SAVED" in out, out + err


@pytest.mark.parametrize("lacking", [".parity", ".parity/ledger.db", None])
def test_a_read_only_clone_can_be_read(team, lacking):
    run(team, expect=0, **scripted(team))
    team.reviewed("product")
    shutil.rmtree(team.root / ".parity/verified", ignore_errors=True)
    subprocess.run(["rm", "-rf", lacking or "nothing"], cwd=team.root, check=True)
    subprocess.run(["chmod", "-R", "a-w", team.root], check=True)
    # Root may write anywhere until it gives up that capability.
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if team.root.owner() == "root" else []
    argv = [*as_a_user, sys.executable, "-m", "parity", "-C", team.root, "status", "--json"]
    done = subprocess.run(argv, capture_output=True, text=True)
    subprocess.run(["chmod", "-R", "u+w", team.root], check=True)
    assert done.returncode == 1 and json.loads(done.stdout)["rows"][0]["next"][0]["stage"] == "reviewed", done.stderr
    assert not lacking or not (team.root / lacking).exists()
