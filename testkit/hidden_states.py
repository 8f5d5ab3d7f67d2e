"""Engines' hidden states for `parity layers compare`, with a fault in one block if that is asked for."""

import os
import subprocess
from pathlib import Path

import numpy as np

from testkit.faulty_engine import Model
from testkit.project import CHECKOUT
from testkit.tools import need_tool

EXAMPLES = CHECKOUT / "examples/hidden_states"
_NORM_INPUTS = {"input_layernorm": "input", "post_attention_layernorm": "residual"}
_PRODUCTS = {"self_attn.o_proj": "attention", "mlp.down_proj": "mlp"}


class RecordingModel(Model):
    """The NumPy engine. It has its fault, such as `head-mapping`, only in the attention of `wrong_layer`."""

    def __init__(self, folder, dtype="float32", fault=None, wrong_layer=None):
        super().__init__(folder, None, dtype)
        self.planted, self.states = {wrong_layer: fault}, {}

    def hidden_states(self, ids):
        self.generate([{"ids": ids, "max_new_tokens": 1}], 1, [])
        return self.states | {"input_ids": np.array(ids)}

    def _attend(self, layer, *arguments):
        self.fault = self.planted.get(layer)
        return super()._attend(layer, *arguments)

    def _norm(self, x, name):
        layer, _, norm = name.rpartition(".")
        if name == "norm":
            self.states[f"layers.{self.config['num_hidden_layers'] - 1}"] = x
        elif norm in _NORM_INPUTS:
            self.states[f"{layer}.{_NORM_INPUTS[norm]}"] = x
        return super()._norm(x, name)

    def _linear(self, x, name):
        output = super()._linear(x, name)
        for ending, block in _PRODUCTS.items():
            if name.endswith(ending):
                self.states[name.replace(ending, block)] = output
        return output


def transformers_states(model, ids):
    """Return the output of every layer and block of a transformers model, under parity's names."""
    import torch

    from parity.reference import architecture

    modules = {layer: f"layers.{number}" for number, layer in enumerate(architecture.layers(model))}
    modules |= {block.module: block.name for block in architecture.blocks(model)}
    states = {"input_ids": torch.tensor(ids)}

    def keep(module, _, output):
        states[modules[module]] = architecture.first_tensor(output).contiguous().clone()

    hooks = [module.register_forward_hook(keep) for module in modules]
    with torch.no_grad():
        states["logits"] = model(input_ids=torch.tensor([ids]), use_cache=False).logits[:, -1]
    for hook in hooks:
        hook.remove()
    return states


def build_llama_cpp_example(folder):
    """Compile the example against the llama.cpp that the tests use, and return a function that runs it."""
    prefix, program = Path(need_tool("llama-server")).resolve().parents[1], Path(folder, "llama_cpp_states")
    paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined"]
    source, libraries = EXAMPLES / "llama_cpp_states.cpp", ["-lllama", "-lggml", "-lggml-base"]
    subprocess.run([need_tool("c++"), "-std=c++17", source, *paths, *libraries, "-o", program], check=True)

    def save_states(gguf, out, ids):
        env = os.environ | {"LD_LIBRARY_PATH": f"{prefix}/lib"}
        subprocess.run([program, gguf, out, *map(str, ids)], check=True, capture_output=True, env=env)
        return out

    return save_states
