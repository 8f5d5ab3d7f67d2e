import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from parity.cli import execute

CONFIGS = """\
owl-fp8-sglang:
  image: lmsysorg/sglang:v0.7.10-rocm800
  framework: sglang
  precision: fp8
owl-fp4-vllm:
  image: vllm/vllm-openai:v0.31.0
  framework: dynamo-vllm
wren-fp4-trt:
  image: nvcr.io#nvidia/tensorrt-llm/release:2.1.0rc4
  framework: trt
"""


@dataclass
class Bench:
    """A folder with a changelog and its configs, driven through the command line."""

    root: Path
    capsys: object
    status: int = -1
    out: str = ""
    err: str = ""

    @staticmethod
    def link(number):
        return f"https://github.com/acme/bench/pull/{number}"

    def entry(self, keys="wren-fp4-trt", text="Tune the batch size", link=7):
        listed = "".join(f"    - {key}\n" for key in keys.split())
        link = self.link(link) if isinstance(link, int) else link
        return f"- config-keys:\n{listed}  description:\n    - {json.dumps(text)}\n  pr-link: {link}\n"

    def write(self, content, name="log.yaml"):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def read(self, name="log.yaml"):
        return (self.root / name).read_bytes().decode()

    def swap(self, old, new, name="configs.yaml"):
        assert old in self.read(name)
        self.write(self.read(name).replace(old, new), name)

    def git(self, *args):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *args], cwd=self.root, check=True, capture_output=True)

    def commit(self):
        if not (self.root / ".git").exists():
            self.git("init", "-b", "main")
        self.git("add", ".")
        self.git("commit", "-m", "step")

    def run(self, command, *args, config=("--config", "configs.yaml")):
        self.status = execute(["changelog", command, "log.yaml", *config, *args])
        self.out, self.err = self.capsys.readouterr()
        return self.status

    def check(self, *args, **options):
        self.run("check", "--json", *args, **options)
        return json.loads(self.out)

    def found(self, *args, kind="problems", **options):
        return [(problem["code"], problem["line"]) for problem in self.check(*args, **options)[kind]]


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "GIT_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    made = Bench(tmp_path, capsys)
    made.write(CONFIGS, "configs.yaml")
    return made
