"""Time `parity changelog check --base` on a 400 KB changelog with 400 KB of configs, start-up included.

Run it as `python benchmarks/changelog.py`. It exits 1 if the check takes 2 s, or misses the planted error.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import yaml

SIZE = 400_000
LIMIT_SECONDS = 2.0
ROUNDS = 5


def image(number: int) -> str:
    return f"lmsysorg/sglang:v0.{number % 9}.{number}-rocm720"


def config(number: int) -> str:
    points = "".join(f"      - {{ tp: {2**n % 15}, ep: 1, conc-start: 4, conc-end: {4 << n} }}\n" for n in range(24))
    return (
        f"model{number}-fp8-sglang:\n  image: {image(number)}\n  model: acme/model{number}\n  framework: sglang\n"
        f"  scenarios:\n    fixed-seq-len:\n    - isl: 8192\n      search-space:\n{points}\n"
    )


def entry(number: int, key: int, described: str) -> str:
    return (
        f"- config-keys:\n    - model{key}-fp8-sglang\n  description:\n"
        f'    - "Update the SGLang image from {image(number + 1)} to {described}"\n'
        f'    - "Set --chunked-prefill-size {number} and widen the sweep, as in sgl-project/sglang#{number}"\n'
        f'    - "The assertion at sglang/srt/layers/moe.py:{number} no longer fires, so the workaround is gone"\n'
        f"  pr-link: https://github.com/acme/bench/pull/{number}\n\n"
    )


def filled(piece: Callable[[int], str]) -> str:
    text, numbers = "", count(1)
    while len(text) < SIZE:
        text += piece(next(numbers))
    return text


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> int:
    configs, changelog = filled(config), filled(lambda number: entry(number, number, image(number)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "configs.yaml").write_text(configs)
        (folder / "log.yaml").write_text(changelog)
        git = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com", "-c", "commit.gpgsign=no"]
        for step in (["init"], ["add", "."], ["commit", "-m", "base"]):
            subprocess.run([*git, *step], cwd=folder, check=True, capture_output=True)
        (folder / "configs.yaml").write_text(configs.replace(image(1), image(9001)))
        (folder / "log.yaml").write_text(changelog + entry(9000, 1, image(9002)))
        command = "changelog check log.yaml --config configs.yaml --base HEAD --pr 9000 --repo acme/bench --json"

        def check() -> None:
            done = subprocess.run([sys.executable, "-m", "parity", *command.split()], cwd=folder, capture_output=True)
            if [problem["code"] for problem in json.loads(done.stdout or "{}").get("problems", ())] != [
                "image-mismatch"
            ]:
                sys.exit(f"The check did not give the one planted error: {(done.stdout + done.stderr).decode()}")

        seconds = median_seconds(check)
    loading = median_seconds(lambda: [yaml.safe_load(text) for text in (configs, changelog) * 2])
    print(f"parity changelog check --base   {seconds:.2f} s (limit {LIMIT_SECONDS:.0f} s)")
    print(f"yaml.safe_load of the same files {loading:.2f} s ({loading / seconds:.1f} times as long)")
    return int(seconds >= LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
