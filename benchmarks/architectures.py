"""Count false alarms: run transformers itself against the oracle of each test architecture, on all built-in cases.

    python -m benchmarks.architectures FOLDER [--seeds N ...] [--names NAME ...]

Each model runs in float32 and bfloat16, with its usual attention (SDPA, where it has that) and with eager attention.
Results are kept in FOLDER. An interrupted run goes on where it stopped, and several runs can share out the seeds.
"""

import argparse
import json
import sys
import tempfile
from itertools import product
from pathlib import Path

from parity.host.words import table
from testkit.architectures import NAMES, save_architecture
from testkit.blocked_attention import blocked_eager_attention
from testkit.project import Project

SEEDS = range(104, 109)
"""No limit was set with these in view."""
DTYPES = ("float32", "bfloat16")
ATTENTIONS = ("usual", "eager")


def measure(name: str, seed: int) -> list[dict]:
    """Add one model as a row, run its targets, and return each verdict with the limit that came closest."""
    with tempfile.TemporaryDirectory() as scratch, blocked_eager_attention():
        project, runs = Project.new(Path(scratch, "project")), []
        project.parity("add", "row", "--model", save_architecture(Path(scratch, "model"), name, seed), expect=0)
        for dtype, attention in product(DTYPES, ATTENTIONS):
            if attention == "eager" and runs[-1]["attention"] == "eager":
                continue
            chosen = {"attention": "eager"} if attention == "eager" else {}
            project.set_target("row", target := f"{attention}-{dtype}", engine="transformers", dtype=dtype, **chosen)
            result = project.parity("run", "row", "--target", target, "--only", "--json").result
            receipt = project.receipt(result["receipt"])
            judgement = receipt["judgement"]
            closest = max(judgement["checks"], key=lambda check: check["value"] / check["limit"])
            runs.append(
                {
                    "name": name,
                    "seed": seed,
                    "dtype": dtype,
                    "attention": receipt["identity"]["runtime"]["attention"],
                    "verdict": result["verdict"],
                    "used": closest["value"] / closest["limit"],
                    "closest": closest,
                    "problems": judgement.get("problems", []),
                }
            )
    return runs


def summary(runs: list[dict]) -> list[str]:
    rows = [["dtype", "attention", "runs", "not passed", "closest to a limit"]]
    for key in sorted({(run["dtype"], run["attention"]) for run in runs}):
        group = [run for run in runs if (run["dtype"], run["attention"]) == key]
        worst = max(group, key=lambda run: run["used"])
        closest = f"{worst['used']:.0%} of {worst['closest']['name']} ({worst['name']}, seed {worst['seed']})"
        rows.append([*key, str(len(group)), str(sum(run["verdict"] != "pass" for run in group)), closest])
    return table(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES, metavar="NAME")
    arguments, runs = parser.parse_args(), []
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for seed, name in product(arguments.seeds, arguments.names):
        if not (path := arguments.folder / f"{name}-{seed}.json").exists():
            path.write_text(json.dumps(measure(name, seed)))
        runs += (own := json.loads(path.read_text()))
        print(name, seed, *(f"{run['verdict']} {run['used']:.0%}" for run in own), sep="  ", flush=True)
    print(*summary(runs), sep="\n")
    return int(any(run["verdict"] != "pass" for run in runs))


if __name__ == "__main__":
    sys.exit(main())
