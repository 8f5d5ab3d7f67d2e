"""Each case's time beside the card's limit, from the output of `parity kernel peers TASK --json`.

    python benchmarks/kernels_table.py FILE... [--terabytes 3.35] [--teraflops 989]

A case's floor is the larger of its least traffic over the card's bandwidth and its arithmetic over the card's rate.
The defaults are the H100 SXM's data sheet: dense bfloat16, and twice that for 8-bit operands.
"""

import argparse
import json
import statistics
from pathlib import Path

from parity.kernels.files import read_contract
from parity.store.workspace.root import Workspace

WORKSPACE = Workspace(Path(__file__).resolve().parents[1])
LONG_MICROSECONDS = 20
"""In a shorter case, starting the kernel takes too much of the time for the card's limits to say much."""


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
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--terabytes", type=float, default=3.35)
    parser.add_argument("--teraflops", type=float, default=989)
    asked = parser.parse_args()
    print("| Task | Case | Candidate, us | Fastest peer, us | Speed-up | Share of the limit | No time for |")
    print("|---|---|--:|--:|--:|--:|---|")
    shares = []
    for found in (json.loads(path.read_bytes()) for path in asked.files):
        task = found["task"]
        for case in found["cases"] + found["unlisted"]:
            if not case["speedup"]:
                print(f"| `{task}` | {case['case']} | | | | | The candidate, or every peer |")
                continue
            traffic, operations = WORK[task](**read_contract(WORKSPACE, task).parameters(case["case"]))
            floor, limit = max((traffic / asked.terabytes, "memory"), (operations / asked.teraflops, "compute"))
            ours, theirs = (one["microseconds"] for one in (case["candidate"], case["peers"][case["fastest"]]))
            shares += [floor / 1e6 / ours] * (ours > LONG_MICROSECONDS)
            untimed = ", ".join(f"`{name}`" for name, peer in case["peers"].items() if peer["state"] != "timed")
            cells = f"{ours:.1f} | `{case['fastest']}` {theirs:.1f} | {case['speedup']:.2f} | {floor / 1e6 / ours:.0%}"
            print(f"| `{task}` | {case['case']} | {cells} of {limit} | {untimed} |")
        for name, mean in (("listed", found["speedup"]), ("unlisted", found["unlisted_speedup"])):
            if mean:
                print(f"| `{task}` | geometric mean, {name} | | | **{mean:.2f}** | | |")
    if shares:
        mean = statistics.geometric_mean(shares)
        print(
            f"\nThe {len(shares)} cases above {LONG_MICROSECONDS} us reach {mean:.0%} of the limit in geometric mean."
        )


if __name__ == "__main__":
    main()
