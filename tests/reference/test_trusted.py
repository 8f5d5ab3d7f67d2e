"""An oracle that is captured from one of the row's targets."""

import pytest
import torch

from parity.reference import faults, model
from parity.reference.hf import engine

LABEL = "oracle from the trusted target trusted (transformers, bfloat16), not from the float32 reference"


def plant(monkeypatch, change):
    """Change each model that a target loads."""

    def changed(*arguments, load=engine.load_model):
        change(loaded := load(*arguments))
        return loaded

    monkeypatch.setattr(engine, "load_model", changed)


def shape_dependent(loaded):
    """A GPU's kernels round differently for each shape of batch, which a small CPU model's may not."""

    def jitter(_, __, output):
        generator = torch.Generator().manual_seed(output.numel())
        return output * (1 + 2**-7 * torch.randn(output.shape, generator=generator)).to(output.dtype)

    loaded.model.layers[0].mlp.register_forward_hook(jitter)


@pytest.fixture
def row(empty, tiny_model, monkeypatch):
    monkeypatch.delattr(model, "load_model")  # the reference must never be loaded
    empty.parity("add", "big", "--model", tiny_model, "--no-oracle", "--tokens", 12, expect=0)
    empty.set_target("big", "trusted", engine="transformers", dtype="bfloat16")
    return empty


def test_a_trusted_oracle_judges_other_targets_and_every_report_says_so(row, monkeypatch):
    plant(monkeypatch, shape_dependent)
    assert "golden capture big" in row.parity("run", "big", "--target", "cpu-bf16", expect=2).err
    row.parity("golden", "capture", "big", "--from-target", "trusted", expect=0)
    row.set_target("big", "cpu-bf16", batch_size=5)
    assert LABEL in " ".join(row.parity("run", "big", "--target", "cpu-bf16", expect=0).out.split())
    assert LABEL in row.parity("status", "--json").out
    assert "no limits for float32" in row.parity("run", "big", "--target", "cpu", expect=2).err

    plant(monkeypatch, lambda loaded: [setattr(*edit) for edit in faults.rope_theta(loaded, 10).edits])
    assert LABEL in row.parity("run", "big", "--target", "cpu-bf16", "--json", expect=1).result["labels"]
    explained = row.parity("explain", "big", expect=0).out
    assert "The reference was not run" in explained


def test_a_target_without_noise_or_log_probabilities_gives_no_oracle(row, monkeypatch):
    capture = ("golden", "capture", "big", "--from-target", "trusted")
    assert "Did you mean 'trusted'" in row.parity(*capture[:-1], "trustd", expect=2).err
    plant(monkeypatch, lambda loaded: loaded.lm_head.weight.zero_())
    assert "noise in bfloat16: the target gives the same numbers" in row.parity(*capture, expect=3).err
    row.set_target("big", "trusted", logprobs=False)
    assert "with log-probabilities" in row.parity(*capture, expect=2).err
    assert not list(row.root.glob("goldens/big/*"))


def test_a_dump_on_such_a_row_is_judged_without_the_reference(row, monkeypatch):
    plant(monkeypatch, shape_dependent)
    row.parity("golden", "capture", "big", "--from-target", "trusted", expect=0)
    row.write("ids.json", str(row.oracle_ids("big")))
    row.set_target("big", "dump", engine="file", path="ids.json", dtype="bfloat16")
    assert LABEL in row.parity("run", "big", "--target", "dump", "--json", expect=0).result["labels"]
