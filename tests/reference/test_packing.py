"""Short sequences that share rows give what they give alone."""

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from parity.reference.replay import ForcedSequence, Replay, pack
from testkit.models import save_tiny

LENGTHS = [20, 3, 9, 11, 8, 9]
MODELS = {
    "llama": ({}, True),
    "gpt2": ({}, True),
    "mistral": ({"sliding_window": 4, "num_key_value_heads": 2, "intermediate_size": 64}, False),
    "bloom": ({}, False),
    "lfm2": ({"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2, "intermediate_size": 64}, False),
}


def test_rows_are_filled_with_the_least_padding():
    rows = pack(LENGTHS)
    assert sorted(index for row in rows for index in row) == list(range(len(LENGTHS)))
    assert [sum(LENGTHS[index] for index in row) for row in rows] == [20, 20, 20]


@pytest.mark.parametrize("architecture", MODELS)
def test_packing_changes_no_result_and_spares_models_that_it_would_mislead(tmp_path, architecture):
    config, is_packed = MODELS[architecture]
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, architecture, **config))
    random = np.random.default_rng(0)
    sequences = [
        ForcedSequence(random.integers(256, size=length).tolist(), range(3 * number, 3 * number + 3))
        for number, length in enumerate(LENGTHS)
    ]
    candidates = random.integers(256, size=(3 * len(LENGTHS), 10))
    apart, packed = (Replay(model, candidates, sequences, packed=each) for each in (False, True))
    assert (len(packed.batches) == 1) == is_packed
    np.testing.assert_allclose(packed.logprobs(), apart.logprobs(), atol=1e-4)
