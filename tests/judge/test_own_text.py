"""The checks of an engine's own text, on scores that are made of random numbers."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from parity.explain.likeness import by_direction
from parity.explain.recorded_run import RecordedRun
from parity.judge.verdict import judge
from parity.store.records.changes import first_difference
from parity.store.records.golden import Expected, Golden
from parity.store.records.oracle import Oracle
from parity.store.records.row import Limits, Target
from parity.store.records.scores import Scores
from parity.store.records.trace import Output, Trace
from testkit.rounding import codes

NOISE, TOKENS, TOP = 0.06, 32, 10
TARGET = Target("file", "cpu", "bfloat16", logprobs=False)


class Text:
    """The margins at each position are the same whatever came before, so that any choices can be scored."""

    def __init__(self, prompts=128, noise=NOISE, same_prompt=False):
        self.draw, self.count = np.random.default_rng(0), prompts
        lines = TOKENS if same_prompt else prompts * TOKENS
        logits = -np.cumsum(self.draw.exponential(1.0, (lines, TOP)), axis=1)
        shape, slope = np.exp(self.draw.normal(0, 0.3, (lines, 1))), self.draw.normal(size=logits.shape)
        self.logits, self.shape, self.slope = (
            np.tile(each, (prompts * TOKENS // lines, 1)) for each in (logits - logits[:, :1], shape, 0.2 * slope)
        )
        self.ids = (np.arange(prompts * TOKENS)[:, None] % TOKENS * TOP + np.arange(TOP)).astype(np.int32)
        self.level, output = noise, [(token, None) for token in self.ids[:TOKENS, 0].tolist()]
        expected = [Expected("main", [400 + at * (not same_prompt)], TOKENS, output) for at in range(prompts)]
        golden = Golden(1, "oracle", "captured", "0" * 64, "0" * 64, {}, expected, 1000, noise={"bfloat16": noise})
        self.oracle = Oracle(
            golden, self.ids, self.logits - 1, {}, {"bfloat16": np.stack([self.noise(), self.noise()])}
        )

    def noise(self):
        return self.level * self.shape * self.draw.normal(size=self.logits.shape)

    def trace(self, error):
        chosen = np.take_along_axis(self.ids, (self.logits + error).argmax(axis=1)[:, None], 1).reshape(-1, TOKENS)
        texts, golden = dict(enumerate(chosen.tolist())), self.oracle.golden.prompts[0].ids
        outputs = {at: Output.of(ids[: first_difference(golden, ids) + 1]) for at, ids in texts.items()}
        scores = Scores(texts, self.ids, self.logits, self.noise(), {"rope-theta": self.slope})
        return Trace(list(texts), outputs, scores=Scores.restored(scores.stored()))

    def judge(self, error, target=TARGET):
        return judge(self.oracle, target, self.trace(error))


@pytest.fixture(scope="module")
def text():
    return Text()


@pytest.mark.parametrize("share", [0, 0.5, 1, 1.15])
def test_rounding_passes_with_every_position_judged(text, share):
    judgement = text.judge(share * text.noise())
    assert not (judgement.problems or judgement.inconclusive or judgement.caveats)
    assert sum(each.judged for each in judgement.prompts) == 128 * TOKENS


def test_a_quiet_engine_does_not_look_like_a_fault_that_widens_every_margin():
    quiet = Text(256)
    quiet.slope = -0.2 * np.minimum(np.arange(TOP), 1) * quiet.shape
    assert not quiet.judge(0).problems


def test_more_noise_fails_although_every_flip_is_a_near_tie(text):
    assert codes(text.judge(np.clip(2.5 * text.noise(), -0.17, 0.17))) >= {"choices"}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_fault_below_the_noise_fails_by_its_direction_alone_and_is_named(text, sign):
    trace = text.trace(text.noise() + sign * 0.25 * text.slope)
    judgement = judge(text.oracle, TARGET, trace)
    assert codes(judgement) == {"fingerprint"}
    [cause] = by_direction(RecordedRun(text.oracle, TARGET, trace.outputs, judgement, trace.scores))
    assert cause.cause == "rope-theta" and cause.summary.endswith("too high" if sign > 0 else "too low")


def test_a_direction_that_explains_little_of_a_large_error_is_not_named(text):
    trace = text.trace(6 * text.noise() + 0.9 * text.slope)
    judgement = judge(text.oracle, TARGET, trace)
    assert "fingerprint" in codes(judgement)
    assert not by_direction(RecordedRun(text.oracle, TARGET, trace.outputs, judgement, trace.scores))


def test_one_wrong_token_after_a_near_tie_fails(text):
    error = np.zeros(text.logits.shape)
    tie = next(line for line in np.flatnonzero(text.logits[:, 1] > -0.02) if line % TOKENS < 20)
    error[tie, 1] = error[tie + 5, 8] = 100
    [problem] = [each for each in text.judge(error).problems if each.code == "gap"]
    assert (problem.code, problem.prompt, problem.position) == ("gap", tie // TOKENS, tie % TOKENS + 5)


def test_what_a_pass_would_have_caught_is_caught(text):
    sizes = {each.fault: each.size for each in text.judge(text.noise()).would_catch}
    for sign in (1, -1, 1, -1):
        assert text.judge(text.noise() + sign * np.log1p(sizes["rope-theta"]) * text.slope).problems
    assert sizes["rope-theta"] < 0.5


def test_the_tokens_that_a_sharper_verdict_is_said_to_need_are_enough():
    few = Text(12)
    advice = few.judge(few.noise()).tokens_for_sharper_verdict
    assert advice.startswith("to catch RoPE theta off by 30%, judge about ")
    many = Text(int(advice.split()[-5].replace(",", "")) // TOKENS)
    assert many.count > few.count
    assert all("fingerprint" in codes(many.judge(many.noise() + np.log(1.3) * many.slope)) for _ in range(3))


def test_the_same_flip_in_a_repeated_prompt_counts_once():
    same = Text(same_prompt=True)
    error = np.zeros(same.logits.shape)
    error[same.logits[:TOKENS, 1].argmax() :: TOKENS, 1] = 1
    assert not codes(same.judge(error)) & {"choices", "fingerprint", "gap"}


def test_a_run_in_which_unrelated_tokens_would_pass_is_inconclusive():
    noisy = Text(1, noise=8)
    assert "would also have passed" in noisy.judge(0).inconclusive


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda scores: {"top_logits": 0.5 * scores.top_logits}, "nats from the oracle"),
        (lambda scores: {"top_logits": scores.top_logits * np.nan}, "NaN or infinity"),
        (lambda scores: {"top_ids": scores.top_ids + 500}, "do not cover"),
        (lambda scores: {"texts": dict.fromkeys(scores.texts, scores.top_ids[:TOKENS, 0].tolist())}, "another text"),
    ],
)
def test_scores_that_are_not_those_of_this_run_give_no_pass(text, spoil, reason):
    trace = text.trace(text.noise())
    trace.scores = dataclasses.replace(trace.scores, **spoil(trace.scores))
    assert reason in judge(text.oracle, TARGET, trace).inconclusive


def test_limits_set_by_hand_hold_all_of_the_scored_text(text):
    target = Target("file", "cpu", "bfloat16", logprobs=False, limits=Limits(gap=1e-4))
    assert "gap" in codes(text.judge(text.noise(), target))
    loose = text.judge(text.noise(), replace(target, limits=Limits(gap=0.5)))
    assert not (loose.problems or loose.inconclusive) and sum(each.judged for each in loose.prompts) == 128 * TOKENS


def test_ties_that_go_to_the_lower_id_are_not_taken_for_a_fault():
    text = Text()
    text.ids = np.tile(text.draw.permuted(text.ids[:TOKENS], axis=1), (text.count, 1))
    prompts = [
        replace(each, output=[(token, None) for token in text.ids[:TOKENS, 0].tolist()])
        for each in text.oracle.golden.prompts
    ]
    text.oracle = dataclasses.replace(
        text.oracle, golden=replace(text.oracle.golden, prompts=prompts), top_ids=text.ids
    )
    order = text.ids % TOP / TOP
    text.slope = text.slope - order  # as a fault that favours common tokens does
    ties_settled = text.noise() - 1.5 * NOISE * order
    assert codes(text.judge(ties_settled)) == set()
    assert "fingerprint" in codes(text.judge(ties_settled + 0.3 * text.slope))


def test_only_a_lean_away_from_tokens_that_have_occurred_is_a_fault():
    text = Text()
    occurred = text.draw.random((TOKENS, TOP)) < 0.5
    prompts = [
        replace(each, prompt_ids=each.prompt_ids + text.ids[:TOKENS][occurred].tolist())
        for each in text.oracle.golden.prompts
    ]
    text.oracle = dataclasses.replace(text.oracle, golden=replace(text.oracle.golden, prompts=prompts))
    lean = NOISE * np.tile(occurred, (text.count, 1))
    assert "fingerprint" in codes(text.judge(text.noise() - lean))
    assert codes(text.judge(text.noise() + lean)) == set()
