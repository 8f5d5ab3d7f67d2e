"""Check what a pass says it would have caught: plant each fault at the stated size, too high and too low.

    python -m benchmarks.fault_statements WORKSPACE [--dtype bfloat16] [--logprobs 10] [--blocks 2]

The workspace is that of `benchmarks.faults`. "Any one block" is planted in the blocks that move the output least.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.fault_runs import add_row, judged_again, receipt_of, tightest
from benchmarks.faults import ROW, planted_subject
from parity.store.records.golden import TOP_K
from parity.store.workspace.pins import resolve
from parity.store.workspace.rows import row_path
from testkit.models import SMOLLM2
from testkit.statements import planted_as_stated


def weakest_blocks(oracle, count):
    stored = oracle.fingerprints
    names = [stored.names[number] for number in np.argsort(stored.slopes.astype(float).std(axis=(1, 2)))]
    return [name.split(".")[1:] for name in names if name.startswith("layers.")][:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--cases", nargs="+", default=["short"])
    parser.add_argument("--logprobs", type=int, default=TOP_K, help="Judge only the best N of each position.")
    parser.add_argument("--blocks", type=int, default=2, help="How many blocks to plant a fault in.")
    arguments = parser.parse_args()
    if not ((folder := arguments.workspace.resolve()) / row_path(ROW)).exists():
        add_row(folder, ROW, "--model", SMOLLM2)

    def judged(fault):
        subject = planted_subject(folder, fault, arguments.dtype, arguments.cases)
        return subject, judged_again(subject, receipt_of(subject), arguments.logprobs)[1]

    subject, correct = judged("")
    print("would have caught " + ", ".join(each.text for each in correct.would_catch))
    config = json.loads(resolve(subject.job.workspace, subject.job.row.model).paths["config.json"].read_text())
    print("| Fault | Caught | Most of a limit used |\n|---|---|---|")
    caught = []
    for fault in planted_as_stated(correct, config, weakest_blocks(subject.oracle, arguments.blocks)):
        judgement = judged(fault)[1]
        caught.append(bool(judgement.problems))
        worst = tightest(judgement)
        print(f"| {fault} | {'x' * caught[-1]} | {worst.name} {worst.used:.0%} |", flush=True)
    print(f"{sum(caught)} of {len(caught)} were caught")


if __name__ == "__main__":
    main()
