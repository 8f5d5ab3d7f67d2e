"""Which tokens a reply is taken to have."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from parity.engines.servers.vocabulary import Vocabulary
from parity.engines.transcripts.spelling import spell
from parity.engines.transcripts.transcript import transcripts_of
from testkit.models import SMOLLM2

PIECES = ["The", " bag", " of", " seeds", ",", " ", "1", "8", " of", " them"]


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(Path(hf_hub_download(SMOLLM2, "tokenizer.json")))


@pytest.mark.parametrize(("listed", "known"), [(range(10), 10), ((0, 1, 5), 2), ((0, 1, 8), 2), ((3,), 0)])
def test_a_stream_that_does_not_list_drafted_tokens_is_read_by_its_chunks(vocabulary, listed, known):
    """A later entry may happen to spell the text of the gap, and its log-probability belongs elsewhere."""
    ids, chunks = [vocabulary.id_of(piece.encode()) for piece in PIECES], []
    for at, (piece, token) in enumerate(zip(PIECES, ids, strict=True)):
        entry = {"id": token, "token": piece, "logprob": -1.0 - at}
        logprobs = {"content": [entry | {"top_logprobs": [entry]}]} if at in listed else None
        chunks.append({"choices": [{"delta": {"content": piece}, "logprobs": logprobs}]})
    chunks.append({"choices": [{"delta": {}, "finish_reason": "length"}], "usage": {"completion_tokens": len(ids)}})
    [transcript] = transcripts_of({"prompt": "Hello", "top_logprobs": 1}, chunks, "")
    spelling = spell(transcript, vocabulary, "")
    assert (spelling.ids, spelling.is_whole) == (ids, True)
    assert spelling.candidates == [[(token, -1.0 - at)] for at, token in enumerate(ids[:known])]
