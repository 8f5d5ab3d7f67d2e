"""Count false alarms: run correct engines in many settings, and show how much of each limit they use.

    python -m benchmarks.fault_free FOLDER ROW...  [--backend cuda] [--settings N] [--llama]
    python -m benchmarks.fault_free FOLDER         judge every run in FOLDER again

A row is a model and a set of prompts, such as pythia-zen. Each gets a workspace under FOLDER.
An inconclusive run counts as a false alarm.
"""

import argparse
import codecs
import contextlib
import io
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.fault_runs import add_row, judged_again, receipt_of, subject_for, tightest
from parity.host.machine import environment
from parity.ledger import receipts
from parity.ledger.index import Ledger
from parity.run.measure import LoadedTarget
from parity.schema.golden import TOP_K
from parity.schema.row import Seeded
from parity.schema.target_table import make_target
from parity.workspace.pins import resolve
from parity.workspace.root import Workspace
from parity.workspace.rows import read_job, read_row, row_names, row_path
from parity.workspace.seeded import materialize
from testkit.models import PYTHIA, SMOLLM2, save_tiny

with contextlib.redirect_stdout(io.StringIO()):
    import this

ZEN = codecs.decode(this.s, "rot13").splitlines()[2:]
PREAMBLE = "You are a careful assistant. Read the saying below, and go on in the same spirit, in plain words. "
PROMPTS = {
    "builtin": (None, 32),
    "zen": ([" ".join(line.split()[:-1]) for line in ZEN], 24),
    "preamble": ([PREAMBLE + line for line in ZEN[:12]], 24),
    "one": (["Once upon a time"], 200),
    "few": (ZEN[3:6], 6),
}
HUB = {"pythia": PYTHIA, "distilgpt2": "distilbert/distilgpt2", "smollm2": SMOLLM2}
_SIZE = {"hidden_size": 256, "num_hidden_layers": 6, "max_position_embeddings": 512, "initializer_range": 0.06}
_GROUPED = {"intermediate_size": 512, "num_key_value_heads": 2, "head_dim": 64}
RANDOM = {
    "llama": _GROUPED,
    "gemma2": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 24},
    "qwen3_moe": _GROUPED | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "phi": {"intermediate_size": 512},
    "opt": {"ffn_dim": 512, "word_embed_proj_dim": 256, "init_std": 0.06},
}
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
QWEN3 |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
QWEN3 |= {"rope_theta": 1e6, "max_position_embeddings": 4096}
_DTYPES = ("bfloat16", "float16", "float32")
# Without a choice of attention, a model has SDPA if it can.
SETTINGS = [(*shape, dtype) for shape in ((None, 16), ("eager", 3), (None, 1), ("eager", 16)) for dtype in _DTYPES]


def prepare(folder, row, backend):
    if (folder / row_path(row)).exists():
        return
    model, prompts = row.rsplit("-", 1)
    folder.mkdir(parents=True, exist_ok=True)
    if model in RANDOM:
        source = save_tiny(folder / "weights", model, **_SIZE, **RANDOM[model])
    else:
        source = materialize(Seeded(1, QWEN3)) if model == "qwen3" else HUB[model]
    lines, tokens = PROMPTS[prompts]
    arguments = ["--model", source, "--tokens", tokens, "--backend", backend if model == "qwen3" else "cpu"]
    if lines:
        (folder / "prompts.txt").write_text("\n".join(lines))
        arguments += ["--prompts", "prompts.txt"]
    add_row(folder, row, *arguments)


def run_transformers(folder, row, backend, count):
    # Another instruction set is another run.
    level = environment().get("ATEN_CPU_CAPABILITY", "native")
    for attention, batch_size, dtype in SETTINGS[:count]:
        target = make_target("transformers", backend, dtype, attention=attention, batch_size=batch_size)
        subject = subject_for(folder, row, f"{backend}-{level}-{dtype}-{attention or 'sdpa'}-{batch_size}", target)
        # Where the reference's own eager attention overflows, such a run is not a correct one.
        if attention is None or dtype == "float32" or len(subject.oracle.noise[dtype]) > 1:
            receipt_of(subject)


def run_llama(folder, row):
    from testkit import llama

    pin = read_row(workspace := Workspace(folder), row).model
    model = resolve(workspace, pin).paths["config.json"].parent
    settings = {
        "float16": {"flash-16": (16, "-fa", "on"), "flash-1": (1, "-fa", "on"), "plain-16": (16, "-fa", "off")},
        "float32": {"plain-16": (16, *llama.FLOAT32_CACHE)},
    }
    for dtype, variants in settings.items():
        gguf = llama.convert(model, folder / f"model-{dtype}.gguf", dtype=dtype)
        for name, (batch_size, *flags) in variants.items():
            serve = llama.serve_command(gguf, *flags)
            target = make_target("llama-cpp", "cpu", dtype, serve=serve, batch_size=batch_size, timeout=3600)
            receipt_of(subject_for(folder, row, f"llama-{dtype}-{name}", target))
        gguf.unlink()


def every_run(top):
    for folder in sorted(path.parent for path in top.glob("*/models")):
        workspace = Workspace(folder)
        for name in row_names(workspace):
            for entry in Ledger(workspace).history(name):
                subject = LoadedTarget.load(read_job(workspace, name, entry.target))
                yield subject, receipts.find(workspace, entry.id).receipt


def report(top, logprobs):
    used, runs, alarms = defaultdict(float), Counter(), Counter()
    print("| Row | Engine | Platform | Runs | False alarms | Most of a limit used |\n|---|---|---|---|---|---|")
    worst = {}
    for subject, receipt in every_run(top):
        judgement = judged_again(subject, receipt, logprobs)[1]
        key = receipt.row, receipt.engine, receipt.identity.platform
        runs[key] += 1
        alarms[key] += bool(judgement.problems or judgement.inconclusive)
        for check in judgement.checks:
            used[check.name] = max(used[check.name], check.used)
        if (check := tightest(judgement)) and check.used > worst.get(key, (0,))[0]:
            worst[key] = check.used, f"{check.name} {check.used:.0%} ({receipt.target})"
        for problem in filter(None, [*judgement.problems[:2], judgement.inconclusive]):
            print(f"alarm: {receipt.row} {receipt.target}: {problem}")
    for key, count in runs.items():
        print(f"| {' | '.join(key)} | {count} | {alarms[key]} | {worst.get(key, (0, ''))[1]} |")
    print(f"{alarms.total()} false alarms in {runs.total()} runs")
    print("most used: " + ", ".join(f"{name} {share:.0%}" for name, share in used.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--settings", type=int, default=len(SETTINGS), help="Run only the first N settings.")
    parser.add_argument("--llama", action="store_true", help="Also run llama.cpp. For smollm2 rows.")
    parser.add_argument("--logprobs", type=int, default=TOP_K, help="Judge only the best N of each position.")
    arguments = parser.parse_args()
    for row in arguments.rows:
        prepare(folder := arguments.folder.resolve() / row, row, arguments.backend)
        run_transformers(folder, row, arguments.backend, arguments.settings)
        if arguments.llama:
            run_llama(folder, row)
    if not arguments.rows:
        report(arguments.folder.resolve(), arguments.logprobs)


if __name__ == "__main__":
    main()
