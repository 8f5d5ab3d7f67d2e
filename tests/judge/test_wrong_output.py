"""No wrong output passes on any shipped golden, whatever the dtype and however little the engine shows."""

import numpy as np
import pytest

from parity.store.records.trace import Output
from testkit.project import CHECKOUT
from tests.support.replays import judged, replayed, verdict

ROWS = sorted(path.parent.name for path in CHECKOUT.glob("goldens/*/oracle.json"))
DTYPES = ["float32", "bfloat16", "float16"]


def picked(output, positions):
    return Output([output.ids[at] for at in positions], output.top_ids[positions], output.top_logprobs[positions])


def constant(output, other, draw):
    """One token everywhere, as sure of itself as the right one was."""
    token = int(draw.choice([1234, output.ids[-1] + 1]))
    top_ids = np.broadcast_to(token + np.arange(output.top_ids.shape[1]), output.top_ids.shape)
    return Output([token] * len(output.ids), top_ids, output.top_logprobs)


def shifted(output, other, draw):
    return picked(output, np.roll(np.arange(len(output.ids)), draw.choice([-1, 1])))


def shuffled(output, other, draw):
    return picked(output, draw.permutation(len(output.ids)))


def truncated(output, other, draw):
    return output.head(draw.integers(len(output.ids)))


def another_prompts(output, other, draw):
    return picked(other, np.arange(len(output.ids)) % len(other.ids))


@pytest.mark.parametrize("spoil", [constant, shifted, shuffled, truncated, another_prompts])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row", ROWS)
def test_wrong_output_never_passes(shipped_oracle, row, dtype, spoil):
    oracle, draw = shipped_oracle(row), np.random.default_rng(0)
    right = replayed(oracle, dtype)
    for logprobs in (0, 1, 2, 5, 10) if oracle.has_floats else (0,):
        # A golden of one prompt has no other, so its own prompt stands in.
        others = [*right[1:], right[0]] if len(right) > 1 else [Output.of(oracle.golden.prompts[0].prompt_ids)]
        wrong = [spoil(output, other, draw) for output, other in zip(right, others, strict=True)]
        reprompts = [0, 8, None][draw.integers(3)]
        assert verdict(judged(oracle, wrong, dtype, logprobs, reprompts)) == "fail", (logprobs, reprompts)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row", ROWS)
def test_right_output_passes_and_says_what_it_would_have_caught(shipped_oracle, row, dtype):
    oracle = shipped_oracle(row)
    for logprobs in (0, 1, 3, 10) if oracle.has_floats else (0,):
        # Without scores, only the oracle's own IDs can pass.
        judgement = judged(oracle, replayed(oracle, dtype if logprobs else "float32"), dtype, logprobs)
        assert (judgement.problems, judgement.inconclusive) == ([], None), logprobs
        assert judgement.would_catch
        assert judgement.caveats == [f"only {logprobs} of 10 log-probabilities a position"] * (0 < logprobs < 10)
