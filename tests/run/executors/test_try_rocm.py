"""The script that tries every ROCm path, on a machine without the card."""

import tarfile

import pytest
import torch
import typer.main

from parity.cli import app
from scripts import try_rocm
from testkit.project import CHECKOUT


@pytest.mark.parametrize("runtime", [None, "mi355x"])
def test_every_step_is_a_command_that_parity_takes(tmp_path, runtime):
    for command in try_rocm.steps(tmp_path, "gfx950", runtime).values():
        assert all((CHECKOUT / word).exists() for word in command if word.startswith(("examples/", "specs/", "tests/")))
        found, words = typer.main.get_command(app), command[3:]
        if command[:3] == try_rocm.PARITY:
            while hasattr(found, "commands"):
                found = found.commands[words.pop(0)]
            found.make_context("parity", words)


@pytest.mark.skipif(bool(torch.version.hip), reason="needs a torch without ROCm")
def test_without_a_card_nothing_is_tried(tmp_path, capsys):
    with pytest.raises(SystemExit, match="3"):
        try_rocm.main(["--out", str(tmp_path / "trial")])
    assert "no rocm device" in capsys.readouterr().err and not (tmp_path / "trial").exists()


def test_a_failed_step_stops_no_other_and_the_packed_receipts_can_be_ingested(team, tmp_path, monkeypatch, capsys):
    def steps(out, arch, runtime):
        run = [*try_rocm.PARITY, "-C", str(team.root), "run", "tiny", "--target", "dump", "--no-record"]
        return {"broken": ["false"], "targets": [*run, "--export", str(out / "receipts")]}

    monkeypatch.setattr(try_rocm, "steps", steps)
    monkeypatch.setattr(try_rocm, "find_card", lambda: "gfx950")
    assert try_rocm.main(["--out", str(tmp_path / "trial")]) == 1
    assert (tmp_path / "trial/summary.txt").read_text().split() == ["broken", "FAILED", "targets", "ok"]
    with tarfile.open(tmp_path / "trial.tar.gz") as archive:
        archive.extractall(tmp_path / "sent", filter="data")
    assert team.parity("ingest", tmp_path / "sent/trial/receipts", "--json", expect=0).result["verdict"] == "pass"
