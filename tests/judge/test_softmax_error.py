import numpy as np
import torch

from parity.judge.constants import FLOAT32_DRIFT
from parity.judge.drift import errors_of
from parity.store.records.golden import Expected, Golden
from parity.store.records.oracle import Oracle
from parity.store.records.trace import Output

VOCABULARY = 151_936


def drift_of_an_exact_softmax(shift=0.0, tilt=0.0):
    """A confident model, each of whose unlikely tokens is just too small to move a float32 sum."""
    logits = torch.full((1, VOCABULARY), -16.7)
    logits[0, :10] = -0.5 * torch.arange(10)
    rounded, exact = (each.log_softmax(-1)[:, :10].numpy() for each in (logits, logits.double()))
    golden = Golden(1, "oracle", "captured", "", "", {}, [Expected("case", [1], 1, [(0, None)])], VOCABULARY)
    ids = np.arange(10)[None]
    return errors_of(Oracle(golden, ids, rounded), {0: Output([0], ids, exact + shift + tilt * (ids - 4.5))}).drift()


def test_a_more_exact_softmax_is_no_drift():
    assert drift_of_an_exact_softmax() < FLOAT32_DRIFT / 10


def test_a_larger_shift_or_one_that_is_not_common_is_drift():
    assert drift_of_an_exact_softmax(shift=-0.002) > FLOAT32_DRIFT
    assert drift_of_an_exact_softmax(tilt=0.0002) > FLOAT32_DRIFT
