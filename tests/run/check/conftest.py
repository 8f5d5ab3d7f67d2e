"""A user in an empty folder, with a cache of their own."""

import shlex

import pytest
from huggingface_hub.constants import HF_HOME

from testkit import faulty_engine
from testkit.project import Project

PROMPTS = "The capital of France is\nOne, two,\n  indented \nWater boils at\n"


class User(Project):
    def __init__(self, root, model, prompts):
        super().__init__(root)
        self.model, self.prompts = model, prompts

    def arguments(self, *options):
        return [
            "check",
            "--model",
            self.model,
            "--prompts",
            self.prompts,
            "--tokens",
            16,
            "--stages",
            "model",
            *options,
        ]

    def check(self, *options, expect):
        return self.parity(*self.arguments(*options), expect=expect)

    def result(self, *options, expect):
        return self.check(*options, "--json", expect=expect).result

    def refusal(self, *options, expect):
        """Return the one message of a check that could not be made."""
        done = self.check(*options, expect=expect)
        [message] = [line for line in done.err.splitlines() if line.startswith("parity: ")]
        assert done.out == "" and done.err.endswith(message + "\n")
        return message

    def command(self, fault=None, dtype="float32", model=None):
        return "--command", shlex.join(faulty_engine.command(model or self.model, fault, dtype)), "--dtype", dtype


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def user(tmp_path, tiny_model, shared_cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(shared_cache))
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.delenv("PARITY_API_KEY", raising=False)
    (tmp_path / "prompts.txt").write_text(PROMPTS)
    (tmp_path / "folder").mkdir()
    return User(tmp_path / "folder", tiny_model, tmp_path / "prompts.txt")
