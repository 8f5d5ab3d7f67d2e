"""ONNX Runtime GenAI as a command engine: python onnxruntime_genai_engine.py CONVERTED_FOLDER

Convert with: python -m onnxruntime_genai.models.builder -i MODEL -o DIR -p fp32 -e cpu
"""

import json
import sys

import numpy as np
import onnxruntime_genai as og

og.disable_telemetry_events()
model = og.Model(sys.argv[1])


def generate(prompt, top_k, eos_ids):
    ids, logprobs, params = [], [], og.GeneratorParams(model)
    params.set_search_options(do_sample=False, max_length=len(prompt["ids"]) + prompt["max_new_tokens"] + 1)
    generator = og.Generator(model, params)
    generator.append_tokens(prompt["ids"])
    while len(ids) < prompt["max_new_tokens"] and not (ids and ids[-1] in eos_ids):
        logits = generator.get_logits().astype(np.float64).ravel()
        step = logits - np.logaddexp.reduce(logits)
        logprobs.append([(int(token), step[token]) for token in np.argsort(-step)[:top_k]])
        generator.generate_next_token()
        ids.append(int(generator.get_next_tokens()[0]))
    return {"ids": ids, "logprobs": logprobs}


for line in sys.stdin:
    request = json.loads(line)
    outputs = [generate(prompt, request["top_k"], request["eos_ids"]) for prompt in request["prompts"]]
    print(json.dumps({"outputs": outputs, "runtime": {"version": og.__version__}}), flush=True)
