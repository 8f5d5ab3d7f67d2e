"""A complete command engine: python engine.py MODEL_FOLDER"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, DynamicCache

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)


@torch.inference_mode()
def generate(prompt, top_k, eos_ids):
    ids, logprobs = [], []
    feed, cache = prompt["ids"], DynamicCache()
    while len(ids) < prompt["max_new_tokens"]:
        logits = model(torch.tensor([feed]), past_key_values=cache, logits_to_keep=1).logits[0, -1]
        best = logits.double().log_softmax(-1).topk(top_k)
        ids.append(int(logits.argmax()))
        logprobs.append(list(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
        if ids[-1] in eos_ids:
            break
        feed = ids[-1:]
    return {"ids": ids, "logprobs": logprobs}


for line in sys.stdin:
    request = json.loads(line)
    outputs = [generate(prompt, request["top_k"], request["eos_ids"]) for prompt in request["prompts"]]
    print(json.dumps({"outputs": outputs, "runtime": {"torch": torch.__version__}}), flush=True)
