"""Record the corpus: the oracle of each model and set of prompts, with the traces of right and wrong engines.

    python -m benchmarks.corpus.record FOLDER tuning|held-out [--seeds N] [--first N] [--only WORD...]

An interrupted recording goes on where it stopped. `benchmarks.corpus.report` judges what is there.
"""

import argparse
import os
import pickle
import random
import tempfile
import time
from contextlib import ExitStack, redirect_stderr
from itertools import islice
from pathlib import Path

from benchmarks.corpus import engines
from benchmarks.corpus.plan import SMALL_LLAMA, TRAINED, worlds
from parity.engines.base import Job
from parity.engines.follow import follow
from parity.engines.registry import engine_for
from parity.reference.capture import Calibration, capture
from parity.reference.cases.built_in import LONG, built_in
from parity.reference.cases.texts import encode, varied_texts
from parity.reference.model import Reference
from parity.reference.scoring import score
from parity.run.own_text import decode_freely
from parity.store.records.row import Prompt, Row, Target
from parity.store.records.target_table import make_target
from parity.store.workspace.oracles import pack, unpack
from parity.store.workspace.pins import make_pin
from parity.store.workspace.root import Workspace
from parity.store.workspace.suites import with_tokens
from testkit import llama
from testkit.architectures import save_architecture
from testkit.blocked_attention import blocked_eager_attention

HALVES = ("tuning", "held-out")
_FEWER_FINGERPRINTS = ["rope-theta", "norm-epsilon", "attention-scale", "layers.1?.*"]


def model_of(world, scratch):
    if world.model in TRAINED:
        return TRAINED[world.model]
    if world.model == SMALL_LLAMA:
        sizes = {"num_hidden_layers": 6, "max_position_embeddings": 4096, "head_dim": 64}
        return llama.save_tiny_for_gguf(scratch / "model", seed=world.seed, **sizes)
    return save_architecture(scratch / "model", world.model, 1000 + world.seed)


def suite_of(world, reference):
    """Return prompts of the world's shape, which its seed draws."""
    if world.shape == "built-in":
        return {name: with_tokens(prompts, tokens) for name, (tokens, prompts) in built_in(reference, 32).items()}
    draw, texts = random.Random(world.name), varied_texts(1000 + world.seed)

    def ids(length):
        if world.model not in TRAINED:
            return [draw.randrange(3, min(reference.vocab_size, 512)) for _ in range(length)]
        return encode(reference, " ".join(islice(texts, 2 + length // 8)))[:length]

    def short(count, tokens, before=()):
        return [Prompt(ids=[*before, *ids(draw.randrange(4, 16))], tokens=tokens) for _ in range(count)]

    same = ids(37)
    basic = {
        "short": short(16, 32),
        "kv-boundary": [Prompt(ids=ids(length), tokens=12) for length in (10, 16, 26, 58, 122)],
        "isolation": [Prompt(ids=each, tokens=8) for each in (same, ids(5), same, ids(70), same, same[:34] + ids(6))],
    }
    return {
        "basic": basic,
        "long": basic | {"long": [Prompt(ids=ids(LONG), tokens=32)]},
        "short": {"short": basic["short"]},
        "few": {"few": short(3, 6)},
        "one": {"one": short(1, 96)},
        "many": {"many": short(128, 32)},
        "preamble": {"preamble": short(12, 24, ids(24))},
    }[world.shape]


def engine_of(run, job, folder, scratch):
    settings = {"batch_size": 128, "reprompts": 4096}
    if run.engine == "llama-cpp":
        if not (gguf := scratch / "model.gguf").exists():
            llama.convert(folder, gguf, dtype="float16")
        serve = llama.serve_command(gguf, "-fa", "on" if run.attention == "flash" else "off")
        target = make_target("llama-cpp", "cpu", run.dtype, serve=serve, timeout=3600, reprompts=4096)
        return engine_for(target, "the corpus")(job.but(target=target))
    options = {"folder": str(folder), "fault": run.fault, "attention": run.attention}
    kind = engines.NumPy if run.engine == "numpy" else engines.Transformers
    return kind(job.but(target=Target(run.engine, "cpu", run.dtype, options=options, **settings)))


def record(world, scratch):
    """Return a world's oracle as it is stored, and for each run its settings and its traces."""
    workspace, runs = Workspace(scratch), []
    pin = make_pin(workspace, str(model_of(world, scratch)), None, False)
    with Reference(workspace, pin) as reference:
        suite, folder = suite_of(world, reference), reference.weights.paths["config.json"].parent
        wanted = Calibration(fingerprints=_FEWER_FINGERPRINTS if world.model == "granite" else None)
        if (world.model, world.shape) == ("smollm2", "many"):
            wanted = Calibration(["bfloat16", "float16"], [])
        oracle = unpack(*pack(capture(reference, Row(pin), suite, "the corpus", wanted)), world.name)
        prompts = oracle.golden.prompts
        asked = list(range(len(prompts)))
        job = Job(workspace, pin, reference.job.target, len(prompts), oracle.golden.eos_ids, reference.vocab_size)
        for run in world.runs:
            # These models' attention scores are beyond float16, so such a run is not a correct one.
            overflows = (run.dtype, run.attention) == ("float16", "eager") and world.model in ("pythia", "granite")
            has_no_attention = world.model == "mamba2" and run.attention == "eager"
            if overflows or has_no_attention:
                continue
            with ExitStack() as stack:
                engine = engine_of(run, job, folder, scratch)
                try:
                    stack.enter_context(engine)
                except Exception as error:
                    if not run.fault:
                        raise
                    print(f"{world.name} has no place for {run.fault}: {error}")
                    continue
                trace, written = follow(engine, prompts, asked), None
                if run.writes:
                    written = decode_freely(engine, prompts, asked, "writing")
                    texts = {index: (prompts[index].prompt_ids, ids) for index, ids in written.texts.items()}
                    written.scores = score(reference, oracle, texts)
            runs.append(vars(run) | {"trace": trace, "written": written})
    return {"model": world.model, "seed": world.seed, "shape": world.shape, "oracle": oracle, "runs": runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("half", choices=HALVES)
    parser.add_argument("--seeds", type=int, default=7, help="How many seeds each tiny architecture gets.")
    parser.add_argument("--first", type=int, default=0, help="Start from a later seed, for runs that nobody has seen.")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="Only the worlds with one of these in their name.")
    arguments = parser.parse_args()
    (folder := arguments.folder / arguments.half).mkdir(parents=True, exist_ok=True)
    for world in worlds(HALVES.index(arguments.half), arguments.seeds, arguments.first):
        path = folder / f"{world.name}.pickle"
        if path.exists() or not any(word in world.name for word in arguments.only or [""]):
            continue
        started = time.process_time()
        with tempfile.TemporaryDirectory() as scratch, blocked_eager_attention(), Path(os.devnull).open("w") as quiet:
            with redirect_stderr(quiet):
                recorded = record(world, Path(scratch))
            path.with_suffix(".part").write_bytes(pickle.dumps(recorded))
        path.with_suffix(".part").rename(path)
        print(f"{world.name}: {len(recorded['runs'])} runs in {time.process_time() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
