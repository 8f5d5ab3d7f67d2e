"""Jobs in images, against a stand-in for docker that starts the entry point on this machine."""

import json
import shlex
import subprocess
import sys

import pytest

from parity.store.host import containers, python
from tests.support.kernels import PROJECT, add_tasks
from tests.support.team import ROW

PINNED, OTHER = (f"example.org/engine@sha256:{digit * 64}" for digit in "12")
RUNTIMES = f"""
[runtimes.pinned]
image = "{PINNED}"
backend = "cpu"
default = true

[runtimes.other]
image = "{OTHER}"
backend = "cpu"
"""
DOCKER = f"""
import json, os, pathlib, sys
here, argv = pathlib.Path(sys.argv[0]).parent, sys.argv[1:]
with open(here / "calls", "a") as log:
    print(json.dumps(argv), file=log)
if argv[0] == "pull":
    (here / "pulled").touch()
elif argv[0] == "image":
    print(json.dumps([os.environ.get("STAND_IN_DIGEST", argv[-1])]))
    sys.exit(not (here / "pulled").exists())
elif argv[0] == "run":
    if said := os.environ.get("STAND_IN_FAILS"):
        sys.exit(said)
    at = next(at for at, word in enumerate(argv) if "@sha256:" in word and not word.startswith("-"))
    flags = [flag.split("=", 1) for flag in argv[1:at] if "=" in flag]
    env = dict(value.split("=", 1) for flag, value in flags if flag == "--env" and "=" in value)
    mounts = [dict(part.partition("=")[::2] for part in value.split(",")) for flag, value in flags if flag == "--mount"]
    homes = {{os.path.dirname(mount["target"]): os.path.dirname(mount["source"]) for mount in mounts}}
    os.chdir(dict(flags)["--workdir"])
    os.execve({sys.executable!r}, [{sys.executable!r}, *(homes.get(word, word) for word in argv[at + 1 :])], env)
"""


@pytest.fixture
def docker(jobs, programs, monkeypatch):
    """Gives the calls so far."""
    jobs.write("specs/runtimes.toml", RUNTIMES)
    jobs.commit()
    monkeypatch.delenv(containers.ENGINE_VARIABLE, raising=False)
    log = programs("docker", DOCKER).with_name("calls")
    return lambda: [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def run(project, *flags, expect=0):
    return project.parity("run", ROW, "--target", "one", "--json", *flags, expect=expect).result


def container(project, result):
    return json.loads(project.read(f".parity/receipts/{result['receipt']}.json"))["identity"]["runtime"].get(
        "container"
    )


def test_a_job_in_the_pinned_image_is_verified_and_passes_until_the_digest_changes(jobs, docker):
    result = run(jobs, "--runtime", "pinned")
    assert [call[0] for call in docker()] == ["image", "pull", "image", "run", "rm"]
    assert container(jobs, result) == {"image": PINNED, "digest": "verified"}
    assert jobs.status(ROW, "one") == "passing"
    jobs.replace("specs/runtimes.toml", "1" * 64, "3" * 64)
    assert "changed since: runtime" in jobs.parity("status", ROW).out


def test_a_declared_image_counts_and_is_told_from_a_verified_one(jobs, docker, monkeypatch):
    monkeypatch.setenv("PARITY_IMAGE", PINNED.replace("example.org", "mirror.example.org"))
    result = run(jobs)
    assert container(jobs, result)["digest"] == "declared"
    assert (jobs.status(ROW, "one"), docker()) == ("passing", [])


@pytest.mark.parametrize("flags", [["--runtime", "other"], []], ids=["another image", "no image"])
def test_a_run_elsewhere_is_a_diagnostic_and_does_not_qualify_the_default(jobs, docker, flags):
    result = run(jobs, *flags)
    assert (result["verdict"], result["labels"][-1][:10]) == ("pass", "diagnostic")
    assert container(jobs, result) == ({"image": OTHER, "digest": "verified"} if flags else None)
    assert jobs.status(ROW, "one") == "not-run"


def test_a_target_may_pin_another_image_than_the_default(jobs, docker):
    jobs.set_target(ROW, "one", runtime="other")
    run(jobs, "--runtime", "other")
    assert jobs.status(ROW, "one") == "passing"


def test_a_failure_in_a_container_opens_a_finding(jobs, docker):
    answers = json.loads(jobs.read("engine/answers.json"))
    jobs.write("engine/answers.json", json.dumps({key: [*ids[:-1], ids[-1] ^ 1] for key, ids in answers.items()}))
    finding = run(jobs, "--runtime", "pinned", expect=1)["finding"]
    again = jobs.parity("reproduce", finding, "--runtime", "pinned", "--json", expect=1)
    assert (again.json["outcome"], container(jobs, again.result)["digest"]) == ("same", "verified")


def test_a_kernel_job_runs_in_an_image_too(jobs, docker, monkeypatch):
    add_tasks(jobs, monkeypatch, "hgemm")
    flags = ("--runtime", "pinned", "--case", "70x40x208", "--json")
    result = jobs.parity("kernel", "run", "hgemm", *flags, expect=0).result
    receipt = json.loads(jobs.read(f".parity/receipts/{result['receipt']}.json"))
    assert (receipt["kernel"]["machine"]["runtime"]["image"], result["target"]) == (PINNED, "cpu")


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("STAND_IN_DIGEST", OTHER, "does not confirm the digest"),
        ("STAND_IN_FAILS", "No module named 'msgspec'", "No module named 'msgspec'"),
        (containers.ENGINE_VARIABLE, "no-such-engine", "not installed"),
    ],
)
def test_trouble_with_the_container_is_no_verdict(jobs, docker, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    assert words in run(jobs, "--runtime", "pinned", expect=3)["reason"]
    assert jobs.status(ROW) == "not-run"


def test_an_error_inside_keeps_its_exit_status(jobs, docker):
    assert "unknown case" in run(jobs, "--runtime", "pinned", "--case", "absent", expect=2)["reason"]


def test_a_bare_tag_is_refused_in_the_file_and_in_the_variable(jobs, docker, monkeypatch):
    monkeypatch.setenv("PARITY_IMAGE", "example.org/engine:latest")
    assert "a tag can move" in run(jobs, expect=2)["reason"]
    jobs.replace("specs/runtimes.toml", f"@sha256:{'1' * 64}", ":latest")
    assert "tag can move" in jobs.parity("run", ROW, "--runtime", "pinned", expect=2).err


def test_a_runtime_must_exist_and_suit_the_target(jobs, docker):
    assert "Did you mean 'pinned'" in jobs.parity("run", ROW, "--runtime", "pined", expect=2).err
    jobs.write("specs/runtimes.toml", (PROJECT.root / "specs/runtimes.toml").read_text())
    assert "is for rocm" in jobs.parity("run", ROW, "--runtime", "mi355x", expect=2).err


@pytest.mark.parametrize(
    ("engine", "backend", "flags"),
    [
        ("docker", "rocm", {"--device=/dev/kfd", "--device=/dev/dri"}),
        ("podman", "rocm", {"--device=/dev/kfd", "--device=/dev/dri", "--group-add=keep-groups"}),
        ("docker", "cuda", {"--gpus=all"}),
        ("podman", "cuda", {"--device=nvidia.com/gpu=all"}),
    ],
)
def test_a_dry_run_prints_the_makers_device_flags_and_no_secret(jobs, docker, monkeypatch, engine, backend, flags):
    monkeypatch.setenv(containers.ENGINE_VARIABLE, engine)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    jobs.write("specs/runtimes.toml", RUNTIMES.replace('"cpu"', f'"{backend}"'))
    jobs.set_target(ROW, "one", backend=backend)
    argv = shlex.split(jobs.parity("run", "--all", "--runtime", "pinned", "--dry-run", expect=0).out, comments=True)
    assert (argv[:2], argv.count(PINNED), docker()) == ([engine, "run"], 1, [])
    assert {word for word in argv if word.startswith(("--device", "--gpus", "--group-add=keep"))} == flags
    assert "--env=HF_TOKEN" in argv and "hf_secret" not in str(argv)


def test_the_printed_command_leaves_a_receipt_to_ingest(jobs, docker):
    done = jobs.parity("run", ROW, "--target", "one", "--runtime", "pinned", "--dry-run", "--json", expect=0)
    subprocess.run(done.json["commands"][0]["argv"], check=True)
    result = jobs.parity("ingest", ".parity/jobs/tiny.one", "--json", expect=0).result
    assert (container(jobs, result)["digest"], jobs.status(ROW, "one")) == ("declared", "passing")


def test_amd_needs_its_device_nodes_and_their_groups(jobs, docker, monkeypatch, tmp_path):
    nodes = tmp_path / "kfd", tmp_path / "dri"
    monkeypatch.setattr(containers, "AMD_DEVICES", nodes)
    jobs.write("specs/runtimes.toml", RUNTIMES.replace('"cpu"', '"rocm"'))
    jobs.set_target(ROW, "one", backend="rocm", env={"DEVICE": "rocm"})
    assert "kfd does not exist" in run(jobs, "--runtime", "pinned", expect=3)["reason"]
    for node in nodes:
        node.touch()
    run(jobs, "--runtime", "pinned")
    assert f"--group-add={nodes[0].stat().st_gid}" in docker()[-2]


def test_the_whole_cache_is_the_users_and_aiter_has_its_folder(jobs, docker, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    jobs.write("specs/runtimes.toml", RUNTIMES.replace('"cpu"', '"rocm"'))
    jobs.set_target(ROW, "one", backend="rocm")
    done = jobs.parity("run", ROW, "--target", "one", "--runtime", "pinned", "--dry-run", "--json", expect=0)
    argv = done.json["commands"][0]["argv"]
    assert f"--mount=type=bind,source={cache}/parity/containers,target={cache}" in argv
    assert (cache / "parity/containers/parity").is_dir() and "--tmpfs=/tmp/aiter_configs:rw,mode=1777" in argv


@pytest.mark.parametrize(
    ("prelude", "words"),
    [
        ("sys.version_info = (3, 10, 12)", "parity needs Python 3.11 or later, and this is 3.10"),
        ("sys.modules['safetensors'] = None", "the image's python3 lacks safetensors"),
    ],
)
def test_an_image_whose_python_cannot_run_a_job_says_why(jobs, docker, monkeypatch, prelude, words):
    monkeypatch.setattr(python, "_START", f"import sys; {prelude}; {python._START}")
    assert run(jobs, "--runtime", "pinned", expect=3)["reason"].startswith(words)


def test_a_comma_in_a_path_stays_part_of_it(tmp_path):
    mount = containers.Mount(tmp_path / "a,readonly", tmp_path, writable=True)
    assert str(mount) == f'type=bind,"source={tmp_path}/a,readonly",target={tmp_path}'
