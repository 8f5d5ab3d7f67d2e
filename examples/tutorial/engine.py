"""pythia in NumPy, with one bug for the tutorial to find. Usage: python engine.py MODEL_FOLDER"""

import json
import math
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

folder = Path(sys.argv[1])
config = json.loads((folder / "config.json").read_text())
weights = {name: tensor.astype(np.float32) for name, tensor in load_file(folder / "model.safetensors").items()}

HEADS = config["num_attention_heads"]
HEAD_SIZE = config["hidden_size"] // HEADS
ROTATED = int(HEAD_SIZE * config["rotary_pct"])
ROPE_THETA = 20000


def linear(x, name):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def norm(x, name):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2)))


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def rope(x):
    frequencies = ROPE_THETA ** (-np.arange(0, ROTATED, 2) / ROTATED)
    angles = np.outer(np.arange(x.shape[1]), frequencies).astype(np.float32)
    first, second, rest = np.split(x, [ROTATED // 2, ROTATED], -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def attention(x, name):
    heads = linear(x, f"{name}.query_key_value").reshape(len(x), HEADS, -1).swapaxes(0, 1)
    query, key, value = np.split(heads, 3, -1)
    scores = rope(query) @ rope(key).swapaxes(1, 2) / math.sqrt(HEAD_SIZE)
    scores = np.where(np.tri(len(x), dtype=bool), scores, -np.inf)
    return linear((np.exp(log_softmax(scores)) @ value).swapaxes(0, 1).reshape(x.shape), f"{name}.dense")


def mlp(x, name):
    return linear(gelu(linear(x, f"{name}.dense_h_to_4h")), f"{name}.dense_4h_to_h")


def next_logprobs(ids):
    x = weights["gpt_neox.embed_in.weight"][ids]
    for number in range(config["num_hidden_layers"]):
        layer = f"gpt_neox.layers.{number}"
        attended = attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.attention")
        x = x + attended + mlp(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    return log_softmax(weights["embed_out.weight"] @ norm(x[-1], "gpt_neox.final_layer_norm"))


def generate(prompt, top_k, eos_ids):
    ids, logprobs = [], []
    while len(ids) < prompt["max_new_tokens"]:
        scores = next_logprobs(prompt["ids"] + ids)
        best = np.argsort(-scores)[:top_k].tolist()
        ids.append(best[0])
        logprobs.append([(token, float(scores[token])) for token in best])
        if ids[-1] in eos_ids:
            break
    return {"ids": ids, "logprobs": logprobs}


for line in sys.stdin:
    request = json.loads(line)
    outputs = [generate(prompt, request["top_k"], request["eos_ids"]) for prompt in request["prompts"]]
    print(json.dumps({"outputs": outputs}), flush=True)
