"""A near tie in routing excuses a flip, and nothing else."""

import dataclasses
import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from parity.engines.follow import follow
from parity.judge.drift import errors_of
from parity.judge.noise import drift_of
from parity.judge.ties import reach
from parity.judge.verdict import judge
from parity.run.measure import LoadedTarget
from parity.store.records.trace import Output, Trace
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job
from testkit.architectures import save_architecture
from testkit.project import Project


def add(folder, model, *arguments):
    project = Project.new(folder)
    project.parity("add", "row", "--model", model, *arguments, expect=0)
    return lambda target: LoadedTarget.load(read_job(Workspace(project.root), "row", target))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    # The prefill of Mamba in transformers 5.12 is wrong after its first chunk, so there every prompt fits in one.
    settings = {"chunk_size": 128} if transformers.__version__.startswith("5.12.") else {}
    model = save_architecture(folder / "model", "nemotron-h", **settings)
    return add(folder / "project", model, "--case", "short")("cpu-bf16")


def decoded(loaded, plant=lambda modules: None):
    with loaded.engine() as engine:
        plant(engine.model.modules())
        return follow(engine, loaded.oracle.golden.prompts, loaded.prompts())


def codes(loaded, trace, **changes):
    judgement = judge(dataclasses.replace(loaded.oracle, **changes), loaded.target, trace)
    assert not judgement.inconclusive
    return {problem.code for problem in judgement.problems}


def with_errors(oracle, sizes):
    """Return the trace of an engine that is exact, but for errors of these sizes in nats."""
    directions = np.random.default_rng(0).normal(size=oracle.top_logprobs.shape)
    directions -= directions.mean(1, keepdims=True)
    logprobs = oracle.top_logprobs + sizes[:, None] * directions / directions.std(1, ddof=1, keepdims=True)
    order = np.argsort(-logprobs, 1)
    ids, logprobs = np.take_along_axis(oracle.top_ids, order, 1), np.take_along_axis(logprobs, order, 1)
    outputs = {at: Output(ids[span, 0].tolist(), ids[span], logprobs[span]) for at, span in enumerate(oracle.spans)}
    return Trace(list(outputs), outputs)


def taking_the_next_expert(within):
    """Return a patch under which a router swaps its last expert for the next wherever they are this close."""
    topk = torch.topk

    def other(scores, k, **named):
        if k == 2 and scores.ndim == 2:
            values, experts = topk(scores, 3)
            close = (values[:, 1] - values[:, 2] < within)[:, None]
            scores = torch.where(close, scores.scatter(1, experts[:, 1:2], -torch.inf), scores)
        return topk(scores, k, **named)

    return patch.object(torch, "topk", other)


def test_the_references_own_arithmetic_passes(mixture):
    assert not codes(mixture, decoded(mixture))


def test_a_flip_is_excused_only_at_a_tie_and_only_up_to_its_size(mixture):
    oracle = mixture.oracle
    ties, lines = oracle.ties["bfloat16"], np.arange(len(oracle.top_ids))
    assert 0.02 < (ties.chances > 0).mean() < 0.5
    tie, clear, size = lines == ties.own.argmax(), lines == reach(ties).argmin(), ties.own.max()
    assert not codes(mixture, with_errors(oracle, size * tie))
    assert "noise" in codes(mixture, with_errors(oracle, size * clear))
    assert "noise" in codes(mixture, with_errors(oracle, 20 * size * tie))


def test_an_engine_that_is_wrong_at_every_tie_and_nowhere_else_fails(mixture):
    assert "noise" in codes(mixture, with_errors(mixture.oracle, mixture.oracle.ties["bfloat16"].own))


def test_an_engine_that_stays_just_within_every_allowance_fails(mixture):
    assert codes(mixture, with_errors(mixture.oracle, 0.95 * reach(mixture.oracle.ties["bfloat16"])))


def test_unrelated_candidates_fail_however_far_a_flip_could_reach(mixture):
    oracle, ties = mixture.oracle, mixture.oracle.ties["bfloat16"]
    wide = {"bfloat16": dataclasses.replace(ties, earlier=np.full_like(ties.earlier, 20))}
    trace = with_errors(oracle, np.zeros(len(oracle.top_ids)))
    right, unlisted = trace.outputs[0], oracle.top_ids.max() + 1 + np.arange(oracle.top_ids.shape[1])
    ids = np.broadcast_to(unlisted, right.top_ids.shape)
    trace.outputs[0] = Output(ids[:, 0].tolist(), ids, right.top_logprobs)
    assert "choices" in codes(mixture, trace, ties=wide)


def test_a_router_that_breaks_close_calls_the_wrong_way_fails(mixture):
    with taking_the_next_expert(within=0.01):
        assert codes(mixture, decoded(mixture))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("norm_topk_prob", lambda value: not value),
        ("e_score_correction_bias", lambda value: value.zero_()),
        ("routed_scaling_factor", lambda value: 1.2 * value),
    ],
    ids=["renormalizing", "bias", "scale"],
)
def test_a_fault_in_routing_fails(mixture, name, change):
    def plant(modules):
        # Which module holds a setting depends on the release of transformers.
        for module in (each for each in modules if hasattr(each, name)):
            setattr(module, name, change(getattr(module, name)))

    assert codes(mixture, decoded(mixture, plant))


@pytest.fixture(scope="module")
def tied_model(tmp_path_factory):
    """A model whose first two experts always have the same score in its first layer."""
    model = save_architecture(tmp_path_factory.mktemp("tied"), "qwen3-moe", num_hidden_layers=2, num_experts=32)
    weights = load_file(path := model / "model.safetensors")
    router = weights["model.layers.0.mlp.gate.weight"]
    router[1] = router[0]
    save_file(weights, path, {"format": "pt"})
    return model


def test_a_tie_may_go_either_way_in_float32_and_widens_no_other_limit(tmp_path, tied_model):
    loaded = add(tmp_path, tied_model, "--case", "short", "--tokens", 8)("cpu")
    oracle = loaded.oracle
    with taking_the_next_expert(within=1e-9):
        trace = decoded(loaded)
    # Only the drift is excused. The exact gate still requires every ID.
    assert codes(loaded, trace) <= {"divergence"} and "drift" in codes(loaded, trace, ties={})

    # This is the oracle of a capture in which the reference's own second run flipped.
    flips = errors_of(oracle, trace.outputs).nats[None]
    flipped = {"noise": {"float32": flips}, "golden": replace(oracle.golden, noise={"float32": drift_of(flips)})}
    faulty = with_errors(oracle, np.full(len(oracle.top_ids), 0.001))
    assert "drift" in codes(loaded, faulty, **flipped) and "drift" not in codes(loaded, faulty, **flipped, ties={})


def test_a_flip_far_back_in_a_long_prompt_is_allowed_for_in_float32(tmp_path, tied_model):
    (prompts := tmp_path / "long.jsonl").write_text(json.dumps({"ids": [*range(3, 203), *[7] * 100]}))
    loaded = add(tmp_path / "project", tied_model, "--prompts", prompts, "--tokens", 4)("cpu")
    with taking_the_next_expert(within=1e-9):
        trace = decoded(loaded)
    assert not loaded.oracle.ties["float32"].chances.any()
    assert not codes(loaded, trace) and "drift" in codes(loaded, trace, ties={})
