"""Measure a capture on a CPU, as a whole process.

    python -m benchmarks.capture speed CHECKOUT    capture `smollm2` with this code and with another checkout's
    python -m benchmarks.capture memory            the peak for SmolLM2-360M, above that of a tiny model

The peak is the largest resident set, which includes the mapped checkpoint.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testkit.project import CHECKOUT, Project

MOST_MEMORY = 1.6


def parity(code: Path, workspace: Path, *arguments: object) -> tuple[float, int]:
    """Run a checkout's parity, and return its seconds and its peak in bytes."""
    started = time.perf_counter()
    argv = [sys.executable, "-m", "parity", "-C", *map(str, (workspace, *arguments))]
    _, status, usage = os.wait4(subprocess.Popen(argv, cwd=code, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{' '.join(argv)} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def speed(scratch: Path, other: Path, source: Path, row: str) -> bool:
    seconds = {}
    for name, code in (("other", other), ("this", CHECKOUT)):
        for folder in ("models", "specs"):
            shutil.copytree(source / folder, scratch / name / folder)
        seconds[name], peak = parity(code, scratch / name, "golden", "capture", row)
        print(f"{code}: {seconds[name]:.1f} s, peak {peak / 1e6:.0f} MB", flush=True)
    print(f"this checkout takes {seconds['this'] / seconds['other']:.2f} times as long")
    return seconds["this"] <= seconds["other"]


def memory(scratch: Path, model: str) -> bool:
    from parity.store.workspace.pins import resolve
    from parity.store.workspace.root import Workspace
    from parity.store.workspace.rows import read_row

    root = Project.new(scratch / "project").root
    # A child's peak starts from its parent's, so this process must not import torch.
    script = f"from testkit.models import save_tiny; save_tiny({str(scratch / 'tiny')!r})"
    subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, check=True)
    _, base = parity(CHECKOUT, root, "add", "tiny", "--model", scratch / "tiny")
    _, peak = parity(CHECKOUT, root, "add", "large", "--model", model)
    paths = resolve(Workspace(root), read_row(Workspace(root), "large").model).paths
    size = sum(path.stat().st_size for name, path in paths.items() if name.endswith(".safetensors"))
    print(f"peak {peak / 1e6:.0f} MB, and {base / 1e6:.0f} MB for a tiny model")
    print(f"that is {(peak - base) / size:.2f} times the checkpoint of {size / 1e6:.0f} MB (required: {MOST_MEMORY})")
    return peak - base <= MOST_MEMORY * size


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = parser.add_subparsers(dest="task", required=True)
    timed = tasks.add_parser("speed")
    timed.add_argument("checkout", type=Path)
    timed.add_argument("--workspace", type=Path, default=CHECKOUT)
    timed.add_argument("--row", default="smollm2")
    tasks.add_parser("memory").add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.task == "memory":
            return not memory(Path(scratch), given.model)
        return not speed(Path(scratch), given.checkout, given.workspace, given.row)


if __name__ == "__main__":
    sys.exit(main())
