"""The band of a correct engine, against transformers' own samplers and rounding that is drawn at random."""

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as steps

from parity.judge.replies.alternatives import REPLY_FAULTS
from parity.judge.replies.band import Band
from parity.judge.replies.evidence import ReplyEvidence
from parity.judge.replies.scored import Rounding, ScoredReply
from parity.reference.transcripts.passes import tabulated
from parity.store.records.sampler import Sampler

VOCABULARY, NOISE = 600, 0.08
SAMPLERS = [
    Sampler(temperature=0),
    Sampler(temperature=0.05),
    Sampler(temperature=0.7),
    Sampler(temperature=1.6),
    Sampler(temperature=1, top_k=4),
    Sampler(temperature=1, top_k=100),
    Sampler(temperature=0.7, top_p=0.9),
    Sampler(temperature=1.5, top_p=0.95),
    Sampler(temperature=0.6, top_k=40, top_p=0.95, min_p=0.05),
    Sampler(temperature=0.8, repetition_penalty=1.3, min_p=0.02),
]


def engine_chances(logits, sampler, context, temperature_last=False):
    if not sampler.temperature:
        return torch.nn.functional.one_hot(logits.argmax(-1), VOCABULARY).double()
    heat = [steps.TemperatureLogitsWarper(float(sampler.temperature))]
    cuts = [steps.TopKLogitsWarper(sampler.top_k or VOCABULARY), steps.TopPLogitsWarper(sampler.top_p or 1)]
    cuts.append(steps.MinPLogitsWarper(sampler.min_p or 0))
    penalty = [steps.RepetitionPenaltyLogitsProcessor(float(sampler.repetition_penalty or 1))]
    chain = steps.LogitsProcessorList(penalty + (cuts + heat if temperature_last else heat + cuts))
    return chain(torch.tensor([context] * len(logits)), logits).softmax(-1)


def scored(logits, ids, sampler, prompt=(0,)):
    table = tabulated(iter([(np.arange(len(ids)), logits)]), np.array(ids)[:, None])
    columns, nothing = np.arange(table.logits.shape[1]), np.zeros(table.logits.shape, bool)
    masks = (~nothing[:, 0], columns == table.chosen[:, None], nothing, nothing[:, 0])
    rounding, listed = Rounding(np.full(len(ids), NOISE), 0.6), np.full((len(ids), 2, 1), np.nan)
    return ScoredReply(list(prompt), ids, *table[:4], sampler, Sampler(), rounding, *masks, listed)


def some_logits(count, seed):
    return 3.5 * torch.randn(count, VOCABULARY, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
@pytest.mark.parametrize("temperature_last", [False, True])
def test_no_fault_gains_on_a_correct_engine(sampler, temperature_last):
    """The mean of each fault's ratio is at most one, which is all that the bound on false alarms rests on."""
    torch.manual_seed(0)
    means = {}
    for logits in some_logits(6, 1):
        context = logits.topk(6).indices[::2].tolist()
        noisy = logits + NOISE * torch.randn(400, VOCABULARY)
        chances = engine_chances(noisy, sampler, context, temperature_last).mean(0)
        tokens = chances.nonzero()[:, 0].tolist()
        # Each token that the engine may draw is weighed in a row of its own, all in the same context.
        reply = scored(logits.expand(len(tokens), -1), tokens, sampler, context)
        object.__setattr__(reply, "ids", [VOCABULARY + 1] * len(tokens))
        object.__setattr__(reply, "prompt_ids", context)
        band = Band.of(reply) if not sampler.penalties else Band.of(_with_window(reply))
        for fault in REPLY_FAULTS:
            if (other := fault.chances(band, fault.sizes[-1])) is not None:
                ratios = np.exp(band.weigh(other, 1)[0])
                means.setdefault(fault.name, []).append(ratios @ chances[tokens].numpy())
    assert means and max(map(np.mean, means.values())) < 1.005


def _with_window(reply):
    object.__setattr__(reply, "sampler", reply.sampler.but(repeat_last_n=-1))
    return reply


def replies(declared, actual, count, seed):
    torch.manual_seed(seed)
    for number in range(count):
        logits = some_logits(50, 1000 * seed + number)
        chances = engine_chances(logits + NOISE * torch.randn(logits.shape), actual, [0])
        yield scored(logits, chances.multinomial(1)[:, 0].tolist(), declared)


def evidence_of(*runs):
    evidence = ReplyEvidence(0.001)
    for run in runs:
        for reply in run:
            evidence.add(reply)
    return evidence


def test_what_a_pass_would_have_caught_is_caught():
    right = Sampler(temperature=0.8)
    passed = evidence_of(replies(right, right, 40, 1))
    sizes = {each.fault: each.size for each in passed.would_catch()}
    assert not passed.has_failed and passed.tokens_to_conclude() == 0
    wrong = [right.but(temperature=0.8 * (1 + sizes["temperature"] / 100) ** sign) for sign in (1, -1)]
    wrong += [right.but(top_p=sizes["top-p"]), right.but(min_p=sizes["min-p"]), right.but(top_k=int(sizes["top-k"]))]
    assert [evidence_of(replies(right, each, 40, 2)).has_failed for each in wrong] == [True] * 5


def test_a_fault_that_begins_late_is_not_outweighed_by_what_came_before():
    right = Sampler(temperature=0.8)
    assert evidence_of(replies(right, right, 100, 3), replies(right, right.but(temperature=0.5), 16, 4)).has_failed


def test_few_tokens_say_how_many_more_are_needed():
    right = Sampler(temperature=0.8)
    few = evidence_of(replies(right, right, 1, 5))
    more = few.tokens_to_conclude()
    assert more > 0 and evidence_of(replies(right, right, 2 + more // 40, 5)).tokens_to_conclude() == 0
