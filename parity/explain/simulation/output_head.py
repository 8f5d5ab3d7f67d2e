"""Telling an output head that holds other weights, which cannot be simulated because they are not known."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity.explain.recorded_run import RecordedRun
from parity.explain.simulation.simulator import sequence_to_simulate
from parity.reference.patching import applied, on_input
from parity.reference.replay import select_sequences
from parity.store.host.words import count
from parity.store.records.judgement import Cause
from parity.store.records.trace import NO_TOKEN

_TOKENS = 500
_UNRELATED = 0.2
"""The reference's logits of the engine's candidates, as a share of how far its own lie above the mean."""
_FOLLOWS = 0.8
_LEAST_CORRELATION = 0.15
_RANDOM_ROWS = 32_768
_SUMMARY = "the output head does not hold the model's weights, as when a tied head is left uninitialized"


@torch.no_grad()
def wrong_head(run: RecordedRun, model: Any) -> Cause | None:
    """Return a cause if the engine has the reference's last hidden states, and ranks tokens by an unrelated matrix."""
    if run.errors.seen.mean() > _UNRELATED:
        return None
    sequences = {index: sequence_to_simulate(run, index) for index in run.failed}
    chosen, head = select_sequences(sequences.values(), _TOKENS), model.get_output_embeddings()
    outputs = [run.outputs[index].head(len(each.lines)) for index, each in sequences.items() if each in chosen]
    ids, logprobs = (np.concatenate([getattr(each, name) for each in outputs]) for name in ("top_ids", "top_logprobs"))
    size, listed = run.oracle.golden.vocab_size or 0, (ids != NO_TOKEN).all(axis=0)
    ids, logprobs = ids[:, listed], logprobs[:, listed]
    if ids.shape[1] < 2 or ids.max() >= size:
        return None
    if np.abs(logprobs + np.log(size)).max() < 0.05:
        evidence = f"every token is equally likely at all {count(len(ids), 'position')} that were looked at"
        return Cause("weights", "the output head or the last norm holds only zeros", evidence, "the output head")
    chosen = [each for each in sequences.values() if each in chosen]
    states = torch.cat([_last_states(model, each.ids)[-len(each.lines) :] for each in chosen])
    logits, candidates = head(states), torch.tensor(ids, device=states.device).long()
    logits = logits - logits.mean(1, keepdim=True)
    related = float(logits.gather(1, candidates).mean() / logits.topk(ids.shape[1]).values.mean())
    last = torch.tensor([token for each in chosen for token in each.ids[-len(each.lines) :]])
    random = torch.randn(min(size, _RANDOM_ROWS), states.shape[1], generator=torch.Generator().manual_seed(0))
    expected = _following(states.cpu(), (states.cpu() @ random.T).topk(ids.shape[1]).indices, last)
    found = _following(states.cpu(), candidates.cpu(), last)
    if not (abs(related) < _UNRELATED and found > max(_FOLLOWS * expected, _LEAST_CORRELATION)):
        return None
    evidence = (
        f"over {count(len(ids), 'position')}, the engine's candidates are unrelated to the reference's. Yet "
        f"positions with similar last hidden states in the reference share candidates (r = {found:.2f}), as they do "
        f"when the reference is given a random head (r = {expected:.2f})"
    )
    return Cause("weights", _SUMMARY, evidence, "the output head")


def _last_states(model: Any, ids: list[int]) -> Tensor:
    kept = []

    def keep(states: Tensor) -> Tensor:
        kept.append(states[0])
        return states[:, -1:]

    with applied([on_input(model.get_output_embeddings(), keep)]):
        model(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
    return kept[0]


def _following(states: Tensor, candidates: Tensor, last: Tensor) -> float:
    """Correlate how alike two positions' hidden states are with how many candidates they share.

    Positions after the same token are left out, since any model gives those similar output.
    """
    directions = torch.nn.functional.normalize(states, dim=1)
    shared = (candidates[:, None, :, None] == candidates[None, :, None, :]).sum((2, 3)).float()
    pairs = last[:, None] != last
    return float(torch.corrcoef(torch.stack([(directions @ directions.T)[pairs], shared[pairs]]))[0, 1].nan_to_num())
