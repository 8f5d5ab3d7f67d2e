"""mlx-lm as a command engine: python mlx_lm_engine.py MODEL_FOLDER DTYPE"""

import json
import sys

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import generate_step

model, _ = mlx_lm.load(sys.argv[1])
model.set_dtype(getattr(mx, sys.argv[2]))


def generate(prompt, top_k, eos_ids):
    ids, logprobs = [], []
    for token, step in generate_step(mx.array(prompt["ids"]), model, max_tokens=prompt["max_new_tokens"]):
        best = mx.argsort(-step)[:top_k]
        ids.append(token)
        logprobs.append(list(zip(best.tolist(), step[best].tolist(), strict=True)))
        if token in eos_ids:
            break
    return {"ids": ids, "logprobs": logprobs}


for line in sys.stdin:
    request = json.loads(line)
    outputs = [generate(prompt, request["top_k"], request["eos_ids"]) for prompt in request["prompts"]]
    print(json.dumps({"outputs": outputs, "runtime": {"version": mlx_lm.__version__}}), flush=True)
