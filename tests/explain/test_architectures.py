"""Faults that only some architectures can have, planted in an engine that decodes with a real cache."""

import dataclasses
import json

import pytest

from benchmarks.fault_runs import add_row, receipt_of, subject_for
from parity.engines.built_in import BUILT_IN
from parity.explain.causes import Explanation
from parity.explain.explainer import Runners, find_causes
from parity.explain.recorded_run import RecordedRun
from parity.explain.simulation import search
from parity.reference import fingerprints
from parity.store.records.target_table import make_target
from testkit import ported_engine
from testkit.architectures import save_architecture

LOCAL = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {"gemma3": LOCAL, "gpt-oss": LOCAL}


def prompts(longest):
    """Short prompts, longer ones, and then some that share their blocks of 16.

    With `longest`, the short prompts are followed only by one of that many tokens.
    """
    text = [3 + (at * at * 7 + at * 13) % 500 for at in range(400)]
    first, second, rest = text[200:216], text[220:236], text[240:258]
    alone = [text[start : start + length] for start, length in enumerate((4, 5, 6, 7, 8, 9, 30, 52))]
    shared = [first + rest, second + text[260:278], second + rest]
    if longest:
        alone, shared = [*alone[:6], text[:longest]], []
    return "".join(json.dumps({"ids": ids, "batch": f"alone-{at}"}) + "\n" for at, ids in enumerate(alone + shared))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    top = tmp_path_factory.mktemp("architectures")

    def explained(model, fault, dtype="float32", computes_in=None, engine=True, reprompts=1, longest=None, tokens=5):
        folder, weights = top / f"{model}-{longest}", top / f"{model}-{longest}-weights"
        if not folder.exists():
            (top / "prompts.jsonl").write_text(prompts(longest))
            save_architecture(weights, model, num_hidden_layers=2, **SETTINGS.get(model, {}))
            add_row(folder, "tiny", "--model", weights, "--prompts", top / "prompts.jsonl", "--tokens", tokens)
        options = {"folder": str(weights), "fault": fault, "dtype": computes_in or dtype}
        subject = subject_for(
            folder, "tiny", "mine", make_target("ported", "cpu", dtype, options=options, reprompts=reprompts)
        )
        receipt = receipt_of(subject)
        assert receipt.verdict != "pass"
        result = Explanation("tiny", "mine", "", receipt.verdict)
        runners = Runners(subject.reference(), subject.engine if engine else None)
        find_causes(RecordedRun.of(subject.oracle, subject.target, receipt), runners, result)
        assert not [note for note in result.notes if note.startswith("Could not")]
        return dataclasses.replace(result, causes=result.causes[:1])

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BUILT_IN, "ported", ported_engine.ENTRY["ported"])
        yield explained


@pytest.mark.parametrize(
    ("model", "fault", "dtype", "cause", "words"),
    [
        ("gemma3", "window-plus-one", "float32", "sliding-window", "one token too long"),
        ("gemma3", "decode-no-window", "bfloat16", "sliding-window", "ignored in decoding"),
        ("gemma3", "qk-norm-after-rope", "float32", "qk-norm", "after RoPE"),
        ("deepseek-v3", "yarn-no-mscale", "float32", "rope-scaling", "mscale"),
        ("deepseek-v3", "moe-no-renorm", "bfloat16", "moe-routing", "not renormalized"),
        ("gpt-oss", "tensor:sinks:all:-1000", "float32", "attention-sinks", "ignored"),
        ("gemma3", "setting:final_logit_softcapping:30.0", "float32", "soft-cap", "this model has none"),
        ("llama3", "untied-head", "bfloat16", "weights", "output head"),
        ("llama3", "prefix-key-parent", "float32", "prefix-cache", ""),
        ("llama3", "fp8-no-scale", "float32", "precision", "E4M3 with no scale"),
        ("llama3", "transposed:layers.1.self_attn.o_proj.weight", "float32", "weights", "o_proj.weight is transposed"),
    ],
)
def test_a_fault_is_named(planted, model, fault, dtype, cause, words):
    [first] = planted(model, fault, dtype).causes
    assert first.cause == cause and words in first.summary, first


def test_a_fault_that_shows_at_only_a_few_positions_is_named(planted):
    [first] = planted("gemma3", "window-plus-one", "bfloat16", reprompts=4, longest=11, tokens=16).causes
    assert first.cause == "sliding-window" and "one token too long" in first.summary


def test_two_faults_at_once_are_unknown_although_one_accounts_for_most(planted):
    [first] = planted("llama3", "rope:rope_theta:5e3+tensor:layers.1.mlp.up_proj.weight:times:1.03").causes
    assert first.cause == "unknown" and "The nearest fault is that RoPE theta" in first.evidence


def test_the_length_at_which_a_fault_begins_is_bisected_for(planted):
    [first] = planted("llama3", "chunks:43:positions").causes
    assert (first.cause, first.where) == ("chunked-prefill", "beyond 43 tokens")
    assert "right at a length of 43 tokens" in first.evidence and "positions begin at 0" in first.summary
    [first] = planted("llama3", "chunks:43:positions", engine=False).causes
    assert (first.cause, first.where) == ("unknown", "from a length between 39 and 52 tokens")


def test_a_wrong_constant_shows_through_weights_of_unmeasured_precision(planted):
    [first] = planted("llama3", "integers:6+rope:rope_theta:5e3", "q6_k", "float32", reprompts=4).causes
    assert first.cause == "rope-theta" and "6-bit weights" in first.evidence


def test_the_search_stops_at_its_bound_and_says_so(planted, monkeypatch):
    monkeypatch.setattr(search, "_CPU_WORK", 1)
    result = planted("llama3", "transposed:layers.1.self_attn.o_proj.weight")
    assert result.causes[0].cause == "unknown" and any("reached its bound" in note for note in result.notes)


def test_a_fingerprint_that_is_slight_in_short_prompts_is_tried_on_the_long_one(planted, monkeypatch):
    # As with a real model, no fingerprint covers the long prompt, and the search can afford few passes over it.
    monkeypatch.setattr(fingerprints, "_MOST_TOKENS", 350)
    monkeypatch.setattr(search, "_MOST_TOKENS", 0)
    monkeypatch.setattr(search, "_FEWEST_PASSES", 2)
    first = planted("mistral", "rope:rope_theta:10700", "bfloat16", longest=400, tokens=40).causes[0]
    assert first.cause == "rope-theta"
