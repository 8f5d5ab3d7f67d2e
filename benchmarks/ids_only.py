"""What the gate sees from token IDs alone, beside what the mean gap alone sees (Token-DiFR, arXiv 2511.20621).

    python -m benchmarks.ids_only FOLDER MODEL... [--faults [NAME...]] [--correct N] [--prompts 128]

A model is a hub name, a folder, or the architecture of a small random model, such as `llama`. The engine is
transformers' `generate` in bfloat16. Each correct run has prompts of its own, and every other one has eager attention.
Oracles, outputs and scores are kept in FOLDER and judged again. An inconclusive run counts as a false alarm.
"""

import argparse
import pickle
from contextlib import ExitStack
from functools import cache
from itertools import islice
from pathlib import Path

from parity.explain.evidence.flip_direction import by_direction
from parity.explain.recorded_run import RecordedRun
from parity.judge.verdict import judge
from parity.reference.capture import Calibration, capture
from parity.reference.model import Reference
from parity.reference.scoring import score
from parity.rows.varied import varied_texts
from parity.schema.changes import first_difference
from parity.schema.row import Prompt, Row, Target
from parity.schema.trace import Output, Trace
from parity.workspace.pins import make_pin
from parity.workspace.root import Workspace
from testkit.generating import FAULTS, generate
from testkit.models import ARCHITECTURES, save_tiny

TOKENS = 32
TARGET = Target("file", "cpu", "bfloat16", logprobs=False)
FAULT_SEED, FIRST_SEED = 100, 200
"""The correct runs start from the second. Those of smaller seeds were used in setting the limits."""


class Runs:
    """One model's runs, each computed only if the folder lacks it."""

    def __init__(self, folder, model, prompts, stack):
        self.folder, self.prompts, self.stack = folder / f"{Path(model).name}-{prompts}", prompts, stack
        self.folder.mkdir(parents=True, exist_ok=True)
        self.is_small = model in ARCHITECTURES
        self.model = str(save_tiny(self.folder / "weights", model)) if self.is_small else model
        self.reference = cache(self._reference)

    def _reference(self):
        workspace = Workspace(self.folder)
        return self.stack.enter_context(Reference(workspace, make_pin(workspace, self.model, None, False)))

    def _kept(self, name, compute):
        if not (path := self.folder / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(compute()))
        return pickle.loads(path.read_bytes())

    def _oracle(self, seed):
        # A small model takes a token for each byte, so it gets only a prompt's middle.
        texts = [text[10:26] if self.is_small else text for text in islice(varied_texts(seed), self.prompts)]
        suite, reference = {"varied": [Prompt(text=text, tokens=TOKENS) for text in texts]}, self.reference()
        return capture(reference, Row(reference.job.pin), suite, "varied", Calibration(["bfloat16"], []))

    def _scores(self, oracle, fault, attention):
        prompts = [prompt.prompt_ids for prompt in oracle.golden.prompts]
        texts = generate(self.model, prompts, TOKENS, fault, attention=attention)
        return score(self.reference(), oracle, dict(enumerate(zip(prompts, texts, strict=True))))

    def run(self, seed, fault=None):
        oracle = self._kept(f"oracle-{seed}", lambda: self._oracle(seed))
        scores = self._kept(f"{fault}-{seed}", lambda: self._scores(oracle, fault, "eager" if seed % 2 else "sdpa"))
        outputs = {
            index: Output.of(ids[: first_difference(oracle.golden.prompts[index].ids, ids) + 1])
            for index, ids in scores.texts.items()
        }
        judgement = judge(oracle, TARGET, Trace(list(outputs), outputs, scores=scores))
        return RecordedRun(oracle, TARGET, outputs, judgement, scores)


def show(model, engine, run):
    """Print a run's line, and return whether it passed."""
    judgement, used = run.judgement, {check.name: check.used for check in run.judgement.checks}
    verdict = "fail" if judgement.problems else "inconclusive" if judgement.inconclusive else "pass"
    shares = " | ".join(f"{used.get(name, 0):.0%}" for name in ("mean-gap", "direction", "own-gap"))
    named = "".join(cause.summary for cause in by_direction(run))
    tokens, alone = len(run.scores.top_ids), "fail" if used.get("mean-gap", 0) > 1 else "pass"
    print(f"| {Path(model).name} | {engine} | {tokens:,} | {shares} | {alone} | {verdict} | {named} |", flush=True)
    return verdict == "pass"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--faults", nargs="*", choices=FAULTS, help="all of them, if none is named")
    parser.add_argument("--correct", type=int, default=1, help="how many correct runs of each model")
    parser.add_argument("--prompts", type=int, default=128)
    arguments = parser.parse_args()
    print("Each check's column is the share of its limit that the run used.\n")
    print(
        "| Model | Engine | Tokens | Mean gap | Direction | Gap | Mean gap alone | Gate | Named |\n" + "|---" * 9 + "|"
    )
    faults, correct = [], []
    for model in arguments.models:
        with ExitStack() as stack:
            runs = Runs(arguments.folder.resolve(), model, arguments.prompts, stack)
            for fault in FAULTS if arguments.faults == [] else arguments.faults or ():
                faults.append(show(model, fault, runs.run(FAULT_SEED, fault)))
            for seed in range(FIRST_SEED, FIRST_SEED + arguments.correct):
                correct.append(show(model, "correct", runs.run(seed)))
    print(f"\n{faults.count(False)} of {len(faults)} faults caught")
    print(f"{correct.count(False)} false alarms in {len(correct)} correct runs")


if __name__ == "__main__":
    main()
