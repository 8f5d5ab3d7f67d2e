"""An engine that gives only IDs: transformers' own `generate`, with faults planted in its config or its weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from parity.reference.accumulation import Float32Accumulation

FAULTS = ("theta", "epsilon", "head", "float8", "repetition")


@torch.inference_mode()
def generate(model_name, prompts, tokens, fault=None, dtype="bfloat16", attention="sdpa", batch_size=128):
    """Return the greedy IDs for each prompt's IDs. Only Llama-like models take a fault."""
    config = AutoConfig.from_pretrained(model_name)
    if fault == "theta":
        config.rope_parameters["rope_theta"] *= 1.3
    if fault == "epsilon":
        config.rms_norm_eps = 1e-3
    model = AutoModelForCausalLM.from_pretrained(model_name, config=config, dtype=dtype, attn_implementation=attention)
    if fault == "head":
        model.model.layers[config.num_hidden_layers // 2].self_attn.o_proj.weight[:, : config.head_dim] = 0
    for name, weight in model.named_parameters() if fault == "float8" else ():
        if name.endswith("_proj.weight"):
            scale = weight.float().abs().max() / 448
            weight.copy_((weight / scale).to(torch.float8_e4m3fn).float() * scale)
    ends = torch.tensor(model.generation_config.eos_token_id).reshape(-1).tolist()
    outputs = []
    for start in range(0, len(prompts), batch_size):
        batch = prompts[start : start + batch_size]
        width = max(map(len, batch))
        with Float32Accumulation():
            rows = model.generate(
                torch.tensor([ids[:1] * (width - len(ids)) + ids for ids in batch]),
                attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in batch]),
                max_new_tokens=tokens,
                do_sample=False,
                repetition_penalty=1.1 if fault == "repetition" else 1.0,
                pad_token_id=ends[0],
            )
        for ids in rows[:, width:].tolist():
            outputs.append(ids[: next((at + 1 for at, token in enumerate(ids) if token in ends), None)])
    return outputs
