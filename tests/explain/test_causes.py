"""Which errors an explanation survives."""

import json

import pytest

from parity.errors import CannotRun
from parity.explain.causes import Explanation
from parity.store.host.words import table


def test_missing_evidence_is_noted_and_a_mistake_in_parity_is_raised():
    explanation = Explanation("row", "target", "receipt", "fail")
    with explanation.noting_errors("load the weights"):
        raise CannotRun("there are none.")
    with explanation.noting_errors("run the model"):
        json.loads("an error inside a library")
    assert [note.split()[2] for note in explanation.notes] == ["load", "run"]
    with pytest.raises(TypeError), explanation.noting_errors("count"):
        list(table(None))
