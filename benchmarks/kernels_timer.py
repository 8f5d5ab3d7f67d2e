"""Whether the timer and the comparison can be trusted on this GPU. It exits 1 if any part misses its goal.

    python benchmarks/kernels_timer.py [steady] [alarms] [planted] [profiler] [--tries 20] [--jobs N] [--json FILE]

steady:   a case as the first of its process, after other graphs, and after another process. Goal: within 2%.
alarms:   a kernel compared with itself. Goal: every comparison passes.
planted:  the same kernel with a wait that adds 5%. Goal: every comparison finds it slower.
profiler: the harness's time beside the kernel time that torch's profiler records. Goal: within 5% above 20 us.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import msgspec
import torch
from kernels_tune import BACKEND, WORKSPACE, module, opened, replay_of, slots_of
from torch.profiler import ProfilerActivity, profile

from parity.engines.gpu import find_gpu
from parity.kernels.compare import compare
from parity.kernels.files import task_names
from parity.kernels.harness import timing
from parity.kernels.harness.loading import launching
from parity.kernels.plan import KernelPlan
from parity.kernels.sources import RoleFile
from parity.kernels.workers import GpuLock

SAMPLES = 30
LEAST_MICROSECONDS, AGREEMENT = 20, 0.05
# The shortest case is the noisiest, and 5% of it is the least to find.
TASK, CASE = "hgemm", "64x256x5120"
SLOWED = """
import itertools
import torch
from candidate import launches as listed
from parity.kernels.harness.loading import launching

calls = itertools.count()

def run(**tensors):
    launching(listed, {arch!r})(**tensors)
    if next(calls) % {every} == 0:
        torch.cuda._sleep({cycles})
"""


def candidate(task):
    return launching(module(task, "candidate").launches, find_gpu(BACKEND).arch)


def timer(replay, calls):
    return statistics.median(timing.timed(replay)() / calls for _ in range(SAMPLES))


def use_the_card():
    return torch.ones(1, device="cuda").item()


def steady():
    task = opened(TASK, "cuda")
    slots = slots_of(task, CASE)

    def anew(before):
        replay = replay_of(task, candidate(TASK), slots)
        before()
        return timer(replay, len(slots))

    times = {"alone": [anew(use_the_card) for _ in range(8)]}
    with multiprocessing.get_context("spawn").Pool(1) as neighbour:
        times["after another process"] = [anew(lambda: neighbour.apply(use_the_card)) for _ in range(8)]
    for name, some in times.items():
        print(f"{len(some)} graphs of {TASK} {CASE}, {name}: {min(some):.2f} to {max(some):.2f} us", flush=True)
    return max(map(max, times.values())) / min(map(min, times.values())) <= 1.02


def busy(events):
    """How long any of these kernels ran. Some overlap."""
    total = end = 0
    for start, stop in sorted((event.time_range.start, event.time_range.end) for event in events):
        total += max(0, stop - max(start, end))
        end = max(end, stop)
    return total


def on_card(replay):
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        timer(replay, 1)
    return [event for event in recorded.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def profiled(replay, calls):
    # What the timer launches around no work, to settle the card and empty its caches, lies outside the timed stretch.
    own = {event.name for event in on_card(lambda: None)}
    return busy(event for event in on_card(replay) if event.name not in own) / SAMPLES / calls


def both_times(card, name, case):
    task = opened(name, "cuda")
    slots = slots_of(task, case)
    replay = replay_of(task, candidate(name), slots)
    with card.alone():
        return timer(replay, len(slots)), profiled(replay, len(slots))


def profiler(card):
    print("| Task | Case | Timer, us | Profiler, us | Difference |\n|---|---|--:|--:|--:|")
    differences = []
    for name in task_names(WORKSPACE):
        for case in opened(name, "cuda").contract.cases:
            ours, theirs = both_times(card, name, case)
            print(f"| `{name}` | {case} | {ours:.2f} | {theirs:.2f} | {ours / theirs - 1:+.1%} |", flush=True)
            differences += [ours / theirs - 1] * (ours > LEAST_MICROSECONDS)
    print(f"{len(differences)} cases over {LEAST_MICROSECONDS} us: {min(differences):+.1%} to {max(differences):+.1%}")
    return max(map(abs, differences)) <= AGREEMENT


def outcome(comparison):
    return "+".join(problem.code for problem in comparison.problems) or comparison.verdict


def compared(title, second, expected, asked):
    plan, first = KernelPlan(TASK, BACKEND, [CASE]), RoleFile.candidate(WORKSPACE, TASK, None)
    outcomes = Counter()
    with ThreadPoolExecutor(asked.jobs) as pool:
        tries = [pool.submit(compare, WORKSPACE, plan, first, second or first) for _ in range(asked.tries)]
        for found in (done.result() for done in as_completed(tries)):
            outcomes[outcome(found)] += 1
            shown = [f"{one.first:.2f} us, {one.ratio:.4f} ({one.low:.4f} to {one.high:.4f})" for one in found.ratios]
            print(f"  {outcome(found)} after {found.processes} processes: {shown or found.problems}", flush=True)
            if asked.json:
                with asked.json.open("ab") as file:
                    file.write(msgspec.json.encode(found) + b"\n")
    print(f"{title}, {TASK} {CASE}: {dict(outcomes)}")
    return set(outcomes) == {expected}


def slowed_by(share):
    """A kernel's source. Any launch costs more than 5% of so short a call, so one call in each sample waits for all."""
    task, kernel = opened(TASK, "cuda"), candidate(TASK)
    slots = slots_of(task, CASE)

    def time_with(cycles):
        def waiting(**tensors):
            kernel(**tensors)
            if cycles and tensors["out"].data_ptr() == slots[len(slots) // 2].outputs["out"].data_ptr():
                torch.cuda._sleep(cycles)

        return timer(replay_of(task, waiting, slots), len(slots))

    plain, short, long = map(time_with, (0, 5_000, 105_000))
    cycles = round(5_000 + 100_000 * (plain * (1 + share) - short) / (long - short))
    print(f"{plain:.3f} us a call; one call in {len(slots)} waits for {cycles} cycles", flush=True)
    return SLOWED.format(arch=find_gpu(BACKEND).arch, every=len(slots), cycles=cycles)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["steady", "alarms", "planted", "profiler"])
    parser.add_argument("--tries", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=1, help="Comparisons at a time. Each still has the card to itself.")
    parser.add_argument("--json", type=Path, help="Add each comparison to this file, as a line.")
    asked, met = parser.parse_args(), []
    if "steady" in asked.parts:
        with GpuLock(BACKEND) as gpu_lock, gpu_lock.alone():
            met.append(steady())
    if "alarms" in asked.parts:
        met.append(compared("against itself", None, "pass", asked))
    if "planted" in asked.parts:
        with tempfile.TemporaryDirectory() as folder:
            slowed = Path(folder) / "slowed.py"
            with GpuLock(BACKEND) as gpu_lock, gpu_lock.alone():
                slowed.write_text(slowed_by(0.05))
            met.append(compared("5% planted", RoleFile(slowed), "slower", asked))
    # Last, since the profiler stays attached to this process.
    if "profiler" in asked.parts:
        with GpuLock(BACKEND) as card:
            card.share()
            met.append(profiler(card))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
