"""Sweep the tiles of the five candidates on this GPU, and print the best. --write puts them in their TUNED tables.

    python benchmarks/kernels_tune.py [TASK...] [--write] [--json FILE]

Every core compiles first. Then each choice is checked against the reference and timed as the harness would, briefly.
"""

import argparse
import json
import multiprocessing
import os
import re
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
from parity.workspace.root import Workspace

WORKSPACE = Workspace(Path(__file__).resolve().parents[1])
BACKEND = "rocm" if torch.version.hip else "cuda"
OVERLAPS = (False, True) if BACKEND == "cuda" else (False,)
MOE_UP, MOE_DOWN = (16, 2, 3), (128, 256, 2, 2)
# AMD's matrix instructions take at least 16 tokens.
MOE_REST = (8, True) if BACKEND == "cuda" else (16, False)


def hgemm(m, n, k):
    choices = []
    shapes = (32, 32), (64, 32), (64, 64), (128, 32), (128, 64), (128, 128)
    for (bm, bn), (bk, stages), split in product(shapes, ((64, 8), (128, 3), (128, 6), (256, 4)), (1, 2, 4, 8, 10, 20)):
        programs = -(-m // bm) * -(-n // bn) * split
        if bm <= m and k % (bk * split) == 0 and 64 <= programs <= 272 and (bm + bn) * bk * stages * 2 < 227_000:
            overlap = split > 1 and BACKEND == "cuda"
            choices.append((bm, bn, bk, split, 8 if bn == 128 else 4, stages, overlap))
    return (m, n, k), choices


def batched(batch, m, n, k):
    bm = min(m, 128)
    tiles, parts = ((64, 256, 4, 3), (128, 128, 4, 3), (128, 128, 8, 3)), ((batch, 1), (4, 2), (1, 2), (1, 3))
    choices = [("separate", bm, *tile, *part, early) for tile, part, early in product(tiles, parts, OVERLAPS)]
    if k <= 1024:
        tiles = (16, k, 4, 1, 16), (16, k, 4, 2, 32), (16, k, 4, 4, 64), (32, k, 8, 3, 32)
        choices += [("resident", bm, *tile, 1, OVERLAPS[-1]) for tile in tiles]
    elif m <= 128:
        shapes = product(((64, 256, 4), (64, 512, 4), (64, 512, 8)), (1, 5, 20), OVERLAPS)
        choices += [("slabs", m, *tile, 1, span, 1, early) for tile, span, early in shapes]
    return (m, n, k), choices


def preshuffle(dtype, m, n, k):
    if m <= 64:
        shapes = product({min(m, 32), m}, (16, 32, 64), (128, 256), (1, 2, 4), (4, 5, 6), [False])
    else:
        tiles = (64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (256, 64, 4), (256, 128, 8)
        shapes = ((bm, bn, 128, warps, *rest) for (bm, bn, warps), *rest in product(tiles, (3, 4), (False, True)))
    return (dtype, m, n, k), list(shapes)


def moe(tokens, width, inner, experts, top_k):
    # The two kernels do not affect each other, so each is varied alone.
    ups = [(*up, *MOE_DOWN) for up in product((16, 32, 64), (2, 4), (2, 3, 5))]
    downs = [(*MOE_UP, *down) for down in product((32, 64, 128), (256, 1024), (2, 4), (2, 4))]
    return (tokens, width), [(*choice, *MOE_REST) for choice in ups + downs]


def mla(seqs, queries, heads, rank, page, length):
    spans = (16, 16), (32, 32), (32, 64), (64, 64), (64, 128)
    choices = [(rows, *span, merged, OVERLAPS[-1]) for rows, span, merged in product((16, 32), spans, {64, 128, rank})]
    return (seqs, queries * heads, rank, length), [choice for choice in choices if choice[0] <= queries * heads]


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
    arch, task, case, key, choice = job
    candidate = module(task, "candidate")
    candidate.TUNED[arch, *key] = candidate.Tiles(*choice)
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


def replay_of(task, kernel, slots):
    def calls():
        for slot in slots:
            if task.contract.reset_output:
                slot.outputs["out"].zero_()
            kernel(**slot.arguments())

    calls()
    return timing.captured(calls)


def microseconds(task, kernel, slots):
    """None for a kernel that misses the gate."""
    contract, replay = task.contract, replay_of(task, kernel, slots)
    slots[0].reset()
    times = [timing.timed(replay)() / len(slots) for _ in range(9)]
    reading = read(slots[0].outputs["out"], slots[0].draw.answers["out"])
    return statistics.median(times[2:]) if isinstance(reading, float) and reading <= contract.gate.limit else None


def sweep(arch, name, case, key, choices):
    task, candidate = opened(name, "cuda"), module(name, "candidate")
    slots = slots_of(task, case)
    baseline, times = microseconds(task, module(name, "baseline").run, slots), {}
    for choice in choices:
        candidate.TUNED[arch, *key] = candidate.Tiles(*choice)
        times[choice] = microseconds(task, launching(candidate.launches, arch), slots)
    ranked = sorted((time, choice) for choice, time in times.items() if time)
    leaders = "; ".join(f"{time:.2f} us {choice}" for time, choice in ranked[:2])
    print(f"{name} {key}: baseline {baseline or 0:.2f} us; {leaders}; {len(times) - len(ranked)} wrong", flush=True)
    return {"task": name, "key": key, "baseline": baseline, "ranked": ranked}


def write_table(arch, name, results):
    """Other architectures keep their entries."""
    path = WORKSPACE.root / task_path(name, "candidate.py")
    table = {key: tuple(tiles) for key, tiles in load_module(path).TUNED.items()}
    table |= {(arch, *each["key"]): best(each) for each in results if each["task"] == name and each["ranked"]}
    lines = "".join(f"    {key}: Tiles{tiles},\n" for key, tiles in table.items()).replace("'", '"')
    path.write_text(re.sub(r"(?ms)^TUNED = \{.*?\}$", f"TUNED = {{\n{lines}}}", path.read_text(), count=1))


def best(result):
    choices = [choice for _, choice in result["ranked"]]
    if result["task"] != "fp8-fused-moe":
        return choices[0]
    up = next(choice[:3] for choice in choices if choice[3:7] == MOE_DOWN)
    return up + next(choice[3:] for choice in choices if choice[:3] == MOE_UP)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=task_names(WORKSPACE))
    parser.add_argument("--json", type=Path, help="Write every time here.")
    parser.add_argument("--write", action="store_true", help="Change the candidates.")
    asked = parser.parse_args()
    arch = open_device(BACKEND)[1]
    spaces = [
        (task, case, *SPACES[task](**parameters))
        for task in asked.tasks
        for case, parameters in read_contract(WORKSPACE, task).cases.items()
    ]
    jobs = [(arch, task, case, key, choice) for task, case, key, choices in spaces for choice in choices]
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        errors = dict(zip(jobs, pool.map(compile_one, jobs, chunksize=2), strict=True))
    print(f"compiled {len(jobs)} choices; refused: {set(filter(None, errors.values())) or 'none'}", flush=True)
    results = []
    for task, case, key, choices in spaces:
        results.append(sweep(arch, task, case, key, [one for one in choices if not errors[arch, task, case, key, one]]))
        if asked.json:
            asked.json.write_text(json.dumps(results))
        if asked.write:
            write_table(arch, task, results)


if __name__ == "__main__":
    main()
