"""A finding's whole life for each cause, with a real model, real keys and a real repository."""

import shutil

import pytest
from huggingface_hub import hf_hub_download

from parity.store.records.codec import readable
from testkit.models import PYTHIA
from testkit.project import Project
from tests.support.team import ROW, Team

FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


@pytest.fixture(scope="module")
def template(tmp_path_factory, keys):
    team = Team(Project.new(tmp_path_factory.mktemp("story")).root, keys)
    team.write(".gitignore", "weights/\n")
    (team.root / "weights").mkdir()
    for name in FILES:
        shutil.copy(hf_hub_download(PYTHIA, name), team.root / "weights")
    prompts = team.write("prompts.txt", "The capital of France is\nOnce upon a time\n")
    team.parity("add", ROW, "--model", "weights", "--prompts", prompts, "--tokens", 6, expect=0)
    team.add_signer("owner")
    team.add_signer("reviewer")
    team.commit()
    return team


class Story:
    """`spoil` makes the target fail, `dodge` gets a green run without review, and `correct` is the remedy."""

    def __init__(self, team, patch):
        self.team, self.patch = team, patch

    def before(self):
        pass

    def dodge(self):
        self.patch.undo()

    def undodge(self):
        self.spoil()

    def approved(self, revision):
        assert "second signer" in self.team.approve(revision, by="owner", expect=2)
        assert self.team.run(target="cpu")["closed"] == []
        self.team.approve(revision)


class Product(Story):
    def spoil(self):
        from transformers.models.gpt_neox import modeling_gpt_neox

        self.patch.setattr(modeling_gpt_neox, "rotate_half", lambda x: x)

    def correct(self, finding):
        self.patch.undo()
        self.team.write("rope.c", "/* rotate the halves */")


class Environment(Story):
    def spoil(self):
        from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXMLP

        def out_of_memory(self, hidden):
            raise MemoryError

        self.patch.setattr(GPTNeoXMLP, "forward", out_of_memory)

    def correct(self, finding):
        self.patch.undo()


class Artifact(Story):
    def spoil(self):
        self.team.replace("weights/config.json", "1e-05", "1e-03")

    def dodge(self):
        self.team.replace("weights/config.json", "1e-03", "1e-05")

    def correct(self, finding):
        self.team.parity("pin", ROW, expect=0)
        self.approved(self.team.propose("--finding", finding))


class Anchor(Story):
    def before(self):
        oracle = self.team.oracle(ROW)
        oracle["prompts"][0]["output"][-1] = [1, "wrong"]
        self.team.write(f"goldens/{ROW}/oracle.json", readable(oracle))

    def spoil(self):
        self.team.git("checkout", "main", "--", "goldens")

    def dodge(self):
        self.team.git("checkout", "main^", "--", "goldens")

    def correct(self, finding):
        self.approved(self.team.propose("--finding", finding))


class Contract(Story):
    def before(self):
        self.team.set_target(ROW, "cpu", attention="eager", batch_size=1)
        self.spoil()

    def spoil(self):
        self.team.set_target(ROW, "cpu", limits={"drift": 1e-12})

    def dodge(self):
        self.team.set_target(ROW, "cpu", limits={"drift": 0.01})

    def correct(self, finding):
        self.dodge()
        self.approved(self.team.revise("--finding", finding))


@pytest.mark.parametrize("kind", [Product, Artifact, Anchor, Contract, Environment])
def test_a_row_stays_failing_until_a_reviewed_diagnosis_lands(template, tmp_path, monkeypatch, kind):
    team = template.at(template.copy(tmp_path / "engine").root)
    story = kind(team, monkeypatch)
    story.before()
    team.commit()
    team.git("checkout", "-qb", "change")

    story.spoil()
    finding = team.run(target="cpu", expect=1)["finding"]
    team.commit()
    assert team.guard() == []

    story.dodge()
    green = team.run(target="cpu", expect=1)
    assert (green["verdict"], green["row_status"]) == ("pass", "failing")
    story.undodge()

    diagnosis = team.diagnose(finding, kind.__name__.lower())
    assert "second signer" in team.approve(diagnosis, by="owner", expect=2)
    team.approve(diagnosis)
    assert team.status(ROW) == "failing"

    story.correct(finding)
    assert team.run(target="cpu", expect=0)["closed"] == [finding]
    assert (team.status(ROW), team.findings(ROW)) == ("passing", [])
    team.commit()
    assert team.guard() == []
