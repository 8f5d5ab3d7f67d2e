"""Capture and judge models of Qwen3's shapes, with random bfloat16 weights, on one GPU.

    python -m benchmarks.large_models judge 32b --folder /dev/shm     capture, pass in bfloat16, fail with a fault
    python -m benchmarks.large_models limited 8b --folder /dev/shm    capture on the whole card, and again on 8 GB

Each parity command is a process of its own, and its peak is the most that torch reserved on the GPU.
The shapes `tiny` and `tiny-moe` with `--backend cpu` check this script without a GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testkit.project import CHECKOUT, Project

_COMMON = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960, "tie_word_embeddings": False}
_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_TINY = {"vocab_size": 512, "head_dim": 16, "max_position_embeddings": 64}
SHAPES = {
    "8b": ("qwen3", (36, 4096, 12288, 32, 8), {}),
    "32b": ("qwen3", (64, 5120, 25600, 64, 8), {}),
    "30b-a3b": ("qwen3_moe", (48, 2048, 6144, 32, 4), _EXPERTS),
    "tiny": ("qwen3", (2, 64, 128, 4, 2), _TINY),
    "tiny-moe": ("qwen3_moe", (2, 64, 128, 4, 2), _TINY | _EXPERTS | {"num_experts": 16, "moe_intermediate_size": 32}),
}
SMALL_CARD = 7.3e9
"""What torch may take of an 8 GB card, beside the driver's context."""
THETA = 1.3


def save_random(shape: str, folder: Path, device: str) -> None:
    """Write one shard a layer, with each expert apart as in the published checkpoints."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, sizes, rest = SHAPES[shape]
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "dtype": "bfloat16"}
    config = AutoConfig.for_model(kind, **_COMMON | dict(zip(_FIELDS, sizes, strict=True)) | rope | rest)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shards: dict[str, dict[str, torch.Size]] = {}
    for name, weight in model.named_parameters():
        shards.setdefault(".".join(name.split(".")[:3]) + ".safetensors", {})[name] = weight.shape

    def write(number: int, shard: str) -> dict[str, str]:
        generator, tensors = torch.Generator(device).manual_seed(number), {}
        for name, size in shards[shard].items():
            values = torch.randn(size, generator=generator, device=device, dtype=torch.bfloat16)
            if len(size) == 1:
                values = values * 0.1 + (1.5 if "q_norm" in name else 1)
            elif "embed_tokens" not in name:
                # These gains keep the tokens varied, and the logits about as sharp as a trained model's.
                gain = 3 if "lm_head" in name else 0.3 if "o_proj" in name or "down_proj" in name else 1
                values *= gain / size[-1] ** 0.5
            parts = {name: values.cpu()}
            if len(size) == 3:
                start, _, joined = name.rpartition(".")
                halves = joined.split("_")[:-1]
                parts = {
                    f"{start}.{expert}.{half}_proj.weight": part.clone()
                    for expert, matrix in enumerate(parts[name])
                    for half, part in zip(halves, matrix.chunk(len(halves)), strict=True)
                }
            tensors |= parts
        save_file(tensors, folder / shard, {"format": "pt"})
        return dict.fromkeys(tensors, shard)

    with ThreadPoolExecutor(8) as pool:
        index = {name: shard for part in pool.map(write, range(len(shards)), shards) for name, shard in part.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def child(mode: str, arguments: list[str]) -> int:
    """Run one parity command: `plain`, on a `small` card, or with a `faulty` RoPE theta in the target alone."""
    import torch

    from parity.cli import execute
    from parity.reference.hf import engine

    def faulty(*given, load=engine.load_model):
        from parity.reference.faults import rope_theta

        for module, name, value in rope_theta(model := load(*given), THETA).edits:
            setattr(module, name, value)
        return model

    if mode == "faulty":
        engine.load_model = faulty
    if mode == "small" and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(SMALL_CARD / torch.cuda.mem_get_info()[1])
    status = execute(arguments)
    print(f"\n{torch.cuda.max_memory_reserved()}")
    return status


def parity(project: Project, size: int, mode: str, *arguments: object, expect: int = 0) -> str:
    started = time.perf_counter()
    argv = [sys.executable, "-m", "benchmarks.large_models", "--child", mode, "-C", project.root, *arguments]
    done = subprocess.run(list(map(str, argv)), cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    print(output, file=sys.stderr)
    if done.returncode != expect:
        raise SystemExit(f"parity {arguments[0]} exited with {done.returncode}, not {expect}")
    print(
        f"{arguments[0]} ({mode}) exit {expect}, {time.perf_counter() - started:.0f} s, peak {int(peak) / 1e9:.1f} GB, "
        f"{int(peak) / size:.2f} times the checkpoint of {size / 1e9:.1f} GB",
        flush=True,
    )
    return output


def oracle_of(project: Project, row: str):
    from parity.run.measure import LoadedTarget
    from parity.store.workspace.root import Workspace
    from parity.store.workspace.rows import read_job

    oracle = LoadedTarget.load(read_job(Workspace(project.root), row, "cpu")).oracle
    print(
        f"{len(oracle.top_ids)} positions, noise {oracle.golden.noise}, {len(oracle.fingerprints.names)} fingerprints"
    )
    return oracle


def judge(project: Project, model: Path, size: int, backend: str, *flags: str) -> bool:
    parity(project, size, "plain", "add", "row", "--model", model, "--backend", backend)
    oracle_of(project, "row")
    run = ("run", "row", "--target", f"{backend}-bf16")
    parity(project, size, "plain", *run)
    parity(project, size, "faulty", *run, expect=1)
    first = json.loads(parity(project, size, "faulty", "explain", "row", "--json", *flags))["causes"][0]
    print(f"RoPE theta times {THETA} is explained as: {first['summary']}")
    return first["cause"] == "rope-theta"


def limited(project: Project, model: Path, size: int, backend: str) -> bool:
    import numpy as np

    from parity.judge.constants import FLOAT32_DRIFT
    from parity.judge.noise import drift_of

    for mode in ("plain", "small"):
        parity(project, size, mode, "add", mode, "--model", model, "--backend", backend)
    whole, small = oracle_of(project, "plain"), oracle_of(project, "small")
    same = whole.golden.prompts == small.golden.prompts and whole.fingerprints.names == small.fingerprints.names
    drift = drift_of(whole.top_logprobs - small.top_logprobs) if same else np.inf
    print(f"the same IDs and fingerprints: {same}; drift {drift:.2g} nats, where float32 allows {FLOAT32_DRIFT}")
    run = ("run", "plain", "--target", f"{backend}-bf16", "--case", "long", "--json")
    [result] = json.loads(parity(project, size, "small", *run))["results"]
    print(f"the target on the small card: {project.receipt(result['receipt'])['identity']['device']}")
    return drift <= FLOAT32_DRIFT


def main() -> int:
    if sys.argv[1:2] == ["--child"]:
        return child(sys.argv[2], sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["judge", "limited"])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--folder", help="Where the checkpoint is kept meanwhile.")
    parser.add_argument("--backend", choices=["cuda", "rocm", "cpu"], default="cuda")
    parser.add_argument("--offline", action="store_true", help="Explain from the stored fingerprints alone.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as model, tempfile.TemporaryDirectory() as scratch:
        import torch

        save_random(given.shape, Path(model), "cpu" if given.backend == "cpu" else "cuda")
        torch.cuda.empty_cache()
        size = sum(path.stat().st_size for path in Path(model).glob("*.safetensors"))
        arguments = (Project.new(scratch), Path(model), size, given.backend)
        return not (judge(*arguments, *["--offline"] * given.offline) if given.task == "judge" else limited(*arguments))


if __name__ == "__main__":
    sys.exit(main())
