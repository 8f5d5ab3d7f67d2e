"""A target with `quantized` on a real llama-server: its verdict, its golden, and the guard."""

import shutil

import pytest

from testkit import llama
from tests.support.team import ROW

GOLDEN = f"goldens/{ROW}/quantized/q4/golden.json"


def first_cause(project, target="q4", *flags):
    return project.parity("explain", ROW, "--target", target, "--json", *flags, expect=0).json["causes"][0]["cause"]


def serve_with(project, *flags, **fields):
    project.set_target(ROW, "q4", serve=llama.serve_command("model.gguf", *flags), **fields)


def test_the_first_run_passes_without_limits_and_reports_the_cost(served):
    result = served.first_run
    assert (result["verdict"], result["weights"]) == ("pass", "verified")
    assert "rope-theta" in [each["fault"] for each in result["would_catch"]]
    quality = result["quality"]
    assert quality["method"] == "GGUF Q4_K_M" and 0.01 < quality["kl"] < 1 and 0.4 < quality["top1"] < 1
    assert quality["tensors"][0]["stored_as"] == "Q4_K"
    assert served.status(ROW, "q4") == "passing"
    assert "top-1 agreement" in served.parity("show", result["receipt"]).out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--rope-freq-base", "13000"), "rope-theta"),
        (("--override-kv", "llama.attention.layer_norm_rms_epsilon=float:0.001"), "norm-epsilon"),
    ],
)
def test_a_fault_in_the_server_fails_and_is_named(served, flags, cause):
    serve_with(served, *flags)
    served.run(target="q4", expect=1)
    assert first_cause(served) == cause


def test_ci_is_red_until_the_golden_is_committed(served, monkeypatch):
    served.run("--allow-known", target="q4", expect=1)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    assert f"{GOLDEN} is not committed" in served.parity("run", ROW, "--target", "q4", expect=1).out
    served.commit()
    assert "::error" not in served.parity("run", ROW, "--target", "q4", expect=0).out


def test_a_server_with_another_file_fails(served, gguf_of):
    served.set_target(ROW, "q4", serve=llama.serve_command(gguf_of("Q8_0")))
    assert served.run(target="q4", expect=1)["problems"][0]["code"] == "wrong-weights"


def test_an_unfaithful_file_gets_no_golden_and_a_mended_one_closes_the_finding(served, gguf_of):
    shutil.rmtree(served.root / f"goldens/{ROW}/quantized")
    served.land()
    served.write("model.gguf", gguf_of("Q4_0", interleave=False).read_bytes())
    finding = served.run(target="q4", expect=1)["finding"]
    assert first_cause(served) == "head-mapping" and not (served.root / GOLDEN).exists()
    served.approve(served.diagnose(finding, "artifact"))
    served.write("model.gguf", gguf_of("Q4_0").read_bytes())
    served.run(target="q4", expect=0)
    assert served.status(ROW, "q4") == "passing"
    served.land()


def test_a_changed_file_never_gets_a_new_golden_without_review(served, gguf_of):
    served.land()  # the golden is free to add with its target
    before = served.files("goldens")
    served.write("model.gguf", gguf_of("Q4_0").read_bytes())
    assert served.status(ROW, "q4") == "stale"
    [problem] = served.run(target="q4", expect=1)["problems"]
    assert problem["code"] == "wrong-weights" and f"delete {GOLDEN}" in problem["message"]
    assert served.files("goldens") == before
    served.parity("forget", ROW, "--target", "q4", expect=0)
    (served.root / GOLDEN).unlink()
    assert served.guard() == ["needs-revision"]
    served.run(target="q4", expect=0)
    assert served.guard() == ["needs-revision"]
    revision = served.revise()
    assert "GGUF Q4_0" in served.parity("review", revision).out
    served.approve(revision)
    served.land()


def test_a_file_that_changes_for_the_worse_is_named_by_its_fault(served, gguf_of):
    served.write("model.gguf", gguf_of("Q4_0", rope_theta=13_000).read_bytes())
    served.run(target="q4", expect=1)
    assert first_cause(served) == "rope-theta"


def test_a_quantized_kv_cache_fails_unless_it_is_declared(served):
    flags = ("-ctk", "q4_0", "-ctv", "q4_0", "-fa", "on")
    serve_with(served, *flags)
    served.run(target="q4", expect=1)
    served.parity("forget", ROW, "--target", "q4", expect=0)
    serve_with(served, *flags, kv_cache="q4_0")
    assert "`kv_cache` changed" in served.run(target="q4", expect=2)["reason"]
    (served.root / GOLDEN).unlink()
    assert served.run(target="q4", expect=0)["quality"]["method"] == "GGUF Q4_K_M, q4_0 KV cache"


def test_mistakes_in_the_target_are_refused_before_anything_is_written(served):
    (served.root / GOLDEN).unlink()
    served.set_target(ROW, "q4", dtype="q4_k_m")
    assert "that of its activations" in served.run(target="q4", expect=2)["reason"]
    served.set_target(ROW, "q4", dtype="float16", quantized="absent.gguf")
    assert "absent.gguf do not exist" in served.run(target="q4", expect=3)["reason"]
    assert not (served.root / GOLDEN).exists()


def test_without_quantized_a_first_run_keeps_its_receipt_and_a_fault_gets_no_limits(served):
    fields = {"engine": "llama-cpp", "dtype": "q4_k_m"}
    served.set_target(ROW, "old", serve=llama.serve_command("model.gguf", "--rope-freq-base", "1000"), **fields)
    result = served.run(target="old", expect=3)
    assert "RoPE theta" in result["inconclusive"] and "limits = " not in result["inconclusive"]
    assert first_cause(served, "old") == "rope-theta"


def test_limits_that_were_set_by_hand_are_not_called_noise(served):
    serve_with(served, limits={"drift": 0.2})
    served.run(target="q4", expect=0)
    said = served.parity("run", ROW, "--target", "q4").text + served.parity("explain", ROW, "--target", "q4").text
    assert "own limits" in said and "own noise" not in said
