"""Sweep the tiles of the five candidates on this GPU, and show how far each one's `choose_tiles` is from the best.

    python benchmarks/kernels_tune.py [TASK...] [--unlisted 10] [--seed 0] [--case NAME] [--json FILE]

Every core compiles first. Then each choice is checked against the reference and timed as the harness would, briefly.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
from functools import cache
from itertools import product
from pathlib import Path

import torch

from parity.errors import brief
from parity.kernels.files import read_contract, task_names, task_path
from parity.kernels.harness import timing
from parity.kernels.harness.buffers import Slot
from parity.kernels.harness.loading import launching, load_module
from parity.kernels.harness.outputs import read
from parity.kernels.harness.task import KernelTask
from parity.kernels.harness.worker import open_device
from parity.kernels.shapes import shapes_to_time
from parity.store.workspace.root import Workspace

WORKSPACE = Workspace(Path(__file__).resolve().parents[1])
BACKEND = "rocm" if torch.version.hip else "cuda"
OVERLAPS = (False, True) if BACKEND == "cuda" else (False,)
MOE_UP, MOE_DOWN = (16, 2, 3), (128, 256, 2, 2)
# AMD's matrix instructions take at least 16 tokens.
MOE_REST = (8, True) if BACKEND == "cuda" else (16, False)


HGEMM_TILES = [
    *[(16, 16, 256, 2, 5), (16, 32, 256, 2, 4), (16, 64, 128, 4, 6), (16, 128, 128, 4, 4)],
    *[(32, 32, 256, 4, 4), (32, 64, 128, 4, 6)],
    *[(64, 32, 64, 4, 8), (64, 32, 128, 4, 6), (64, 32, 256, 4, 4), (64, 64, 128, 4, 6), (64, 64, 64, 4, 6)],
    *[(64, 128, 128, 4, 4), (64, 128, 64, 4, 4)],
    *[(128, 64, 128, 4, 4), (128, 64, 64, 4, 4), (128, 128, 64, 4, 3), (128, 128, 64, 8, 6), (128, 256, 64, 8, 4)],
]


def hgemm(m, n, k):
    choices = []
    for tile, descriptors, split in product(HGEMM_TILES, OVERLAPS, (1, 2, 3, 4, 6, 10, 16)):
        bm, bn, bk = tile[:3]
        programs = -(-m // bm) * -(-n // bn) * split
        fits = bm <= max(64, 2 * m) and (bm >= 64 or m <= 4 * bm) and (programs <= 1100 or bm == 128)
        if fits and (split == 1 or (16 <= programs <= 280 and k >= 2 * bk * split)):
            choices.append((*tile, descriptors, split))
    return choices


def batched(batch, m, n, k):
    bm = max(32, min(1 << (m - 1).bit_length(), 128))
    tiles, parts = ((64, 256, 4, 3), (128, 128, 4, 3), (128, 128, 8, 3)), ((batch, 1), (4, 2), (1, 2), (1, 3))
    choices = [("separate", bm, *tile, *part, early) for tile, part, early in product(tiles, parts, OVERLAPS)]
    if k <= 1024:
        tiles = (16, k, 4, 1, 16), (16, k, 4, 2, 32), (16, k, 4, 4, 64), (32, k, 8, 3, 32)
        choices += [("resident", bm, *tile, 1, OVERLAPS[-1]) for tile in tiles]
    elif m <= 128:
        shapes = product(((64, 256, 4), (64, 512, 4), (64, 512, 8)), (1, 5, 20), OVERLAPS)
        choices += [("slabs", bm, *tile, 1, span, 1, early) for tile, span, early in shapes]
    return choices


def preshuffle(dtype, m, n, k):
    if m <= 64:
        shapes = product((16, 32, 64), (16, 32, 64), (128, 256), (1, 2, 4), (4, 5, 6), [False])
    else:
        tiles = (64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (256, 64, 4), (256, 128, 8)
        shapes = ((bm, bn, 128, warps, *rest) for (bm, bn, warps), *rest in product(tiles, (3, 4), (False, True)))
    return list(shapes)


def moe(tokens, width, inner, experts, top_k):
    # The two kernels do not affect each other, so each is varied alone.
    ups = [(*up, *MOE_DOWN) for up in product((16, 32, 64), (2, 4), (2, 3, 5))]
    downs = [(*MOE_UP, *down) for down in product((32, 64, 128), (256, 1024), (2, 4), (2, 4))]
    return [(*choice, *MOE_REST) for choice in ups + downs]


def mla(seqs, queries, heads, rank, page, length):
    spans = (16, 16), (32, 32), (32, 64), (64, 64), (64, 128)
    choices = [(rows, *span, merged, OVERLAPS[-1]) for rows, span, merged in product((16, 32), spans, {64, 128, rank})]
    return [choice for choice in choices if choice[0] <= queries * heads]


SPACES = {
    "hgemm": hgemm,
    "batched-int8-gemm": batched,
    "int8-preshuffle-gemm": preshuffle,
    "fp8-fused-moe": moe,
    "mla-decode": mla,
}


@cache
def module(task, role):
    sys.path.append(str(WORKSPACE.root / task_path(task)))
    return load_module(WORKSPACE.root / task_path(task, f"{role}.py"))


@cache
def opened(task, device):
    return KernelTask(WORKSPACE.root / task_path(task), read_contract(WORKSPACE, task), torch.device(device), seed=1)


@cache
def shapes_of(task, case):
    meta = opened(task, "meta")
    return meta.inputs(case, "") | {"out": torch.empty(meta.output_shape(case), dtype=torch.bfloat16, device="meta")}


def compile_one(job):
    arch, task, case, choice = job
    candidate = module(task, "candidate")
    candidate.choose_tiles = lambda *_: candidate.Tiles(*choice)
    try:
        for kernel, grid, arguments, options in candidate.launches(arch, **shapes_of(task, case)):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            compiled[grid]  # loads it, which checks its shared memory and counts its spills
            if compiled.n_spills:
                return "spills"
    except Exception as error:
        return brief(error, 40)
    return None


def slots_of(task, case):
    slots = [Slot(task.draw(case, "0"))]
    return slots + [Slot(task.draw(case, str(n))) for n in range(1, timing.slots_for(slots[0].size))]


@cache
def capturing():
    """A stream, and a graph whose memory the others share. torch's own way to capture takes far longer."""
    with torch.cuda.graph(keeper := torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")
    return torch.cuda.Stream(), keeper


def replay_of(task, kernel, slots):
    def call(slot):
        if task.contract.reset_output:
            slot.outputs["out"].zero_()
        kernel(**slot.arguments())

    (stream, keeper), graph = capturing(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call(slots[0])
        graph.capture_begin(keeper.pool())
        for slot in slots:
            call(slot)
        graph.capture_end()
    torch.cuda.synchronize()
    return graph.replay


def microseconds(task, kernel, slots):
    """None for a kernel that misses the gate."""
    contract, replay = task.contract, replay_of(task, kernel, slots)
    slots[0].reset()
    times = [timing.timed(replay)() / len(slots) for _ in range(4)]
    reading = read(slots[0].outputs["out"], slots[0].draw.answers["out"])
    return statistics.median(times[1:]) if contract.gate.passes(reading) else None


def sweep(arch, name, case, choices):
    task, candidate = opened(name, "cuda"), module(name, "candidate")
    slots, kernel, rule = slots_of(task, case)[:12], launching(candidate.launches, arch), candidate.choose_tiles
    baseline, ruled = microseconds(task, module(name, "baseline").run, slots), microseconds(task, kernel, slots)
    times = {}
    for choice in choices:
        candidate.choose_tiles = lambda *_, choice=choice: candidate.Tiles(*choice)
        times[choice] = microseconds(task, kernel, slots)
    candidate.choose_tiles = rule
    ranked = sorted((time, choice) for choice, time in times.items() if time)
    best = "".join(f"{time:.2f} us {choice}" for time, choice in ranked[:1])
    wrong = len(times) - len(ranked)
    print(f"{name} {case}: baseline {baseline or 0:.2f}, rule {ruled or 0:.2f}, best {best}; {wrong} wrong", flush=True)
    return {"task": name, "case": case, "baseline": baseline, "rule": ruled, "ranked": ranked}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=task_names(WORKSPACE))
    parser.add_argument("--unlisted", type=int, default=10, help="Shapes to draw from each contract's range.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", action="append", default=[], help="One more shape, such as m=8,n=4096,k=4096.")
    parser.add_argument("--json", type=Path, help="Write every time here.")
    asked = parser.parse_args()
    arch, spaces = open_device(BACKEND)[1], {}
    for task in asked.tasks:
        contract = read_contract(WORKSPACE, task)
        for case in (*contract.cases, *asked.case, *shapes_to_time(contract, BACKEND, asked.seed, asked.unlisted)):
            spaces[task, case] = SPACES[task](**contract.parameters(case))
    # In this order, the shapes that share a compiled kernel go to the same process.
    jobs = sorted(
        ((arch, *key, choice) for key, choices in spaces.items() for choice in choices), key=lambda job: job[1::2]
    )
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        errors = dict(zip(jobs, pool.map(compile_one, jobs), strict=True))
    print(f"compiled {len(jobs)} choices; refused: {set(filter(None, errors.values())) or 'none'}", flush=True)
    results = []
    for (task, case), choices in spaces.items():
        results.append(sweep(arch, task, case, [one for one in choices if not errors[arch, task, case, one]]))
        if asked.json:
            asked.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
