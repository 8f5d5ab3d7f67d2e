"""The transformers engine on a real GPU, against goldens that were captured on a CPU."""

import pytest
import torch

from testkit.models import ARCHITECTURES, save_tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")
GPU = "rocm" if torch.version.hip else "cuda"


def run(project, row, expect):
    result = project.parity("run", row, "--backend", GPU, "--no-record", "--json", expect=expect).result
    print(project.parity("show", result["receipt"]).out.split("\ncreated")[0])
    return result, project.receipt(result["receipt"])["identity"]


@pytest.mark.parametrize("row", ["pythia", "qwen3-seeded"])
def test_a_shipped_row_passes_through_a_graph(shipped, row):
    _, identity = run(shipped, row, expect=0)
    assert (identity["device"]["type"], identity["runtime"]["path"], identity["runtime"]["tf32"]) == (
        GPU,
        "graph",
        False,
    )


@pytest.mark.skipif(GPU == "rocm", reason="not every AMD card has TF32")
@pytest.mark.parametrize("row", ["pythia", "qwen3-seeded"])
def test_tf32_fails_a_float32_target(shipped, row):
    shipped.set_target(row, GPU, tf32=True)
    result, identity = run(shipped, row, expect=1)
    assert identity["runtime"]["tf32"] and "drift" in {problem["code"] for problem in result["problems"]}


@pytest.mark.parametrize(
    ("architecture", "config", "settings", "path"),
    [
        *[(architecture, {}, {}, "graph") for architecture in ARCHITECTURES],
        ("llama", {}, {"attention": "eager"}, "graph"),
        ("llama", {}, {"graph": False}, "loop"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}, {}, "loop"),
    ],
)
def test_each_architecture_passes_by_the_path_that_it_allows(empty, tmp_path, architecture, config, settings, path):
    prompts = empty.write("prompts.txt", "The capital of France is\na\n")
    folder = save_tiny(tmp_path / "model", architecture, **config)
    empty.parity("add", "tiny", "--model", folder, "--prompts", prompts, "--tokens", 20, expect=0)
    empty.set_target("tiny", GPU, **settings)
    assert run(empty, "tiny", expect=0)[1]["runtime"]["path"] == path


def test_a_model_that_cannot_be_captured_takes_the_loop_and_says_so(project, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x) + 0 * x.sum().item())
    runtime = run(project, "tiny", expect=0)[1]["runtime"]
    assert runtime["path"] == "loop" and "capture failed" in runtime["no_graph"]
    assert torch.randn(8, device="cuda").any()


@pytest.mark.parametrize("row", ["pythia", "qwen3-seeded"])
def test_a_shipped_row_passes_in_bfloat16(shipped, row):
    print(shipped.parity("run", row, "--target", f"{GPU}-bf16", "--no-record", expect=0).out)
