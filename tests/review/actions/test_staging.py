"""Proposing, showing and installing goldens."""

import json

import pytest

ANCHOR = "goldens/tiny/anchors/dump/cpu.json"
PROMPTS = "specs/prompts/tiny/prompts.jsonl"


@pytest.fixture
def loose(team):
    """A 16-bit target whose limits let it choose other tokens than the oracle's."""
    team.set_target("tiny", "dump", dtype="bfloat16", limits={"drift": 0.45})
    team.approve(team.revise())
    team.land()
    return team


def test_a_proposal_waits_until_a_second_signer_approves(loose):
    loose.dump(wrong_at=3)
    revision = loose.propose("--target", "dump")
    assert not (loose.root / ANCHOR).exists() and loose.run(expect=0)["against"] == "oracle"
    assert revision in loose.parity("status", "--json").json["waiting"]
    loose.approve(revision, by="owner", expect=2)
    loose.reject(revision)
    assert not (loose.root / ANCHOR).exists()

    loose.approve(revision)

    assert not (loose.root / "goldens/tiny/proposed").exists()
    assert loose.status("tiny", "dump") == "stale"
    assert loose.run(expect=0)["against"] == "anchor"
    loose.dump()
    assert loose.run(expect=1)["prompts"][0]["first_divergence"] == 3


def test_a_reviewer_sees_tokens_and_which_way_they_moved(loose):
    right = loose.oracle_ids("tiny")[0][3]
    loose.dump(wrong_at=3)
    wrong = json.loads(loose.read("out/ids.json"))[0][3]
    shown = loose.parity("review", first := loose.propose("--target", "dump"), expect=0).out
    assert f'old {right} "' in shown and f'new {wrong} "' in shown and "away from the oracle" in shown
    loose.approve(first)
    loose.dump()
    assert "toward the oracle" in loose.parity("review", loose.propose("--target", "dump"), expect=0).out


def test_an_anchor_is_never_borrowed_by_another_platform(loose):
    loose.dump(wrong_at=3)
    loose.approve(loose.propose("--target", "dump"))
    loose.set_target("tiny", "dump", platform="other")
    result = loose.run(expect=0)
    assert result["against"] == "oracle" and "no anchor for other: judged against the oracle alone" in result["labels"]


def test_a_proposal_that_was_edited_is_not_installed(loose):
    revision = loose.propose("--target", "dump")
    [staged] = loose.files("goldens/tiny/proposed")
    loose.replace(staged, '"tokens": 8', '"tokens": 9')
    assert "edited after it was proposed" in loose.approve(revision, expect=2)


def test_an_engine_that_fails_gives_no_anchor(team):
    team.write("out/ids.json", "[[1], [2], [3]]")
    assert "gives no anchor" in team.propose("--target", "dump", expect=1)


def test_an_unchanged_oracle_is_not_proposed(team):
    assert "nothing to propose" in team.propose(expect=2)
    assert "nothing to revise" in team.revise(expect=2)


def test_wholly_new_prompts_bring_a_new_oracle_and_drop_old_anchors(team):
    team.approve(team.propose("--target", "dump"))
    team.land()
    team.write(PROMPTS, '{"text": "The capital of Spain is"}\n')
    revision = team.propose()
    shown = team.parity("review", revision).out
    assert "+ prompt" in shown and "anchor of tiny/dump/cpu was removed" in shown
    team.approve(revision)
    assert not (team.root / ANCHOR).exists() and len(team.files("goldens/tiny")) == 2
    assert team.guard() == []
    team.run(target="cpu", expect=0)
    assert "tiny dump loses its anchor for cpu" in shown
    assert "anchor" in team.parity("status", "tiny").out
    team.dump()
    team.approve(team.propose("--target", "dump"))
    assert "anchor" not in team.parity("status", "tiny").out


def test_an_anchor_goes_on_holding_the_prompts_that_it_has(loose):
    loose.dump(wrong_at=3)
    anchored = json.loads(loose.read("out/ids.json"))[0]
    loose.approve(loose.propose("--target", "dump"))
    loose.land()
    loose.write(PROMPTS, '{"text": "A new first prompt"}\n' + loose.read(PROMPTS))
    revision = loose.propose()
    assert "holds 3 of the 4 prompts" in loose.parity("review", revision).out
    loose.approve(revision)
    loose.land()

    loose.dump()
    left = loose.run("--no-record", expect=1)
    assert left["against"] == "anchor" and left["prompts"][1]["first_divergence"] == 3
    ids = loose.oracle_ids("tiny")
    ids[1] = anchored
    loose.dump(wrong_at=5, ids=ids)
    assert loose.run(expect=0)["prompts"][0]["first_divergence"] == 5

    loose.approve(loose.propose("--target", "dump"))
    assert loose.guard() == []


@pytest.mark.parametrize("tokens", [6, 10])
def test_an_anchor_outlives_another_number_of_tokens(loose, tokens):
    loose.dump(wrong_at=4)
    loose.approve(loose.propose("--target", "dump"))
    loose.replace("models/tiny.toml", "tokens = 8", f"tokens = {tokens}")
    loose.approve(loose.propose())
    loose.dump(wrong_at=4)
    loose.run(expect=0)
    loose.dump()
    assert loose.run(expect=1)["prompts"][0]["first_divergence"] == 4


def test_a_renamed_target_is_shown_to_have_lost_its_anchor(team):
    team.approve(team.propose("--target", "dump"))
    team.land()
    team.replace("models/tiny.toml", "[targets.dump]", "[targets.renamed]")
    revision = team.revise()
    assert "tiny renamed loses its anchor for cpu" in team.parity("review", revision).out
    team.approve(revision)
    assert "anchor" in team.parity("status", "tiny").out


def test_a_product_fault_may_not_become_the_golden(team):
    finding = team.reviewed("product")
    before = team.files("goldens")
    assert "Mend the engine" in team.propose("--target", "dump", "--finding", finding, expect=2)
    assert team.files("goldens") == before


def test_a_mended_product_may_replace_its_own_anchor(loose):
    loose.dump(wrong_at=3)
    loose.approve(loose.propose("--target", "dump"))
    loose.land()
    finding = loose.reviewed("product", wrong_at=1)
    loose.dump()
    loose.approve(loose.propose("--target", "dump", "--finding", finding))
    assert loose.run(expect=0)["closed"] == [finding]
    assert loose.guard() == []
