"""Time parity beside transformers' generate(), on a row's 16 short prompts of 32 tokens in float32.

    python benchmarks/speed.py cpu     whole processes, on smollm2; also start-up and peak memory
    python benchmarks/speed.py cuda    decoding and judging in one warm process, on qwen3-seeded

Each contender's IDs must equal the oracle's. The contenders take turns, and the median round is reported.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).parents[1]
CASE = "short"
ONE, BATCHED = "generate(), a prompt at a time", "generate(), batched"
REQUIRED = {"cpu": {ONE: 4, BATCHED: 1}, "cuda": {ONE: 40, BATCHED: 3.5}, "rocm": {ONE: 40, BATCHED: 3.5}}


def generate(model: Any, row: str, batched: bool) -> None:
    import torch

    oracle = json.loads((CHECKOUT / f"goldens/{row}/oracle.json").read_text())
    prompts = [prompt for prompt in oracle["prompts"] if prompt["case"] == CASE]
    for batch in [prompts] if batched else [[prompt] for prompt in prompts]:
        width = max(len(prompt["prompt_ids"]) for prompt in batch)
        padded = [[-1] * (width - len(prompt["prompt_ids"])) + prompt["prompt_ids"] for prompt in batch]
        ids = torch.tensor(padded, device=model.device)
        options = {"max_new_tokens": batch[0]["tokens"], "do_sample": False, "pad_token_id": 0}
        made = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)[:, width:].tolist()
        for prompt, tokens in zip(batch, made, strict=True):
            if tokens[: len(prompt["output"])] != [token for token, _ in prompt["output"]]:
                raise SystemExit("generate() does not give the oracle's IDs")


def plain_script(folder: str, row: str, batched: bool) -> None:
    """What a user's own check does. It is spared loading the tokenizer."""
    from transformers import AutoModelForCausalLM

    generate(AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), row, batched)


def race(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) for name, each in times.items()}


def process(*arguments: object, allowed: tuple[int, ...] = (0,)) -> float:
    """Run Python, and give its peak memory in MB."""
    argv = [sys.executable, *map(str, arguments)]
    child = subprocess.Popen(argv, cwd=CHECKOUT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in allowed:
        raise SystemExit(f"{' '.join(argv)} failed")
    return usage.ru_maxrss / 1024


def whole_processes(row: str, rounds: int) -> dict[str, float]:
    from parity.store.workspace.pins import resolve
    from parity.store.workspace.root import Workspace
    from parity.store.workspace.rows import read_row

    workspace = Workspace(CHECKOUT)
    folder = resolve(workspace, read_row(workspace, row).model).paths["config.json"].parent
    run = ("-m", "parity", "run", row, "--backend", "cpu", "--no-record")
    print(f"peak memory: {process(*run, '--case', CASE):.0f} MB, and {process(*run):.0f} MB with every case")
    light = race(
        {
            "import torch": lambda: process("-c", "import torch"),
            "parity --help": lambda: process("-m", "parity", "--help"),
            "parity status": lambda: process("-m", "parity", "status", allowed=(0, 1)),
        },
        3 * rounds,
    )
    for name, seconds in light.items():
        print(f"{name:32}{seconds:7.2f} s {seconds / light['import torch']:6.2f} of `import torch`")
    script = (__file__, "cpu", "--row", row, "--script", folder)
    contenders = {
        ONE: lambda: process(*script),
        BATCHED: lambda: process(*script, "--batched"),
        "parity": lambda: process(*run, "--case", CASE),
    }
    return race(contenders, rounds)


def warm_process(row: str, backend: str, rounds: int) -> dict[str, float]:
    from parity.engines.follow import follow
    from parity.judge.verdict import judge
    from parity.run.measure import LoadedTarget
    from parity.store.workspace.root import Workspace
    from parity.store.workspace.rows import read_job

    workspace = Workspace(CHECKOUT)
    subject = LoadedTarget.load(read_job(workspace, row, backend))

    def check() -> None:
        """This captures its graph anew each time, as a real run does."""
        trace = follow(engine, subject.oracle.golden.prompts, subject.prompts([CASE]))
        if problems := judge(subject.oracle, subject.target, trace).problems:
            raise SystemExit(f"parity fails: {problems[0].message}")

    with subject.engine() as engine:
        model = engine.model
        contenders = {"parity": check, BATCHED: lambda: generate(model, row, True)}
        cold = race(contenders, 1)["parity"]
        times = race(contenders, 3 * rounds) | race({ONE: lambda: generate(model, row, False)}, 1)
        ran = engine.identity()
    print(f"{ran.device['name']}, {ran.runtime['path']} path; the first call, with warm-up, took {cold:.2f} s")
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=REQUIRED)
    parser.add_argument("--row")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--script", help=argparse.SUPPRESS)
    parser.add_argument("--batched", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.script:
        plain_script(given.script, given.row, given.batched)
        return 0
    if given.backend == "cpu":
        times = whole_processes(given.row or "smollm2", given.rounds)
    else:
        times = warm_process(given.row or "qwen3-seeded", given.backend, given.rounds)
    print(f"{'parity':32}{times['parity']:7.2f} s")
    for name, wanted in REQUIRED[given.backend].items():
        print(
            f"{name:32}{times[name]:7.2f} s {times[name] / times['parity']:6.2f}x parity's time (required: {wanted}x)"
        )
    return any(times[name] < wanted * times["parity"] for name, wanted in REQUIRED[given.backend].items())


if __name__ == "__main__":
    sys.exit(main())
