"""How often `parity layers compare` raises a false alarm, and how often it places a fault in the right block.

    python benchmarks/hidden_states.py transformers [--seed N]   the 23 tiny architectures, run by transformers
    python benchmarks/hidden_states.py mlx [--seed N]            those of `MLX_NAMES`, run by mlx-lm
    python benchmarks/hidden_states.py smollm2                   SmolLM2-135M, run by the NumPy engine and llama.cpp

A correct engine is compared three ways: with every tensor, with its layers' outputs alone, and with their last token.
In a tiny model the fault adds noise of a fifth of their size to the matrices of one block, which is picked at random.
"""

import argparse
import json
import random
import re
import runpy
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from parity.explain.layers.entry import compare_tensors
from parity.explain.layers.files import read_rules, read_tensors
from parity.reference import architecture
from parity.reference.hf.loading import ModelFolder, quiet_transformers
from parity.reference.model import Reference
from parity.store.workspace.pins import make_pin, resolve
from parity.store.workspace.root import Workspace
from testkit import llama
from testkit.architectures import NAMES, save_architecture
from testkit.hidden_states import EXAMPLES, RecordingModel, build_llama_cpp_example, transformers_states
from testkit.models import SMOLLM2

TOKENS = 48
MLX_NAMES = ["llama3", "mistral", "gemma2", "qwen3-moe", "deepseek-v3", "falcon-h1", "phi3"]
TEXT = "On day 4 we went to the ferry landing and measured a wall of 61 paces. The key is kept under the green teapot."
COUNTS, CLOSEST = Counter(), Counter()


def judge(reference, ids, states, engine, dtype, wrong=None, rules=()):
    """Compare one engine's states, and count the result. `wrong` is the block that has a fault."""
    states = {name: torch.as_tensor(tensor) for name, tensor in states.items() if name != "input_ids"}
    layers = {name: tensor for name, tensor in states.items() if re.fullmatch(r"layers\.\d+(\.input)?|l_out-\d+", name)}
    last = {name: tensor[..., -1, :] for name, tensor in layers.items()}
    forms = {"every tensor": states} if wrong else {"every tensor": states, "layers": layers, "last token": last}
    for form, tensors in forms.items():
        result = compare_tensors(reference, engine, ids, tensors, list(rules), dtype)
        found = result.first_wrong
        outcome = "right" if (found and found.where) == wrong else "WRONG"
        if found and found.suspects[1:] and wrong in found.suspects:
            outcome = "right, among other suspects"
        COUNTS[dtype, "fault" if wrong else "correct engine", outcome] += 1
        if not wrong:
            CLOSEST[dtype] = max(CLOSEST[dtype], *(each.error / each.limit for each in result.tensors))
        if outcome != "right":
            print(f"{outcome}: {engine}, {dtype}, {form}: planted {wrong}, named {found}", flush=True)


def with_fault(reference, folder, out, seed):
    """Save a copy of a model in which one block's matrices are off, and return that block's name."""
    block = random.Random(f"{folder.name} {seed}").choice(architecture.blocks(reference.model))
    model = ModelFolder(folder, False).auto_class.from_pretrained(folder).requires_grad_(False)
    torch.manual_seed(seed)
    for weight in next(each for each in architecture.blocks(model) if each.name == block.name).module.parameters():
        weight += torch.randn_like(weight) * weight.std() / 5 if weight.ndim > 1 else 0
    model.save_pretrained(out)
    return block.name


def of_transformers(folder, dtype, ids):
    load = ModelFolder(folder, False).auto_class.from_pretrained
    for attention in ["eager"] if dtype == "float32" else ["eager", None]:  # the default is the reference's own
        yield transformers_states(load(folder, dtype=dtype, attn_implementation=attention), ids)


def of_mlx(folder, dtype, ids):
    import mlx.core as mx

    example = runpy.run_path(str(EXAMPLES / "mlx_lm_states.py"))
    config = json.loads((folder / "config.json").read_text())
    # mlx-lm reads these settings under the names that they had before transformers 5.
    rope, older = config.get("rope_parameters") or {}, {"num_experts": config.get("num_local_experts")}
    older["rope_theta"] = rope.get("rope_theta")
    older["rope_scaling"] = (
        None if rope.get("rope_type", "default") == "default" else rope | {"type": rope["rope_type"]}
    )
    model, _ = example["load_model"](folder, model_config=older | config)
    model.set_dtype(getattr(mx, dtype))
    mx.save_safetensors(str(file := folder.with_suffix(".safetensors")), example["hidden_states"](model, ids))
    yield load_file(file)


def tiny_models(scratch, engine, names, seed):
    ids = random.Random(seed).choices(range(3, 512), k=TOKENS)
    for name in names:
        folder = save_architecture(scratch / name, name, seed)
        with Reference(Workspace(scratch), make_pin(Workspace(scratch), str(folder), None, False)) as reference:
            wrong = with_fault(reference, folder, faulty := scratch / f"{name}-faulty", seed)
            for dtype in ("float32", "bfloat16"):
                try:
                    correct, broken = list(engine(folder, dtype, ids)), next(engine(faulty, dtype, ids))
                except Exception as error:  # an engine raises what it likes for a model that it does not support
                    print(f"{name}, {dtype}: the engine cannot run it ({type(error).__name__}: {str(error)[:80]!r})")
                    break
                for states in correct:
                    judge(reference, ids, states, name, dtype)
                judge(reference, ids, broken, name, dtype, wrong)


def smollm2(scratch):
    workspace = Workspace(scratch)
    pin = make_pin(workspace, SMOLLM2, None, False)
    folder = resolve(workspace, pin).paths["config.json"].parent
    faulty = shutil.copytree(folder, scratch / "faulty")
    weights = load_file(folder / "model.safetensors")
    gate, up = (f"model.layers.17.mlp.{name}_proj.weight" for name in ("gate", "up"))
    save_file(weights | {gate: weights[up], up: weights[gate]}, faulty / "model.safetensors")
    save_states, rules = build_llama_cpp_example(scratch), read_rules([str(EXAMPLES / "llama_cpp.json")])
    with Reference(workspace, pin) as reference:
        ids = reference.tokenizer(TEXT)["input_ids"]
        for dtype in ("float32", "bfloat16"):
            judge(reference, ids, RecordingModel(folder, dtype).hidden_states(ids), "NumPy", dtype)
            states = RecordingModel(folder, dtype, "head-mapping", 11).hidden_states(ids)
            judge(reference, ids, states, "NumPy", dtype, "layers.11.attention")
        for model, wrong in ((folder, None), (faulty, "layers.17.mlp")):
            saved = save_states(llama.convert(model, scratch / "model.gguf", dtype="float16"), scratch / "states", ids)
            judge(reference, ids, read_tensors([saved]), "llama.cpp", "float16", wrong, rules)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("engine", choices=["transformers", "mlx", "smollm2"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=NAMES)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers():
        if given.engine == "smollm2":
            smollm2(Path(scratch))
        else:
            engine, names = (of_mlx, MLX_NAMES) if given.engine == "mlx" else (of_transformers, NAMES)
            tiny_models(Path(scratch), engine, given.only or names, given.seed)
    for key, count in sorted(COUNTS.items()):
        print(*key, count, sep=" | ")
    for dtype, share in CLOSEST.items():
        print(f"{dtype}: a correct engine reached at most {share:.1%} of a limit")


if __name__ == "__main__":
    main()
