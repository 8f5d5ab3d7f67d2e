"""Faults planted in an engine behind the command protocol: each is caught, and named first."""

import pytest

from testkit import planted
from testkit.models import save_tiny

BOTH = [
    ("block:1:attention:1.05", "layer", "layers.1.attention", "% too high"),
    ("drop:1:mlp:-16", "layer", "layers.1.mlp", "inputs 112 to 127"),
    ("decode-path", "decode-path", None, "only after a request's first token"),
    ("kv-boundary", "kv-boundary", "blocks of 16", "a multiple of 16"),
]
FLOAT32 = [
    ("epsilon:1e-6", "norm-epsilon", None, "about 1e-06, where the model has 1e-05"),
    ("theta:0.1", "rope-theta", None, "about 1000, where the model has 10000"),
    ("head:2:3", "layer", "layers.2.attention", "head 3"),
    ("scores:1.2:0", "layer", "layers.0.attention", "in layers.0.attention alone"),
    ("integers:4", "precision", None, "4-bit"),
    ("batching", "batching", None, "right alone and wrong in a batch"),
    ("non-finite", "non-finite", "prompt 0, position 0", "NaN"),
    ("scramble:0.05", "unknown", None, "fits no known fault"),
]
BFLOAT16 = [
    ("theta:1.3", "rope-theta", None, "% too high"),
    ("scores:1.02", "attention-scale", None, "% too high"),
    ("logits:1.05", "logit-scale", None, "% too high"),
    ("gelu", "activation", None, "GELU"),
    ("bos", "prompt-tokens", None, "ID 256, is put before"),
    ("repetition:1.05", "sampler", "prompt", "repetition penalty"),
    ("integers:8", "precision", None, "8-bit"),
    ("head-mapping", "head-mapping", None, "tiled"),
    ("request-state", "request-state", None, "an earlier request changes a later one"),
]
CASES = [("float32", *each) for each in BOTH + FLOAT32] + [("bfloat16", *each) for each in BOTH + BFLOAT16]


@pytest.mark.parametrize(("dtype", "fault", "cause", "where", "words"), CASES, ids=[f"{c[0]}-{c[1]}" for c in CASES])
def test_a_fault_is_caught_and_named(bench, dtype, fault, cause, where, words):
    assert bench.plant(fault, dtype, reprompts=2)["verdict"] == "fail"
    explanation = bench.explain()
    first = explanation["causes"][0]
    assert (first["cause"], first["blame"]) == (cause, "product"), explanation
    assert (first["where"] or "").startswith(where) if where else first["where"] is None
    assert words in first["evidence"]
    assert explanation["reference_reproduces"] is True
    assert not [note for note in explanation["notes"] if note.startswith("Could not")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_engine_without_a_fault_passes_and_is_within_the_noise(bench, dtype):
    assert bench.plant(None, dtype)["verdict"] == "pass"
    explanation = bench.explain()
    assert [cause["cause"] for cause in explanation["causes"]] == ["rounding"]
    assert explanation["diagnose"] is None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("scores:1.02", "attention-scale"),
        ("batching", "batching"),
        ("request-state", "request-state"),
        ("gelu", "unknown"),
    ],
)
def test_offline_the_receipt_and_the_golden_are_all_that_is_used(bench, fault, cause):
    bench.plant(fault, reprompts=0)
    explanation = bench.explain("--offline")
    assert explanation["causes"][0]["cause"] == cause
    assert explanation["reference_reproduces"] is None and "asked again" not in str(explanation).lower()


def test_an_engine_that_computes_in_less_than_it_claims(bench):
    bench.plant(None, "bfloat16", reprompts=0)
    bench.set_target("tiny", "mine", dtype="float32")
    bench.run(target="mine", expect=1)
    first = bench.first_cause()
    assert first["cause"] == "precision" and "computes in bfloat16, and the target says float32" in first["evidence"]


def test_an_ignored_end_token(bench, tmp_path):
    soon = bench.oracle_ids("tiny")[0][3]
    model = save_tiny(
        tmp_path / "m", num_hidden_layers=3, initializer_range=0.1, rms_norm_eps=1e-5, end_ids=[256, soon]
    )
    prompts = bench.write("prompts.txt", bench.oracle("tiny")["prompts"][0]["text"])
    bench.parity("add", "ends", "--model", model, "--prompts", prompts, expect=0)
    bench.set_target("ends", "mine", engine="command", command=planted.command(model, "float32", "stopping"))
    bench.parity("run", "ends", "--target", "mine", expect=1)
    assert bench.parity("explain", "ends", "--json", expect=0).json["causes"][0]["cause"] == "stopping"


def test_float16_that_is_really_bfloat16_is_told_from_float16_with_a_fault(bench):
    bench.plant(None, "bfloat16", cases=["short"], reprompts=2)
    bench.set_target("tiny", "mine", dtype="float16")
    bench.run(target="mine", expect=1)
    assert "computes in bfloat16, and the target says float16" in bench.first_cause()["evidence"]
    bench.set_target("tiny", "mine", command=planted.command(bench.model, "bfloat16", "drop:1:mlp:-16"))
    bench.run(target="mine", expect=1)
    assert bench.first_cause()["where"] == "layers.1.mlp"
