"""Saves mlx-lm's hidden states for `parity layers compare`: python mlx_lm_states.py MODEL_FOLDER DTYPE FILE ID..."""

import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import load_model


def hidden_states(model, ids):
    """Return the output of each layer, and of its attention and MLP where they have the usual names."""
    states = {"input_ids": mx.array(ids)}

    def record(module, name):
        class Recorded(type(module)):
            def __call__(self, *arguments, **named):
                if name == "layers.0":
                    states["embeddings"] = arguments[0]
                output = super().__call__(*arguments, **named)
                states[name] = output[0] if isinstance(output, tuple) else output
                return output

        module.__class__ = Recorded

    for number, layer in enumerate(model.layers):
        record(layer, f"layers.{number}")
        for attribute, block in (("self_attn", "attention"), ("mlp", "mlp")):
            if attribute in layer:
                record(layer[attribute], f"layers.{number}.{block}")
    logits = model(mx.array([ids]))
    return states | {"logits": logits[0, -1]}


if __name__ == "__main__":
    folder, dtype, file, *ids = sys.argv[1:]
    model, _ = load_model(Path(folder))
    model.set_dtype(getattr(mx, dtype))
    mx.save_safetensors(file, hidden_states(model, list(map(int, ids))))
