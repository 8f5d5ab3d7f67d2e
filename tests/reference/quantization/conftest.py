"""A tiny Llama as GGUF files from llama-quantize, and a project with its row."""

from functools import cache

import pytest

from testkit import llama
from testkit.project import Project
from tests.support.team import ROW, Team

PROMPTS = "".join(f"{number}: {word * (number % 3 + 1)}\n" for number, word in enumerate(["one ", "Two, ", "3 x "] * 3))


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return llama.save_tiny_for_gguf(tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="session")
def gguf_of(original, tmp_path_factory):
    """Gives the model in a type, with the faults that `llama.convert` can plant."""

    @cache
    def make(kind, **faults):
        folder = tmp_path_factory.mktemp("gguf")
        plain = llama.convert(original, folder / "plain.gguf", **faults)
        return llama.quantize(plain, folder / "model.gguf", kind)

    return make


@pytest.fixture(scope="session")
def served_template(original, gguf_of, keys, tmp_path_factory):
    team = Team(Project.new(tmp_path_factory.mktemp("template") / "served").root, keys)
    prompts = team.write("../prompts.txt", PROMPTS)
    team.parity("add", ROW, "--model", original, "--prompts", prompts, "--tokens", 24, expect=0)
    team.add_signer("owner")
    team.add_signer("reviewer")
    team.write(".gitignore", "*.gguf\n")
    team.commit("Add a row")
    team.git("checkout", "-q", "-b", "change")
    team.write("model.gguf", gguf_of("Q4_K_M").read_bytes())
    serve = llama.serve_command("model.gguf")
    team.set_target(ROW, "q4", engine="llama-cpp", dtype="float16", quantized="model.gguf", serve=serve)
    return team, team.run(target="q4")


@pytest.fixture
def served(served_template, tmp_path):
    """A project whose target `q4` serves model.gguf. It has run once, and nothing of it is committed yet."""
    team, first_run = served_template
    copy = team.at(team.copy(tmp_path / "served").root)
    copy.first_run = first_run
    return copy
