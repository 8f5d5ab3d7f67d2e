"""The NumPy engine of `faulty_engine`, with faults of arithmetic that take a size and a place.

    python planted.py MODEL_FOLDER DTYPE [FAULT]

A fault is a name from `faulty_engine.FAULTS`, or one of the methods of `Planted` with its arguments, such as
`theta:1.3` or `block:17:attention:1.05`. None of it shares code with the changes that parity tries on its reference.
"""

import json
import sys
from itertools import takewhile

import numpy as np

if __package__:
    from testkit.faulty_engine import FAULTS, Model
else:
    from faulty_engine import FAULTS, Model

_OUTPUTS = {"attention": "self_attn.o_proj", "mlp": "mlp.down_proj"}
_WORTH_KEEPING = 100
"""The shortest prompt whose keys and values are kept for later prompts that begin alike."""


def command(folder, dtype="float32", fault=None):
    return [sys.executable, __file__, str(folder), dtype, *([fault] if fault else [])]


def _common_length(first, second):
    return sum(takewhile(bool, (one == other for one, other in zip(first, second, strict=False))))


class Planted(Model):
    def __init__(self, folder, dtype="float32", fault=None):
        super().__init__(folder, fault if fault in FAULTS else None, dtype)
        self.prefilled = {}
        self.prefix, self.penalty, self.uses_gelu, self.scales = [], None, False, {}
        if fault and fault not in FAULTS:
            name, *arguments = fault.split(":")
            getattr(self, name)(*arguments)

    def epsilon(self, value):
        self.config["rms_norm_eps"] = float(value)

    def theta(self, factor):
        self.frequencies *= float(factor) ** -(np.arange(0, self.size, 2) / self.size)

    def gelu(self):
        self.uses_gelu = True

    def bos(self):
        self.prefix = [self.config["bos_token_id"]]

    def repetition(self, penalty):
        """The log-probabilities are those before the sampler, as the protocol asks."""
        self.penalty = float(penalty)

    def block(self, layer, kind, factor):
        self.scales[f"layers.{layer}.{_OUTPUTS[kind]}"] = float(factor)

    def head(self, layer, number):
        self.drop(layer, "attention", int(number) * self.size, (int(number) + 1) * self.size)

    def drop(self, layer, kind, start, stop=None):
        """Some inputs of the block's last product are never read."""
        self.weights[f"layers.{layer}.{_OUTPUTS[kind]}"][:, int(start) : stop and int(stop)] = 0

    def scores(self, factor, layer=None):
        layers = range(self.config["num_hidden_layers"]) if layer is None else [layer]
        self.scales |= {f"layers.{each}.self_attn.q": float(factor) for each in layers}

    def logits(self, factor):
        self.weights["norm"] = self.round(self.weights["norm"] * float(factor))

    def integers(self, bits):
        for name, weight in self.weights.items():
            if name.endswith("_proj"):
                blocks = weight.reshape(-1, 32)
                step = np.abs(blocks).max(axis=1, keepdims=True) / (2 ** (int(bits) - 1) - 1)
                self.weights[name] = self.round((np.rint(blocks / step) * step).reshape(weight.shape))

    def scramble(self, size):
        """Random noise on every embedding: a fault that parity has no name for."""
        table = self.weights["embed_tokens"]
        noise = np.random.default_rng(0).standard_normal(table.shape, np.float32)
        self.weights["embed_tokens"] = self.round(table + float(size) * table.std() * noise)

    def generate(self, prompts, top_k, eos_ids):
        prompts = [{**prompt, "ids": self.prefix + prompt["ids"]} for prompt in prompts]
        if self.penalty:
            return [self._penalized(prompt, top_k, eos_ids) for prompt in self._admitted(prompts)]
        return super().generate(prompts, top_k, eos_ids)

    def _admitted(self, prompts):
        super().generate([{"ids": [0], "max_new_tokens": 1}], 1, [])
        for prompt in prompts:
            self.slots[0].admit(len(prompt["ids"]) + prompt["max_new_tokens"])
            yield prompt

    def _penalized(self, prompt, top_k, eos_ids):
        history, feed, output = list(prompt["ids"]), prompt["ids"], {"ids": [], "logprobs": []}
        while len(output["ids"]) < prompt["max_new_tokens"] and not set(output["ids"][-1:]) & set(eos_ids):
            [logprobs] = self._forward({0: (feed, len(history) - len(feed))})
            scores, seen = self.last_product[0].copy(), self.last_product[0, history]
            scores[history] = np.where(seen > 0, seen / self.penalty, seen * self.penalty)
            history += (feed := [int(scores.argmax())])
            output["ids"] += feed
            best = np.argpartition(-logprobs, top_k)[:top_k].tolist()
            output["logprobs"].append([[token, float(logprobs[token])] for token in best])
        return output

    def _forward(self, feed):
        """Prefill through a correct prefix cache, since a long prompt is sent again after every divergence."""
        long = {row: tuple(ids) for row, (ids, _) in feed.items() if len(ids) >= _WORTH_KEEPING}
        rest = dict(feed)
        for row, ids in long.items():
            # Two tokens are left, so that the rest is still a prefill.
            shared = {text: _common_length(text, ids[:-2]) for text in self.prefilled}
            if length := max(shared.values(), default=0):
                known = self.prefilled[max(shared, key=shared.get)]
                self.slots[row].rows[..., :length, :], self.slots[row].length = known[..., :length, :], length
                rest[row] = (list(ids[length:]), length)
        logprobs = super()._forward(rest)
        for row, ids in long.items():
            self.prefilled = {text: rows for text, rows in self.prefilled.items() if text != ids[: len(text)]}
            self.prefilled[ids] = self.slots[row].rows[..., : len(ids), :].copy()
        return logprobs

    def _linear(self, x, name):
        if self.uses_gelu and name.endswith("down_proj"):
            gate, up = self.products["gate_proj"], self.products["up_proj"]
            x = self.round(
                self.round(gate / 2 * (1 + np.tanh(0.7978846 * (gate + 0.044715 * gate * gate * gate)))) * up
            )
        result = super()._linear(x, name)
        if name in self.scales:
            result = self.round(result * np.float32(self.scales[name]))
        self.products = {"gate_proj": self.last_product, "up_proj": result} if name.endswith("up_proj") else {}
        self.last_product = result
        return result

    def _project(self, x, block, kind, turn):
        return super()._project(x, block, kind, turn) * np.float32(self.scales.get(block + kind, 1))


def main():
    np.seterr(all="ignore")
    model = Planted(*sys.argv[1:])
    for line in sys.stdin:
        print(json.dumps({"outputs": model.generate(**json.loads(line))}), flush=True)


if __name__ == "__main__":
    main()
