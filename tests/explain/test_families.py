"""Every architecture's blocks are found, and each fault that it is offered can be given to it and taken away again."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from parity.explain.simulation import families
from parity.reference import architecture
from parity.reference.faults import block_scale
from parity.reference.patching import applied
from testkit.architectures import save_architecture

ATTENTION = {"rope-theta", "attention-scale", "chunked-prefill"}
SPECIFIC = {"moe-routing", "attention-sinks", "soft-cap", "qk-norm", "rope-scaling"}
# The kinds of block, and the causes that must be among those tried.
PARTS = {
    "gemma4": ({"attention", "mlp"}, {*ATTENTION, "qk-norm", "soft-cap", "rope-scaling", "sliding-window"}),
    "gpt-oss": ({"attention", "experts"}, {*ATTENTION, "attention-sinks", "moe-routing", "rope-scaling"}),
    "deepseek-v3": ({"attention", "mlp", "experts"}, {*ATTENTION, "moe-routing", "rope-scaling", "qk-norm"}),
    "llama4": ({"attention", "mlp", "experts"}, {*ATTENTION, "moe-routing", "qk-norm"}),
    "qwen3-next": ({"attention", "linear-attention", "experts"}, {*ATTENTION, "moe-routing", "qk-norm"}),
    "nemotron-h": ({"attention", "mamba", "mlp", "experts"}, {"moe-routing", "chunked-prefill"}),
    "lfm2": ({"attention", "convolution", "mlp"}, {*ATTENTION, "qk-norm"}),
    "phi3": ({"attention", "mlp"}, {*ATTENTION, "rope-scaling"}),
}
IDS = torch.arange(3, 15)[None]


def changes_of(model):
    faults = [fault for family in (*families.SPECIFIC, *families.GENERAL) for fault in family(model)]
    faults += [fault for family in families.FROM_LENGTH for fault in family(model, 4)]
    return [(fault, fault.by_request(10) if fault.by_request else fault.change(fault.size or 0)) for fault in faults]


@pytest.mark.parametrize("name", PARTS)
@torch.no_grad()
def test_blocks_and_faults_follow_what_the_model_is_made_of(tmp_path, name):
    settings = {"sliding_window": 6} if name == "gemma4" else {}
    model = AutoModelForCausalLM.from_pretrained(save_architecture(tmp_path, name, **settings))

    def logits(edits=()):
        with applied(edits):
            return model(input_ids=IDS, use_cache=False).logits

    right, (kinds, causes) = logits(), PARTS[name]
    blocks = architecture.blocks(model)
    assert {block.kind for block in blocks} == kinds
    assert all((logits(block_scale(block, 1.05).edits) - right).abs().max() > 1e-3 for block in blocks)
    moving = {fault.name for fault, change in changes_of(model) if (logits(change.edits) - right).abs().max() > 1e-3}
    assert causes <= moving and moving & SPECIFIC == causes & SPECIFIC
    assert torch.equal(logits(), right)
