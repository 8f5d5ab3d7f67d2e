"""The timing table of docs/measurements/kernels.md, from the receipts that `parity kernel run --export DIR` wrote.

    python benchmarks/kernels_table.py DIR [--terabytes 3.35] [--teraflops 989]

A case's floor is the larger of its least traffic over the card's bandwidth and its arithmetic over the card's rate.
The defaults are the H100 SXM's data sheet: dense bfloat16, and twice that for 8-bit operands.
"""

import argparse
import statistics
from pathlib import Path

from parity.kernels.verify import report_of
from parity.ledger import receipts


def hgemm(m, n, k):
    """Each of these gives the bytes that must move, and the operations as bfloat16's."""
    return 2 * (m * k + n * k + m * n), 2 * m * n * k


def batched(batch, m, n, k):
    return 2 * batch * (m * k + n * k + m * n), batch * m * n * k


def preshuffle(dtype, m, n, k):
    return m * k + n * k + 2 * m * n, m * n * k


def moe(tokens, width, inner, experts, top_k):
    used = experts * (1 - (1 - top_k / experts) ** tokens)
    return used * 3 * inner * width + 4 * tokens * width, tokens * top_k * 3 * inner * width


def mla(seqs, queries, heads, rank, page, length):
    rows = seqs * queries * heads
    return 2 * (seqs * length * (rank + 64) + rows * (2 * rank + 64)), 2 * rows * length * (2 * rank + 64)


WORK = {
    "hgemm": hgemm,
    "batched-int8-gemm": batched,
    "int8-preshuffle-gemm": preshuffle,
    "fp8-fused-moe": moe,
    "mla-decode": mla,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--terabytes", type=float, default=3.35)
    parser.add_argument("--teraflops", type=float, default=989)
    asked = parser.parse_args()
    found = (receipts.read(path).receipt for path in asked.folder.glob("pass/*.json"))
    reports = {receipt.row: report_of(receipt) for receipt in found if not receipt.partial}
    print("| Task | Case | Baseline, us | Candidate, us | Speed-up | Share of the limit |\n|---|---|--:|--:|--:|--:|")
    for task in (task for task in WORK if task in reports):
        report = reports[task]
        for case in report.cases:
            traffic, operations = WORK[task](**report.contract.cases[case])
            floor, limit = max((traffic / asked.terabytes, "memory"), (operations / asked.teraflops, "compute"))
            baseline, ours = (report.time(role, case).median for role in ("baseline", "candidate"))
            share = f"{floor / 1e6 / ours:.0%} of {limit}"
            print(f"| `{task}` | {case} | {baseline:.1f} | {ours:.1f} | {baseline / ours:.2f} | {share} |")
        mean = statistics.geometric_mean(map(report.speedup, report.cases))
        print(f"| `{task}` | geometric mean | | | **{mean:.2f}** | |")


if __name__ == "__main__":
    main()
