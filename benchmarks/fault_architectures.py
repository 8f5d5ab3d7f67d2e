"""Plant faults in tiny models of today's architectures, and count what is caught and what explain names.

    python -m benchmarks.fault_architectures FOLDER [--set design held-out held-out-long] [--dtype D] [--seed N]

The folder keeps a workspace for each model, with every receipt, so a second call explains them again without decoding.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

from benchmarks.fault_runs import add_row, judged_again, receipt_of, subject_for, tightest
from parity.engines.built_in import BUILT_IN
from parity.run.explaining import ExplainOptions, explain
from parity.store.records.target_table import make_target
from parity.store.workspace.rows import row_path
from testkit import ported_engine
from testkit.architectures import save_architecture

ROW = "tiny"
# The model, the fault as `ported_engine` takes it, the cause that is due, and words that its description must have.
SETS = {
    "design": [
        ("mistral", "window-plus-one", "sliding-window", ""),
        ("gemma3", "window-plus-one", "sliding-window", ""),
        ("mistral", "decode-no-window", "sliding-window", ""),
        ("gemma4", "decode-no-window", "sliding-window", ""),
        ("llama3", "tf32-positions", "precision", "beyond 2049 tokens"),
        ("llama3", "tf32-positions-batched", "batching", ""),
        ("llama3", "prefix-key-parent", "prefix-cache", ""),
        ("llama3", "untied-head", "weights", ""),
        ("llama3", "scaling-ignored", "rope-scaling", ""),
        ("deepseek-v3", "yarn-no-mscale", "rope-scaling", ""),
        ("qwen3-moe", "moe-no-renorm", "moe-routing", ""),
        ("qwen3-moe", "qk-norm-after-rope", "qk-norm", ""),
    ],
    "held-out": [
        ("gpt-oss", "tensor:sinks:all:-1000", "attention-sinks", ""),
        ("gpt-oss", "tensor:router.bias:all:0", "moe-routing", "bias"),
        ("gpt-oss", "attribute:alpha:1.0", "activation", ""),
        ("gemma2", "setting:attn_logit_softcapping:null", "soft-cap", "attention"),
        ("gemma2", "setting:final_logit_softcapping:null", "soft-cap", "logits"),
        ("gemma2", "tensor:norm.weight:plus:1", "weights", ""),
        ("glm4-moe", "tensor:e_score_correction_bias:all:0", "moe-routing", "bias"),
        ("glm4-moe", "setting:routed_scaling_factor:1.0", "moe-routing", ""),
        ("glm4-moe", "tensor:shared_experts.down_proj.weight:all:0", "moe-routing", "shared"),
        ("glm4-moe", "tensor:_proj.bias:all:0", "weights", "bias"),
        ("glm4-moe", "rolled:experts.down_proj", "moe-routing weights", ""),
        ("olmo3", "transposed:layers.2.self_attn.o_proj.weight", "weights", "layers.2"),
        ("olmo3", "tensor:layers.1.self_attn.k_norm.weight:times:2", "weights layer", "layers.1"),
        ("olmo3", "fp8-no-scale", "precision", "no scale"),
        ("mamba2", "tensor:.D:all:0", "weights", ""),
        ("mamba2", "tensor:layers.1.mixer.out_proj.weight:times:1.1", "layer", "layers.1.mamba"),
        ("mamba2", "stale-state", "request-state", ""),
        ("lfm2", "decode-without:conv_states", "decode-path", ""),
        ("lfm2", "tensor:layers.2.conv.conv.weight:times:2", "weights layer", "layers.2"),
    ],
    "held-out-long": [
        ("llama3", "chunks:512:positions", "chunked-prefill", "512"),
        ("llama3", "rope:factor:32.0", "rope-scaling", ""),
        ("lfm2", "chunks:512:conv_states", "chunked-prefill", "512"),
        ("qwen3.5", "chunks:384:recurrent_states", "chunked-prefill", "384"),
        ("gemma3", "setting:sliding_window:700", "sliding-window", ""),
        ("gemma3", "rope:rope_theta:1e6:sliding_attention", "rope-theta", ""),
        ("phi3", "rope:long_factor:short_factor", "rope-scaling", ""),
    ],
}
# The set whose faults need no long prompt gets rows without any.
CASES = {"held-out": ["short", "kv-boundary", "isolation"]}


def ported_subject(top, model, fault, dtype, seed, cases=()):
    folder, weights = top / f"{model}-{seed}{'-short' * bool(cases)}", top / f"{model}-{seed}-weights"
    if not (folder / row_path(ROW)).exists():
        flags = [word for case in cases for word in ("--case", case)]
        add_row(folder, ROW, "--model", save_architecture(weights, model, seed), *flags)
    # Each further prompt after a divergence is a whole prefill, so fewer are allowed than by default.
    target = make_target("ported", "cpu", dtype, options={"folder": str(weights), "fault": fault}, reprompts=2)
    return subject_for(folder, ROW, "".join(each if each.isalnum() else "-" for each in f"{dtype}-{fault}"), target)


def report(top, faults, cases, dtype, arguments):
    print("| Model | Fault | Most of a limit used | Outcome | Named first | CPU seconds |\n|---|---|---|---|---|---|")
    outcomes = Counter()
    for model, fault, due, words in faults:
        subject = ported_subject(top, model, fault, dtype, arguments.seed, cases)
        judgement = judged_again(subject, receipt_of(subject))[1]
        outcome, said, started = "missed", "", time.process_time()
        if judgement.problems:
            explanation = explain(subject.job.workspace, ROW, subject.job.target_name, ExplainOptions())
            first = explanation.causes[0]
            said = f"{first.cause}{f' ({first.where})' if first.where else ''}: {first.summary}"
            outcome = "unknown" if first.cause == "unknown" else "named" if first.cause in due.split() else "wrong"
            outcome = "wrong" if outcome == "named" and words not in said else outcome
            notes = [note for note in explanation.notes if arguments.evidence or note.startswith("Could not")]
            said = ". ".join([said, *[first.evidence] * arguments.evidence, *notes])
        outcomes[outcome] += 1
        worst = tightest(judgement)
        cells = [model, fault, f"{worst.name} {worst.used:.0%}", outcome, said, f"{time.process_time() - started:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    counts = ", ".join(f"{outcomes[name]} {name}" for name in ("named", "unknown", "wrong", "missed"))
    print(f"Of {len(faults)}: {counts}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--dtype", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="Only these models or faults.")
    parser.add_argument("--evidence", action="store_true", help="Also print each cause's evidence and the notes.")
    arguments = parser.parse_args()
    BUILT_IN.update(ported_engine.ENTRY)
    for name in arguments.set:
        faults = [each for each in SETS[name] if not arguments.only or set(each[:2]) & set(arguments.only)]
        for dtype in arguments.dtype if faults else ():
            print(f"\n{name}, {dtype}")
            report(arguments.folder.resolve(), faults, CASES.get(name, ()), dtype, arguments)


if __name__ == "__main__":
    main()
