import json
import os
import sys

import pytest

from tests.support.team import ROW

FIRST_PATH = tuple(sys.path)

# It knows the answers, so a job costs no torch. It waits while the file `hold-NAME` exists.
ENGINE = """
import json, os, sys, time
name = sys.argv[1]
answers = json.load(open("engine/answers.json"))
with open(".parity/started", "a") as log:
    print(name, file=log)
while os.path.exists(f".parity/hold-{name}"):
    time.sleep(0.05)
for line in sys.stdin:
    outputs = [{"ids": answers[str(prompt["ids"])]} for prompt in json.loads(line)["prompts"]]
    seen = {key: value for key, value in os.environ.items() if key in sys.argv[2:]}
    runtime = {"seen": seen, "container": "my own claim", "device": os.environ.get("DEVICE")}
    print(json.dumps({"outputs": outputs, "runtime": runtime}), flush=True)
"""


@pytest.fixture
def jobs(project, tmp_path, monkeypatch):
    """The row `tiny` with only the targets one, two and three, all on the command engine."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PARITY_IMAGE", raising=False)
    # Importing Ray in another test adds its bundled packages, which a job in a new process would not list.
    monkeypatch.setattr(sys, "path", list(FIRST_PATH))
    pairs = zip(project.oracle(ROW)["prompts"], project.oracle_ids(ROW), strict=True)
    project.write("engine/answers.json", json.dumps({str(prompt["prompt_ids"]): ids for prompt, ids in pairs}))
    project.write("engine/main.py", ENGINE)
    for name in ("one", "two", "three"):
        project.set_target(
            ROW, name, engine="command", logprobs=False, command=[sys.executable, "-S", "engine/main.py", name]
        )
    for name in ("cpu", "cuda", "rocm"):
        project.remove_target(ROW, name)
        project.remove_target(ROW, f"{name}-bf16")
    project.commit()
    return project


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Puts a stand-in Python program on PATH, or at a path that is given."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def install(name, source):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!{sys.executable} -S\n{source}")
        path.chmod(0o755)
        return path

    return install
