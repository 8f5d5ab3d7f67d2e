"""A tiny chat model, and a user in an empty folder who has a cache of their own."""

import subprocess
import sys

import pytest
from huggingface_hub.constants import HF_HOME

from testkit.project import Project


class ChatUser(Project):
    def __init__(self, root, model):
        super().__init__(root)
        self.model = model

    def on(self, server, command, *options, expect):
        """Run `check` or `soak` with a fixed seed."""
        known = ("--model", self.model, "--url", server.url, "--dtype", "float32", "--seed", 1)
        return self.parity(command, *known, *options, expect=expect)

    def script_status(self, name, *arguments):
        """Run a reproducer without any installed package."""
        return subprocess.run([sys.executable, "-IS", self.root / name, *arguments], capture_output=True).returncode


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    from testkit.chat_server import save_tiny_chat  # it imports torch

    return save_tiny_chat(tmp_path_factory.mktemp("tiny-chat"))


@pytest.fixture
def chat_user(tmp_path, chat_model, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(chat_model.parent / "chat-cache"))
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.delenv("PARITY_API_KEY", raising=False)
    (tmp_path / "folder").mkdir()
    return ChatUser(tmp_path / "folder", chat_model)


def causes_of(result):
    return [each["cause"] for each in result["causes"]]
