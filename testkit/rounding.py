"""An oracle made of random numbers, with noise and fingerprints, and engines that err in chosen ways."""

import numpy as np

from parity.judge.verdict import judge
from parity.store.records.golden import Expected, Golden
from parity.store.records.oracle import Fingerprints, Oracle
from parity.store.records.row import Target
from parity.store.records.trace import Output, Trace

PROMPTS, TOKENS, VOCABULARY, TOP = 16, 32, 40, 10
POSITIONS = PROMPTS * TOKENS
LEVELS = {"float32": 1e-5, "bfloat16": 0.06, "float16": 0.008}
NAMES = ["rope-theta", "int8-weights", "layers.0.mlp"]


class World:
    """The last four prompts are a case of their own. Some positions are several times noisier than others."""

    def __init__(self, levels=LEVELS, bursts=0.0, bias=0.0, other_length=None):
        self.draw = np.random.default_rng(0)
        self.levels, self.bursts = levels, bursts
        self.logits = -np.cumsum(self.draw.exponential(0.4, (POSITIONS, VOCABULARY)), axis=1)
        self.shape = np.exp(self.draw.normal(0, 0.4, (POSITIONS, 1)))
        self.shape /= np.sqrt((self.shape**2).mean())
        self.directions = {name: self.draw.normal(size=self.logits.shape) * self.shape for name in NAMES}
        self.bias = bias * self.directions["layers.0.mlp"]
        top = _normalized(self.logits)[:, :TOP]
        noise = {
            dtype: np.stack([_normalized(self.logits + self.noise(dtype))[:, :TOP] - top for _ in range(2)])
            for dtype in levels
        }
        prompts = [
            Expected(case, [30] * (length or 3 + index), TOKENS, [(0, None)] * TOKENS)
            for index, (case, length) in enumerate([("main", None)] * 12 + [("other", other_length)] * 4)
        ]
        drifts = {dtype: float(np.sqrt((errors**2).mean())) for dtype, errors in noise.items()}
        golden = Golden(1, "oracle", "captured", "0" * 64, "0" * 64, {}, prompts, VOCABULARY, noise=drifts)
        slopes = np.stack([self.directions[name][:, :TOP] for name in NAMES])
        ids = np.tile(np.arange(TOP, dtype=np.int32), (POSITIONS, 1))
        self.oracle = Oracle(golden, ids, top, {}, noise, Fingerprints(NAMES, np.arange(POSITIONS), slopes))

    def noise(self, dtype="bfloat16"):
        burst = np.where(self.draw.random((POSITIONS, 1)) < self.bursts, 12, 1)
        return self.levels[dtype] * (self.draw.normal(size=self.logits.shape) * self.shape * burst + self.bias)

    def trace(self, error, top_k=TOP, prompts=range(PROMPTS)):
        logprobs = _normalized(self.logits + error)
        order = np.argsort(-logprobs, axis=1).astype(np.int32)
        values = np.take_along_axis(logprobs, order, axis=1).astype(np.float32)
        spans = {index: self.oracle.spans[index] for index in prompts}
        outputs = {
            index: Output(order[span, 0].tolist(), order[span, :top_k], values[span, :top_k])
            for index, span in spans.items()
        }
        return Trace(list(prompts), outputs)

    def judge(self, error, dtype="bfloat16", top_k=TOP, prompts=range(PROMPTS), **settings):
        return judge(self.oracle, Target("command", "cpu", dtype, **settings), self.trace(error, top_k, prompts))


def _normalized(logits):
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def with_fewer(output, logprobs):
    return Output(output.ids, output.top_ids[:, :logprobs], output.top_logprobs[:, :logprobs], output.restarts)


def codes(judgement):
    return {problem.code for problem in judgement.problems}
