"""CTranslate2 as a command engine: python ctranslate2_engine.py CONVERTED_FOLDER

Convert with: ct2-transformers-converter --model MODEL --output_dir DIR --quantization float32
"""

import json
import sys
from pathlib import Path

import ctranslate2
import numpy as np

model = ctranslate2.Generator(sys.argv[1])
vocabulary = json.loads(Path(sys.argv[1], "vocabulary.json").read_bytes())


def generate(prompt, top_k, eos_ids):
    tokens, length = [vocabulary[token] for token in prompt["ids"]], prompt["max_new_tokens"]
    options = {"include_prompt_in_result": False, "return_end_token": True, "return_logits_vocab": True}
    [result] = model.generate_batch([tokens], max_length=length, end_token=eos_ids, **options)
    logits = [np.array(step, np.float64).ravel() for step in result.logits[0]]
    steps = [step - np.logaddexp.reduce(step) for step in logits]
    logprobs = [[(int(token), step[token]) for token in np.argsort(-step)[:top_k]] for step in steps]
    return {"ids": result.sequences_ids[0], "logprobs": logprobs}


for line in sys.stdin:
    request = json.loads(line)
    outputs = [generate(prompt, request["top_k"], request["eos_ids"]) for prompt in request["prompts"]]
    print(json.dumps({"outputs": outputs, "runtime": {"version": ctranslate2.__version__}}), flush=True)
