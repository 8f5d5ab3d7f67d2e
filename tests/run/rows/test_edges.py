"""The cases that follow a model's config, and the faults that each must catch."""

import json

import pytest
from transformers import AutoConfig

from parity.engines.follow import follow
from parity.judge.verdict import judge
from parity.reference.edges import edges_of
from parity.run.measure import LoadedTarget
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job
from testkit.architectures import config_of, save_architecture
from testkit.models import save_tiny

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


def add(project, model, *arguments):
    return project.parity("add", "row", "--model", model, *arguments, expect=0)


def failed_cases(project, target, plant=lambda model: None):
    """Run a target with a fault planted in its loaded model."""
    loaded = LoadedTarget.load(read_job(Workspace(project.root), "row", target))
    with loaded.engine() as engine:
        plant(engine.model)
        trace = follow(engine, loaded.oracle.golden.prompts, loaded.prompts())
    judgement = judge(loaded.oracle, loaded.target, trace)
    assert not judgement.inconclusive
    return {problem.case for problem in judgement.problems}


def prompts_of(project, case):
    return [json.loads(line) for line in project.read(f"specs/prompts/row/{case}.jsonl").splitlines()]


@pytest.mark.parametrize(
    ("name", "changes", "cases"),
    [
        ("llama3", {}, ["rope-scaling-8192"]),
        ("mistral", {}, ["sliding-window-4096"]),
        ("mistral", {"max_position_embeddings": 4096}, []),
        ("gemma3", {"layer_types": ["full_attention"] * 4}, []),
        ("gemma4-vl", {}, ["sliding-window-512"]),
        ("gpt-oss", {}, ["sliding-window-128", "rope-scaling-4096"]),
        ("llama4", {}, ["attention-chunk-8192", "attention-temperature-8192"]),
        ("phi3", {}, ["rope-switch-4096"]),
        ("qwen3-moe", {}, []),
        ("qwen3-next", {}, ["state-chunk-64"]),
        ("nemotron-h", {}, ["state-chunk-32"]),
    ],
)
def test_edges_are_read_from_the_config(tmp_path, name, changes, cases):
    (tmp_path / "config.json").write_text(json.dumps(config_of(name, **changes)))
    assert [edge.case for edge in edges_of(AutoConfig.from_pretrained(tmp_path))] == cases


def test_a_window_that_is_off_by_one_fails_even_in_bfloat16(empty, tmp_path):
    add(empty, save_architecture(tmp_path / "model", "gemma3"), "--case", "sliding-window-512")
    assert not failed_cases(empty, "cpu-bf16")
    for window in (511, 513):
        assert failed_cases(empty, "cpu-bf16", lambda model, to=window: setattr(model.config, "sliding_window", to))


def test_positions_that_are_rounded_past_2048_fail_even_in_bfloat16(empty, tmp_path):
    def round_positions(model):
        rope = model.model.rotary_emb
        rope.forward = lambda states, position_ids, exact=rope.forward: exact(states, position_ids.half().float())

    add(empty, save_architecture(tmp_path / "model", "llama3"), "--case", "long-batch")
    assert [(len(each["ids"]), each.get("batch")) for each in prompts_of(empty, "long-batch")] == [
        (2100, None),
        (21, None),
    ]
    assert not failed_cases(empty, "cpu-bf16")
    assert failed_cases(empty, "cpu-bf16", round_positions)


def test_a_cached_block_comes_again_after_another_prefix(empty, tmp_path):
    add(empty, save_tiny(tmp_path / "model", max_position_embeddings=256), "--no-oracle")
    first, second, third, fourth = (each["ids"] for each in prompts_of(empty, "prefix-cache"))
    assert third[:64] == second[:64] != first[:64] and third[64:128] == first[64:128] != second[64:128]
    assert fourth[:64] == first[:64] and fourth[128:192] == first[64:128]
    assert all(each["batch"].startswith("shared-prefix") for each in prompts_of(empty, "prefix-cache"))


def test_no_prompt_or_batch_straddles_a_switch_of_rope_factors(empty, tmp_path):
    rope = {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64, "max_position_embeddings": 256}
    add(empty, save_architecture(tmp_path / "model", "phi3", **rope), "--tokens", 2)
    assert [len(each["ids"]) for each in prompts_of(empty, "rope-switch-64")] == [52, 65]
    assert [len(each["ids"]) for each in prompts_of(empty, "kv-boundary")] == [10, 16, 26, 122]
    assert empty.oracle("row")["noise"]["float32"] < 1e-4
    assert not failed_cases(empty, "cpu")


def test_an_edge_beyond_the_bound_is_named_until_the_bound_is_raised(empty, tmp_path):
    model = save_architecture(tmp_path / "model", "mistral", sliding_window=32768, max_position_embeddings=131072)
    advice = "no prompt reaches the sliding window of 32,768 tokens. To test it: parity cases row --adopt --max-length"
    assert f"{advice} 33280" in add(empty, model, "--no-oracle").err
    found = empty.parity("cases", "row", "--json", expect=0).json
    assert found["edges"] == [{"kind": "sliding-window", "length": 32768, "cases": []}] and not found["missing"]
    assert max(found["lengths"].values()) == 2111
    longer = [f"prefill-chunk-{size}" for size in (4096, 8192, 16384)] + ["sliding-window-32768"]
    assert empty.parity("cases", "row", "--max-length", 33280, "--json", expect=0).json["missing"] == longer


def test_a_row_adopts_a_case_through_review_and_keeps_its_other_outputs(team, tmp_path):
    model = save_architecture(tmp_path / "model", "mistral", sliding_window=48, num_hidden_layers=2)
    add(team, model, "--case", "short", "--tokens", 3)
    team.commit("Add a row")
    before, label = team.oracle_ids("row"), "no prompt reaches the sliding window of 48 tokens"
    assert label in team.parity("run", "row", "--target", "cpu", expect=0).out
    assert label in team.parity("status", "row").out
    assert "NOT reached: the sliding window of 48 tokens" in team.parity("cases", "row", expect=0).out

    adopted = team.parity("cases", "row", "--adopt", "--case", "sliding-window-48", expect=0).out
    assert "reached: the sliding window of 48 tokens, by sliding-window-48" in adopted and "NOT" not in adopted
    team.parity("run", "row", "--target", "cpu", expect=2)
    proposal = (
        "golden",
        "propose",
        "row",
        "--reason",
        "Cross the window",
        "--base",
        "HEAD",
        "--key",
        team.keys["owner"],
    )
    revision = team.parity(*proposal, "--json", expect=0).json["id"]
    team.parity("review", revision, "--approve", "--key", team.keys["reviewer"], expect=0)
    assert team.oracle_ids("row")[: len(before)] == before
    assert label not in team.parity("run", "row", "--target", "cpu", expect=0).out

    team.set_target("row", "small", engine="transformers", cases=["short"])
    assert label in team.parity("run", "row", "--target", "small").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cases", "tiny", "--adopt", "--case", "long"), "long"),
        (("cases", "tiny", "--adopt", "--case", "prompts"), "already has a case named prompts"),
        (("cases", "tiny", "--case", "short"), "needs --adopt"),
        (("add", "other", "--model", "m", "--prompts", "p.txt", "--max-length", 64), "do not go with --prompts"),
    ],
)
def test_a_wrong_choice_of_cases_is_refused_and_changes_nothing(project, arguments, message):
    before = project.files("models", "specs")
    assert message in project.parity(*arguments, expect=2).err
    assert project.files("models", "specs") == before
