"""Product, artifact or anchor: the evidence beside the numbers, and the command itself."""

import json
import shlex
import shutil
import sys

import pytest

from parity.reference.hf import engine as in_process
from testkit import planted
from tests.support.team import ROW, TARGET

# The planted engine, with a reply that a file in the workspace can alter.
WRAPPER = """
import json, pathlib, sys
sys.path.insert(0, sys.argv[1])
from planted import Planted
settings = json.loads(pathlib.Path("engine.json").read_text())
model = Planted(sys.argv[2], "float32", settings.pop("fault", None))
penalty = settings.pop("penalty", 0)
for line in sys.stdin:
    request = json.loads(line)
    outputs = model.generate(**request)
    for prompt, output in zip(request["prompts"], outputs):
        for position, candidates in enumerate(output["logprobs"]):
            for pair in candidates:
                pair[1] -= penalty * (pair[0] in prompt["ids"] + output["ids"][:position])
    print(json.dumps({"outputs": outputs, **settings}), flush=True)
"""


def run_wrapped(bench, **settings):
    bench.write("engine.py", WRAPPER)
    bench.write("engine.json", json.dumps(settings))
    command = [sys.executable, "engine.py", planted.__file__.rpartition("/")[0], str(bench.model)]
    bench.set_target(ROW, "mine", engine="command", command=command, cases=["short"], reprompts=0)
    return bench.run(target="mine")


def names(explanation):
    return [cause["cause"] for cause in explanation["causes"]]


def test_it_ends_with_a_diagnosis_that_can_be_pasted_and_changes_nothing(bench):
    finding = bench.plant("theta:1.3", cases=["short"])["finding"]
    before = bench.files("findings", "goldens", "models", ".parity/receipts")
    text = bench.parity("explain", ROW, expect=0).out
    assert "1. rope-theta: RoPE theta is about 30% too high" in text
    assert bench.files("findings", "goldens", "models", ".parity/receipts") == before
    assert bench.status(ROW, "mine") == "failing"
    command = shlex.split(text.splitlines()[-1])
    assert command[:5] == ["parity", "diagnose", finding, "--cause", "product"]
    bench.signed(*command[1:])


def test_a_fresh_clone_explains_from_the_finding_s_receipt(bench):
    bench.plant("logits:1.05", cases=["short"])
    shutil.rmtree(bench.root / ".parity")
    assert bench.first_cause()["cause"] == "logit-scale"


def test_without_the_weights_the_fingerprints_still_speak(bench, tmp_path):
    bench.plant("logits:1.05", cases=["short"])
    explanation = bench.explain("--weights", tmp_path)
    assert names(explanation) == ["logit-scale"] and explanation["reference_reproduces"] is None
    assert any(note.startswith("Could not check the golden") for note in explanation["notes"])


def test_other_artifacts_than_at_the_last_pass_come_first(bench):
    passed = run_wrapped(bench, artifacts={"model.gguf": "a" * 64})
    run_wrapped(bench, artifacts={"model.gguf": "b" * 64}, fault="theta:1.3")
    explanation = bench.explain()
    assert names(explanation) == ["artifact", "rope-theta"] and explanation["last_pass"] == passed["receipt"]
    assert "aaaaaaaaaaaa -> bbbbbbbbbbbb" in explanation["causes"][0]["evidence"]
    assert "--cause artifact" in explanation["diagnose"]


def test_files_that_are_not_the_pinned_ones(bench):
    run_wrapped(bench, artifacts={"model.safetensors": "c" * 64})
    assert (bench.first_cause()["cause"], bench.first_cause()["blame"]) == ("artifact", "artifact")


def test_a_changed_runtime_is_a_suspect_below_any_fault_that_shows(bench):
    run_wrapped(bench, runtime={"blas": "1.0"})
    run_wrapped(bench, runtime={"blas": "2.0"}, fault="logits:1.05")
    assert names(bench.explain("--offline")) == ["logit-scale", "runtime"]
    run_wrapped(bench, runtime={"blas": "2.0"}, fault="scramble:0.05")
    first = bench.first_cause("--offline")
    assert first["cause"] == "runtime" and "blas: 1.0 -> 2.0" in first["evidence"]


def test_a_failure_is_still_explained_after_a_later_pass(bench):
    failed = run_wrapped(bench, fault="logits:1.05")
    passed = run_wrapped(bench)
    explanation = bench.explain("--offline")
    assert explanation["receipt"] == failed["receipt"] and "has passed since" in str(explanation["notes"])
    assert names(bench.explain("--offline", "--receipt", passed["receipt"][:8])) == ["rounding"]


def test_a_penalty_within_the_log_probabilities(bench):
    run_wrapped(bench, penalty=0.002)
    assert "repetition penalty is applied to the log-probabilities" in str(bench.explain("--offline")["causes"])


def test_a_crash_is_not_guessed_at(bench):
    bench.set_target(ROW, "mine", engine="command", command=[sys.executable, "-c", "exit(7)"], cases=["short"])
    bench.run(target="mine", expect=1)
    explanation = bench.explain()
    assert names(explanation) == ["unknown"] and "crash" in explanation["causes"][0]["evidence"]


def test_an_edited_oracle_is_blamed_on_the_anchor(bench):
    golden = bench.oracle(ROW)
    golden["prompts"][1]["output"][-1][0] ^= 1
    bench.write(f"goldens/{ROW}/oracle.json", json.dumps(golden))
    bench.run("--case", "short", target="cpu", expect=1)
    first = bench.first_cause("--offline", target="cpu")
    assert (first["blame"], first["where"]) == ("anchor", f"goldens/{ROW}/oracle.json")
    assert "prompt 1, position 15" in first["evidence"]


@pytest.mark.parametrize(("torch", "cause", "blame"), [(None, "artifact", "anchor"), ("1.0", "runtime", "environment")])
def test_a_golden_that_the_reference_does_not_give(bench, torch, cause, blame):
    golden = bench.oracle(ROW)
    golden["prompts"][16]["prompt_ids"][-1] ^= 1
    golden["made_with"] |= {"torch": torch} if torch else {}
    bench.write(f"goldens/{ROW}/oracle.json", json.dumps(golden))
    bench.run("--case", golden["prompts"][16]["case"], target="cpu", expect=1)
    explanation = bench.explain(target="cpu")
    assert explanation["reference_reproduces"] is False
    assert (explanation["causes"][0]["cause"], explanation["causes"][0]["blame"]) == (cause, blame)


def test_prompt_ids_that_the_tokenizer_does_not_give(bench):
    golden = bench.oracle(ROW)
    golden["prompts"][0]["prompt_ids"][-1] ^= 1
    bench.write(f"goldens/{ROW}/oracle.json", json.dumps(golden))
    bench.run("--case", "short", target="cpu", expect=1)
    first = bench.first_cause(target="cpu")
    assert (first["cause"], first["blame"]) == ("prompt-tokens", "anchor")


def test_a_wrong_token_in_a_dump_is_unknown(team):
    team.fail()
    [cause] = team.parity("explain", ROW, "--target", TARGET, "--json", expect=0).json["causes"]
    assert cause["cause"] == "unknown" and "no log-probabilities" in cause["evidence"]


def test_an_anchor_that_is_left_within_the_noise_is_rounding(bench):
    # The engine's choices change between near-ties, as they do with another kernel, and nothing else does.
    bench.plant(None, "bfloat16", cases=["short"])
    bench.commit("Add a target")
    bench.approve(bench.propose("--target", "mine"))
    assert bench.run(target="mine", expect=0)["against"] == "anchor"
    bench.set_target(ROW, "mine", command=planted.command(bench.model, "float32"))
    bench.run(target="mine", expect=1)
    explanation = bench.explain()
    assert names(explanation)[0] == "rounding" and "--cause anchor" in explanation["diagnose"]
    assert "leaves the anchor" in explanation["causes"][0]["evidence"]

    [path] = bench.files(f"goldens/{ROW}/anchors")
    anchor = json.loads(bench.read(path))
    anchor["prompts"][0]["output"][-1][0] ^= 1
    bench.write(path, json.dumps(anchor))
    bench.run(target="mine", expect=1)
    assert bench.first_cause("--offline")["summary"] == "the anchor differs by more than rounding"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_block_by_block_finds_a_fault_that_has_no_name(bench, monkeypatch, dtype):
    """The fault is in the kernel of the target's eager attention, and so not in the reference."""
    load = in_process.load_model

    def with_a_bad_kernel(weights, dtype, attention, trust):
        model = load(weights, dtype, attention, trust)
        if attention == "eager":
            model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, out: out + 0.2 * out.roll(1, -1))
        return model

    bench.set_target(ROW, "mine", engine="transformers", dtype=dtype, attention="eager", cases=["short"])
    bench.run(target="mine", expect=0)
    monkeypatch.setattr(in_process, "load_model", with_a_bad_kernel)
    bench.run(target="mine", expect=1)
    first = bench.first_cause()
    assert (first["cause"], first["where"]) == ("layer", "layers.1.mlp") and "no other is" in first["evidence"]


def test_what_cannot_be_explained_says_what_to_do(bench):
    assert "has no run to explain" in bench.parity("explain", ROW, "--target", "cpu", expect=2).err
    assert "Did you mean 'cpu'" in bench.parity("explain", ROW, "--target", "cpuu", expect=2).err
    assert "Name one with --target" in bench.parity("explain", ROW, expect=2).err
    receipt = bench.run("--case", "isolation", target="cpu")["receipt"]
    assert "not of tiny cuda" in bench.parity("explain", ROW, "--target", "cuda", "--receipt", receipt, expect=2).err
    bench.write(f"goldens/{ROW}/oracle.json", json.dumps(bench.oracle(ROW) | {"made_with": {}}))
    assert "the oracle has changed" in bench.parity("explain", ROW, "--target", "cpu", expect=2).err
