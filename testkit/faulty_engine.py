"""A Llama or Qwen3 engine in NumPy that speaks the command protocol, with faults that can be planted by name.

    python faulty_engine.py MODEL_FOLDER [--fault NAME] [--dtype bfloat16]

It shares no code with transformers or parity and starts in a fraction of a second. `command(...)` gives a target's
command line, and `Model(...).generate(...)` runs it in process.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import numpy as np

# Each name is the cause that `parity explain` should give. The reports are under github.com.
FAULTS = {
    "head-mapping": "KV heads are tiled instead of grouped (onnx/onnx/pull/7274)",
    "decode-path": "the decode position is one too large (microsoft/onnxruntime-genai/pull/2354)",
    "kv-boundary": "stale slots are read when the length is a multiple of 16 (pegainfer-project/pegainfer/issues/291)",
    "batching": "padding is counted in decode positions (unslothai/unsloth/pull/4100)",
    "request-state": "the previous request's KV rows survive (mudler/vllm.cpp/issues/2669)",
    "non-finite": "attention scores overflow float16 and give NaN (ggml-org/llama.cpp/issues/7805)",
    "stopping": "the last entry of the end-of-sequence list is ignored (vllm-project/vllm/pull/4182)",
}
PAGE = 16
QUERY_BLOCK = 256


def command(folder, fault=None, dtype="float32"):
    return [sys.executable, __file__, str(folder), "--dtype", dtype, *(["--fault", fault] if fault else [])]


def read_tensors(path):
    """As float32. The safetensors package cannot give bfloat16 without torch."""
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        raw = np.asarray(data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]])
        if entry["dtype"] == "BF16":
            values = (raw.view("<u2").astype("<u4") << 16).view("<f4")
        else:
            values = raw.view({"F16": "<f2", "F32": "<f4"}[entry["dtype"]]).astype("<f4")
        tensors[name] = values.reshape(entry["shape"])
    return tensors


def to_bfloat16(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


class Slot:
    """The KV cache of one place in the batch. Its memory is reused, and never cleared."""

    def __init__(self, layers, heads, size):
        self.rows = np.zeros((layers, 2, heads, 0, size), np.float32)
        self.length = self.previous_length = 0

    def admit(self, capacity):
        self.previous_length, self.length = self.length, 0
        if (lacking := capacity + PAGE - self.rows.shape[3]) > 0:
            self.rows = np.pad(self.rows, [(0, 0)] * 3 + [(0, lacking), (0, 0)])


class Model:
    def __init__(self, folder, fault=None, dtype="float32"):
        self.fault = fault
        self.round = to_bfloat16 if dtype == "bfloat16" else lambda values: values
        self.config = config = json.loads(Path(folder, "config.json").read_text())
        tensors = read_tensors(Path(folder, "model.safetensors"))
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): self.round(w) for name, w in tensors.items()
        }
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.size = config.get("head_dim") or config["hidden_size"] // self.heads
        theta = (config.get("rope_parameters") or config).get("rope_theta", 10_000)
        self.frequencies = (1 / theta ** (np.arange(0, self.size, 2) / self.size)).astype(np.float32)
        self.slots = []

    def generate(self, prompts, top_k, eos_ids):
        """The `outputs` for one request of the protocol."""
        if self.fault == "stopping":
            eos_ids = eos_ids[:-1]
        while len(self.slots) < len(prompts):
            self.slots.append(Slot(self.config["num_hidden_layers"], self.kv_heads, self.size))
        for slot, prompt in zip(self.slots, prompts, strict=False):
            slot.admit(len(prompt["ids"]) + prompt["max_new_tokens"])
        width = max(len(prompt["ids"]) for prompt in prompts)
        outputs = [{"ids": [], "logprobs": []} for _ in prompts]
        feed = {row: (prompt["ids"], 0) for row, prompt in enumerate(prompts)}
        while feed:
            stepped, feed = zip(feed, self._forward(feed), strict=True), {}
            for row, logprobs in stepped:
                ids, token = outputs[row]["ids"], int(logprobs.argmax())
                best = sorted(np.argpartition(-logprobs, top_k)[:top_k].tolist(), key=lambda other: -logprobs[other])
                ids.append(token)
                outputs[row]["logprobs"].append([[other, float(logprobs[other])] for other in best])
                if token not in eos_ids and len(ids) < prompts[row]["max_new_tokens"]:
                    before = width if self.fault == "batching" else len(prompts[row]["ids"])
                    feed[row] = ([token], before + len(ids) - 1 + (self.fault == "decode-path"))
        return outputs

    def _forward(self, feed):
        """`feed` gives each row its new tokens and the position of the first. They are laid end to end."""
        slots = [self.slots[row] for row in feed]
        ends = np.cumsum([len(ids) for ids, _ in feed.values()])
        positions = np.concatenate([np.arange(first, first + len(ids)) for ids, first in feed.values()])
        angles = np.tile(positions.astype(np.float32)[:, None] * self.frequencies, 2)[:, None]
        turn = self.round(np.cos(angles)), self.round(np.sin(angles))
        x = self.weights["embed_tokens"][[token for ids, _ in feed.values() for token in ids]]
        for layer in range(self.config["num_hidden_layers"]):
            name = f"layers.{layer}."
            normed = self._norm(x, name + "input_layernorm")
            parts = [np.split(self._project(normed, name + "self_attn.", kind, turn), ends[:-1]) for kind in "qkv"]
            mixed = np.concatenate([self._attend(layer, *each) for each in zip(slots, *parts, strict=True)])
            x = self.round(x + self._linear(self.round(mixed), name + "self_attn.o_proj"))
            normed = self._norm(x, name + "post_attention_layernorm")
            gate, up = self._linear(normed, name + "mlp.gate_proj"), self._linear(normed, name + "mlp.up_proj")
            hidden = self.round(self.round(gate / (1 + np.exp(-gate))) * up)
            x = self.round(x + self._linear(hidden, name + "mlp.down_proj"))
        for slot, (ids, _) in zip(slots, feed.values(), strict=True):
            slot.length += len(ids)
        head = "lm_head" if "lm_head" in self.weights else "embed_tokens"
        logits = self._linear(self._norm(x[ends - 1], "norm"), head)
        logits = logits - logits.max(axis=-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))

    def _linear(self, x, name):
        return self.round((self.weights[name] @ x.T).T)

    def _norm(self, x, name):
        scale = np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.config["rms_norm_eps"])
        return self.round(self.round(x / scale) * self.weights[name])

    def _project(self, x, block, kind, turn):
        x = self._linear(x, f"{block}{kind}_proj").reshape(len(x), -1, self.size)
        if kind == "v":
            return x
        if f"{block}{kind}_norm" in self.weights:
            x = self._norm(x, f"{block}{kind}_norm")
        first, second = np.split(x, 2, axis=-1)
        return self.round(self.round(x * turn[0]) + self.round(np.concatenate([-second, first], axis=-1) * turn[1]))

    def _attend(self, layer, slot, queries, keys, values):
        end = slot.length + len(queries)
        slot.rows[layer, :, :, slot.length : end] = np.stack([keys, values]).transpose(0, 2, 1, 3)
        heads = np.arange(self.heads)
        source = heads % self.kv_heads if self.fault == "head-mapping" else heads // (self.heads // self.kv_heads)
        blocks = []
        for start in range(0, len(queries), QUERY_BLOCK):
            block = queries[start : start + QUERY_BLOCK].transpose(1, 0, 2)
            visible = slot.length + start + 1 + np.arange(block.shape[1])
            if slot.length and len(queries) == 1:
                visible = self._visible_in_decoding(slot, visible)
            keys, values = slot.rows[layer, :, :, : visible.max()][:, source]
            scores = block @ keys.transpose(0, 2, 1)
            if self.fault == "non-finite":
                # The factor stands in for the huge activations of the model in the report.
                scores = (scores * 2**13).astype(np.float16).astype(np.float32) / 2**13
            scores = np.where(np.arange(visible.max()) < visible[:, None], scores * self.size**-0.5, -np.inf)
            shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
            blocks.append((shares @ values / shares.sum(axis=-1, keepdims=True)).transpose(1, 0, 2))
        return np.concatenate(blocks).reshape(len(queries), -1)

    def _visible_in_decoding(self, slot, lengths):
        """How many rows of the cache the query reads."""
        if self.fault == "kv-boundary":
            return np.where(lengths % PAGE == 0, lengths + PAGE, lengths)
        if self.fault == "request-state":
            return np.maximum(lengths, slot.previous_length)
        return lengths


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    np.seterr(all="ignore")
    model = Model(arguments.folder, arguments.fault, arguments.dtype)
    with (arguments.folder / "model.safetensors").open("rb") as file:
        artifacts = {"model.safetensors": hashlib.file_digest(file, "sha256").hexdigest()}
    for line in sys.stdin:
        outputs = model.generate(**json.loads(line))
        print(json.dumps({"outputs": outputs, "runtime": {"device": "cpu"}, "artifacts": artifacts}), flush=True)


if __name__ == "__main__":
    main()
