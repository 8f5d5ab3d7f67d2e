"""The reference rounds wherever a quantized engine does, in every kind of architecture."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from parity.reference.dequantized.activation_rounding import rounding_edits
from parity.reference.patching import applied
from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.rounding import cache_rounding
from testkit.models import save_tiny

EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 2}
GRANITE = {"num_local_experts": 2, "intermediate_size": 32}
ROUTERS = (".mlp.gate.weight", ".router.layer.weight")


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("qwen3_moe", EXPERTS), ("granitemoe", GRANITE), ("gpt_neox", {}), ("qwen3", {"tie_word_embeddings": True})],
)
def test_the_inputs_of_each_product_and_the_cache_are_rounded(tmp_path, architecture, config):
    pin = Checkpoint(save_tiny(tmp_path, architecture, **config))
    model, rounding = AutoModelForCausalLM.from_pretrained(tmp_path).eval(), cache_rounding("q4_0")

    def logits(inputs, cache=None, seed=0):
        with torch.no_grad(), applied(rounding_edits(model, inputs, cache, seed)):
            return model(torch.arange(8)[None], use_cache=False).logits

    exact = logits({})
    for name in (name for name in pin.files if len(pin.shape(name)) >= 2 and not name.endswith(ROUTERS)):
        is_only_a_table = name.endswith(("embed_tokens.weight", "embed_in.weight")) and architecture != "qwen3"
        assert torch.equal(logits({name: rounding}), exact) == is_only_a_table, name
    first, second = (logits({}, rounding, seed) - exact for seed in (0, 1))
    assert 0.5 < first.norm() / second.norm() < 2 and not torch.equal(first, second)
