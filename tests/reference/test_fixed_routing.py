import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from parity.reference import architecture, faults
from parity.reference.replay import ForcedSequence, Replay
from parity.reference.routing import fixed_routing
from testkit.architectures import save_architecture


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3"])
def test_a_small_change_has_a_linear_effect_only_if_no_token_changes_its_experts(tmp_path, name):
    model = AutoModelForCausalLM.from_pretrained(save_architecture(tmp_path, name), dtype="float32")
    random = np.random.default_rng(0)
    sequences = [
        ForcedSequence(random.integers(512, size=60 + 40 * n).tolist(), range(60 * n, 60 * n + 60)) for n in range(3)
    ]
    replay = Replay(model, random.integers(512, size=(180, 10)), sequences)
    block = architecture.blocks(model, "experts")[0]

    def departure(routed):
        up, down = (replay.effect(routed(faults.block_scale(block, factor))) for factor in (1.05, 0.95))
        return np.linalg.norm(up + down) / np.linalg.norm(up - down)

    assert departure(fixed_routing(replay)) < 0.1 < departure(lambda change: change)
