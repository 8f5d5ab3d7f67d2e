"""Plant faults in an engine behind the command protocol, and count what each rule catches and what explain names.

    python -m benchmarks.faults WORKSPACE [--set measured reported others] [--dtype float32 bfloat16]

The workspace is made on first use and keeps every receipt, so a second call judges and explains them again without
decoding. It runs every built-in case, of which `--cases short kv-boundary isolation` are the quick ones.
"""

import argparse
import time
from pathlib import Path

from benchmarks.fault_runs import add_row, judged_again, receipt_of, subject_for, tightest
from parity.judge.drift import errors_of
from parity.run.explaining import ExplainOptions, explain
from parity.store.records.golden import TOP_K
from parity.store.records.target_table import make_target
from parity.store.records.trace import Output
from parity.store.workspace.pins import resolve
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row, row_path
from testkit import planted
from testkit.models import SMOLLM2

ROW = "smollm2"
# By what `planted` takes: the cause that explain should name first, with its place.
SETS = {
    "correct": {"": "rounding"},
    "measured": {
        "epsilon:1e-6": "norm-epsilon",
        "epsilon:1e-3": "norm-epsilon",
        "theta:1.3": "rope-theta",
        "theta:0.1": "rope-theta",
        "gelu": "activation",
        "bos": "prompt-tokens",
        "repetition:1.05": "sampler",
        "block:17:attention:1.05": "layer layers.17.attention",
        "head:17:0": "layer layers.17.attention",
        "drop:9:mlp:-16": "layer layers.9.mlp",
        "scores:1.02": "attention-scale",
        "logits:1.05": "logit-scale",
        "integers:8": "precision",
    },
    "reported": {name: name for name in planted.FAULTS},
    "others": {
        "theta:0.85": "rope-theta",
        "theta:10": "rope-theta",
        "epsilon:1e-2": "norm-epsilon",
        "scores:0.7": "attention-scale",
        "logits:0.99": "logit-scale",
        "integers:4": "precision",
        "block:4:mlp:0.95": "layer layers.4.mlp",
        "block:26:attention:0": "layer layers.26.attention",
        "head:6:4": "layer layers.6.attention",
        "drop:22:mlp:-32": "layer layers.22.mlp",
        "drop:14:mlp:512:576": "layer layers.14.mlp",
        "scores:1.2:12": "layer layers.12.attention",
        "scramble:0.02": "unknown",
    },
}


def planted_subject(folder, fault, dtype, cases):
    workspace = Workspace(folder)
    model = resolve(workspace, read_row(workspace, ROW).model).paths["config.json"].parent
    target = make_target(
        "command", "cpu", dtype, command=planted.command(model, dtype, fault), cases=cases, timeout=3600
    )
    return subject_for(folder, ROW, f"{dtype}-{fault.replace(':', '_') or 'correct'}", target)


def peers(oracle, trace):
    """Exact IDs; each first mismatch within the other side's top five; every token within 0.5 nats of the best."""
    differs = outside = False
    for index in trace.asked:
        expected, output = oracle.golden.prompts[index].ids, trace.outputs.get(index, Output.of([]))
        differs |= expected != output.ids
        for position, (wanted, got) in enumerate(zip(expected, output.ids, strict=False)):
            if wanted != got:
                theirs, ours = oracle.top_ids[oracle.spans[index]][position, :5], output.top_ids[position, :5]
                outside |= got not in theirs or wanted not in ours
                break
    return [differs, outside, bool(errors_of(oracle, trace.outputs).gaps.max(initial=0) > 0.5)]


def named(subject):
    started = time.process_time()
    first = explain(subject.job.workspace, ROW, subject.job.target_name, ExplainOptions()).causes[0]
    return f"{first.cause} {first.where}" if first.cause == "layer" else first.cause, time.process_time() - started


def report(folder, faults, dtype, arguments):
    print("| Fault | IDs | Top 5 | 0.5 nats | parity | Most of a limit used | Named first | CPU seconds |")
    print("|---|---|---|---|---|---|---|---|")
    totals = [0] * 5
    for fault, cause in faults.items():
        subject = planted_subject(folder, fault, dtype, arguments.cases)
        trace, judgement = judged_again(subject, receipt_of(subject), arguments.logprobs)
        caught = [*peers(subject.oracle, trace), bool(judgement.problems)]
        first, seconds = ("", 0) if arguments.no_explain else named(subject)
        totals = [total + new for total, new in zip(totals, [*caught, caught[-1] and first == cause], strict=True)]
        worst = tightest(judgement)
        cells = [fault or "none", *("x" * each for each in caught), f"{worst.name} {worst.used:.0%}" if worst else ""]
        cells[4] = "inconclusive" if judgement.inconclusive else cells[4]
        cells += [first + " (wrong)" * (first not in ("", cause)), f"{seconds:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"| of {len(faults)} | {' | '.join(map(str, totals[:4]))} | | {totals[4]} | |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--set", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--dtype", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    parser.add_argument("--cases", nargs="+", help="Run only these cases.")
    parser.add_argument("--only", nargs="+", metavar="FAULT")
    parser.add_argument("--no-explain", action="store_true")
    parser.add_argument("--logprobs", type=int, default=TOP_K, help="Judge only the best N of each position.")
    arguments = parser.parse_args()
    if not ((folder := arguments.workspace.resolve()) / row_path(ROW)).exists():
        add_row(folder, ROW, "--model", SMOLLM2)
    for name in arguments.set:
        faults = {fault: cause for fault, cause in SETS[name].items() if fault in (arguments.only or SETS[name])}
        for dtype in arguments.dtype if faults else ():
            print(f"\n{name}, {dtype}")
            report(folder, faults, dtype, arguments)


if __name__ == "__main__":
    main()
