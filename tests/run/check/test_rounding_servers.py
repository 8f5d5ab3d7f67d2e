"""Servers that round more than their dtype says: to FP8, in the KV cache, or around an overflow of float16."""

import numpy as np
import pytest
import torch

from testkit import llama
from testkit.faulty_engine import Model
from tests.support.fake_server import serving
from tests.support.quantized import compressed, editing


def to_fp8(values, axis=None):
    scale = np.abs(values).max(axis=axis, keepdims=True) / 448
    return torch.tensor(values / scale).to(torch.float8_e4m3fn).float().numpy() * scale


class Fp8Model(Model):
    """A stand-in for vLLM's FP8 products: the weights have a scale along `axis`, and each token has one."""

    def __init__(self, folder, axis, theta=1, cache=False):
        super().__init__(folder, dtype="bfloat16")
        self.weights |= {name: to_fp8(each, axis) for name, each in self.weights.items() if name.endswith("_proj")}
        self.frequencies = self.frequencies * theta ** -np.linspace(0, 1, len(self.frequencies), endpoint=False)
        self.stored = (lambda values: to_fp8(values)) if cache else (lambda values: values)

    def _linear(self, x, name):
        return super()._linear(to_fp8(x, axis=-1) if name.endswith("_proj") else x, name)

    def _attend(self, layer, slot, queries, keys, values):
        return super()._attend(layer, slot, queries, self.stored(keys), self.stored(values))


@pytest.fixture
def vllm(tiny_model):
    with serving("vllm", tiny_model) as server:
        yield server


def test_fp8_on_load_passes_only_as_it_is_declared_and_a_fault_beside_it_fails(user, vllm):
    vllm.model, options = Fp8Model(user.model, axis=None), ("--url", vllm.url, "--dtype", "bfloat16")
    user.check(*options, expect=1)
    assert user.result(*options, "--quantized", "fp8", expect=0)["quality"]["method"] == "FP8 on load"
    vllm.model = Fp8Model(user.model, axis=-1)
    user.check(*options, "--quantized", "fp8", expect=0)
    vllm.model = Fp8Model(user.model, axis=None, theta=10)
    user.check(*options, "--quantized", "fp8", expect=1)


def test_a_server_that_reports_fp8_on_load_and_its_cache_needs_no_option(user):
    with serving("sglang", user.model) as server:
        server.model, server.source = Fp8Model(user.model, axis=-1, cache=True), str(user.model)
        server.hooks["/server_info"] = lambda _, reply: reply.update(quantization="fp8", kv_cache_dtype="fp8_e4m3")
        result = user.result("--url", server.url, "--dtype", "bfloat16", expect=0)
    assert result["quality"]["method"] == "FP8 on load, fp8_e4m3 KV cache"


def test_a_served_fp8_checkpoint_gets_the_limits_of_fp8_and_of_its_own_cache(user, vllm, tmp_path):
    original, user.model = user.model, compressed(user.model, tmp_path / "fp8", "FP8_DYNAMIC")
    with editing(user.model) as (_, config):
        config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    vllm.model, options = Fp8Model(original, axis=-1, cache=True), ("--url", vllm.url, "--dtype", "bfloat16")
    assert user.result(*options, expect=0)["quality"]["method"] == "compressed-tensors fp8, fp8 KV cache"
    vllm.model = Fp8Model(original, axis=-1, theta=10, cache=True)
    user.check(*options, expect=1)


def test_a_real_float16_server_passes_on_a_model_that_overflows_in_transformers(user, tmp_path):
    user.model = llama.save_tiny_for_gguf(tmp_path / "model")
    with editing(user.model) as (tensors, _):
        for part in ("up_proj", "down_proj"):
            tensors[f"model.layers.1.mlp.{part}.weight"] *= 2**9
    gguf = llama.convert(user.model, tmp_path / "model.gguf", dtype="float16")
    with llama.running(gguf) as url:
        assert "overflows in float16" in user.check("--url", url, expect=0).err
    with llama.running(gguf, "--rope-freq-base", "13000") as url:
        assert user.result("--url", url, expect=1)["causes"][0]["cause"] == "rope-theta"
