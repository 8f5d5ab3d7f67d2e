from pathlib import Path

import pytest
import yaml

from parity.errors import BadInput
from parity.store.workspace.images import read_runtimes, runtime_for
from parity.store.workspace.tree import DiskTree

A, B, C = (f"@sha256:{digit * 64}" for digit in "abc")
RUNTIMES = f"""\
format = 1
[runtimes.usual]
image = "lmsysorg/sglang:v0.7.0{A}"
backend = "rocm"
default = true
[runtimes.next]
image = "vllm/vllm-openai-rocm{B}"
backend = "rocm"
"""
ROW = """\
[model]
repo = "acme/owl"
[cases.main]
prompts = "specs/prompts/main.jsonl"
[targets]
cpu = {engine = "transformers", backend = "cpu", dtype = "float32"}
rocm = {engine = "transformers", backend = "rocm", dtype = "float32"}
served = {engine = "vllm", backend = "rocm", dtype = "bfloat16", runtime = "next"}
"""


@pytest.fixture
def workspace(bench):
    bench.write(RUNTIMES, "specs/runtimes.toml")
    bench.write(ROW, "models/owl.toml")
    return bench


@pytest.mark.parametrize("config", [(), ("--config", "specs/runtimes.toml")])
@pytest.mark.parametrize(
    ("keys", "image", "found"),
    [
        ("owl", f"vllm/vllm-openai-rocm{B}", []),
        ("owl/rocm", "lmsysorg/sglang:v0.7.0", []),
        ('"*/rocm"', f"lmsysorg/sglang{C}", [("image-mismatch", 4)]),
        ("owl/served", "lmsysorg/sglang:v0.7.0", [("image-mismatch", 4)]),
        ("owl/cuda", "lmsysorg/sglang:v0.7.0", [("unknown-key", 2)]),
    ],
)
def test_keys_are_rows_or_targets(workspace, config, keys, image, found):
    workspace.write(workspace.entry(keys, f"Image: {image}"))
    assert workspace.found(config=config) == found


def test_a_new_digest_is_reported_and_drafted(workspace):
    workspace.write(workspace.entry("owl", link=1))
    workspace.commit()
    workspace.swap(B, C, "specs/runtimes.toml")
    (problem,) = workspace.check("--base", "HEAD", config=())["problems"]
    assert (problem["code"], problem["file"], problem["line"]) == ("unlogged-image-change", "specs/runtimes.toml", 7)
    workspace.write(ROW, "models/wren.toml")
    assert workspace.run("add", "--pr", "7", config=()) == 0
    assert yaml.safe_load(workspace.read())[-1]["config-keys"] == ["owl/served", "wren"]
    report = workspace.check("--base", "HEAD", "--pr", "7", config=())
    assert (report["problems"], report["warnings"]) == ([], [])
    assert "vLLM's" in report["reminder"]


def test_a_workspace_and_master_files_do_not_mix(workspace):
    workspace.write(workspace.entry())
    assert workspace.run("check", "specs/runtimes.toml") == 2
    assert "one kind only" in workspace.err


def test_outside_a_workspace_configs_are_asked_for(bench):
    bench.write(bench.entry())
    bench.git("init")
    assert bench.run("check", config=()) == 2
    assert "--config" in bench.err


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (A, "", r"\[runtimes.usual\]: a tag can move"),
        (f'{B}"', f'{B}"\ndefault = true', "both 'usual' and 'next' are the default for rocm"),
        ("default", "defualt", "Did you mean 'default'"),
        ("format = 1", "format = 2", "Upgrade parity"),
    ],
)
def test_bad_runtimes_are_refused(workspace, old, new, words):
    workspace.swap(old, new, "specs/runtimes.toml")
    with pytest.raises(BadInput, match=words):
        read_runtimes(DiskTree(workspace.root))


def test_a_target_names_a_runtime_of_its_backend(workspace):
    runtimes = read_runtimes(DiskTree(workspace.root))
    assert runtime_for(runtimes, "cpu", None, "here") is None
    with pytest.raises(BadInput, match="Did you mean 'next'"):
        runtime_for(runtimes, "rocm", "nxt", "here")
    with pytest.raises(BadInput, match="is for rocm, not cuda"):
        runtime_for(runtimes, "cuda", "next", "here")


def test_this_checkout_has_a_default_for_rocm():
    runtimes = read_runtimes(DiskTree(Path(__file__).parents[2]))
    assert runtime_for(runtimes, "rocm", None, "here").image.startswith("lmsysorg/sglang@sha256:")
