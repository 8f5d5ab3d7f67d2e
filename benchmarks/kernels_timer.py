"""Whether the timer and the comparison can be trusted on this GPU.

    python benchmarks/kernels_timer.py [profiler] [alarms] [planted] [--tries 20] [--jobs N]

profiler: the harness's time beside the kernel time that torch's profiler records, for the cases over 20 us.
alarms:   how often a kernel is called slower than itself.
planted:  how often a wait of 5% after a kernel is caught.
"""

import argparse
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch
from kernels_tune import BACKEND, WORKSPACE, module, opened, replay_of, slots_of
from torch.profiler import ProfilerActivity, profile

from parity.kernels.card import Card
from parity.kernels.compare import compare
from parity.kernels.gate import Plan
from parity.kernels.harness import timing
from parity.kernels.harness.loading import launching
from parity.kernels.harness.worker import open_device
from parity.kernels.sources import RoleFile

LONG = {
    "int8-preshuffle-gemm": ("int8-2048", "int8-1024", "fp8-2048", "fp8-1024"),
    "batched-int8-gemm": "",
    "fp8-fused-moe": "",
}
SHORTEST = "hgemm", "64x256x5120"
PLANTED = "batched-int8-gemm", "64x8192x1024"
SLOWED = """
import torch
from candidate import launches as listed
from parity.kernels.harness.loading import launching

def run(**tensors):
    launching(listed, {arch!r})(**tensors)
    torch.cuda._sleep({cycles})
"""


def candidate(task):
    return launching(module(task, "candidate").launches, open_device(BACKEND)[1])


def timer(replay, calls):
    return statistics.median(timing.timed(replay)() / calls for _ in range(30))


def busy(events):
    """How long any of these kernels ran. Some overlap."""
    total = end = 0
    for start, stop in sorted((event.time_range.start, event.time_range.end) for event in events):
        total += max(0, stop - max(start, end))
        end = max(end, stop)
    return total


def profiler(card):
    print("| Task | Case | Timer, us | Profiler, us | Difference |\n|---|---|---|---|---|")
    for name, prefixes in LONG.items():
        task = opened(name, "cuda")
        for case in (case for case in task.contract.cases if case.startswith(prefixes)):
            slots = slots_of(task, case)
            replay = replay_of(task, candidate(name), slots)
            with card.alone():
                ours = timer(replay, len(slots))
                with profile(activities=[ProfilerActivity.CUDA]) as recorded:
                    timer(replay, len(slots))
            on_card = [event for event in recorded.events() if event.device_type == torch.autograd.DeviceType.CUDA]
            # The sum that empties the caches lies outside the timed stretch.
            theirs = busy(one for one in on_card if "reduce_kernel" not in one.name and "Memset" not in one.name)
            theirs /= 30 * len(slots)
            print(f"| {name} | {case} | {ours:.2f} | {theirs:.2f} | {ours / theirs - 1:+.1%} |", flush=True)


def compared(title, task, case, second, tries, jobs):
    plan, first = Plan(task, BACKEND, [case]), RoleFile.candidate(WORKSPACE, task, None)
    verdicts = Counter()
    with ThreadPoolExecutor(jobs) as pool:
        for done in as_completed(pool.submit(compare, WORKSPACE, plan, first, second or first) for _ in range(tries)):
            verdicts[(found := done.result()).verdict] += 1
            shown = [f"{one.first:.2f} us, {one.ratio:.4f} ({one.low:.4f} to {one.high:.4f})" for one in found.ratios]
            print(f"  {found.verdict} after {found.processes} processes: {shown or found.problems}", flush=True)
    print(f"{title}, {task} {case}: {dict(verdicts)}")


def cycles_for(share, name, case):
    """The wait that adds this share to a call, found by timing two others."""
    task, kernel = opened(name, "cuda"), candidate(name)
    slots = slots_of(task, case)

    def waiting(cycles):
        return lambda **tensors: (kernel(**tensors), torch.cuda._sleep(cycles))

    kernels = kernel, waiting(10_000), waiting(110_000)
    plain, short, long = (timer(replay_of(task, each, slots), len(slots)) for each in kernels)
    return round(10_000 + 100_000 * (plain * (1 + share) - short) / (long - short))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["profiler", "alarms", "planted"])
    parser.add_argument("--tries", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=1, help="Comparisons at a time. Each still has the card to itself.")
    asked = parser.parse_args()
    if "profiler" in asked.parts:
        with Card(BACKEND) as card:
            card.share()
            profiler(card)
    if "alarms" in asked.parts:
        compared("against itself", *SHORTEST, None, asked.tries, asked.jobs)
    if "planted" in asked.parts:
        with Card(BACKEND) as card, card.alone():
            cycles = cycles_for(0.05, *PLANTED)
        with tempfile.TemporaryDirectory() as folder:
            slowed = Path(folder) / "slowed.py"
            slowed.write_text(SLOWED.format(arch=open_device(BACKEND)[1], cycles=cycles))
            compared("5% planted", *PLANTED, RoleFile(slowed), asked.tries, asked.jobs)


if __name__ == "__main__":
    main()
