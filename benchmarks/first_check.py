"""Time a first `parity check` against a real llama-server, beside that of another checkout of parity.

    python -m benchmarks.first_check OTHER_CHECKOUT [--only granite|ids] [--threads 2]

Granite is checked with log-probabilities and SmolLM2 from its IDs alone, both in float16 and with an empty cache. A
check's own time is every moment at which the server has no request. This checkout must then fail a wrong RoPE theta.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from benchmarks.check import relayed
from benchmarks.server_overhead import covered
from parity.store.host.machine import cpu_name
from parity.store.workspace.pins import make_pin, resolve
from parity.store.workspace.root import Workspace
from testkit import llama
from testkit.models import SMOLLM2
from testkit.project import CHECKOUT

CHECKS = {"granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", []), "ids": (SMOLLM2, ["--no-logprobs"])}


def check(checkout, relay, name, cache):
    """Return a check's result, its seconds in all and less the server's, and its peak memory in GB."""
    relay.spans.clear()
    model, flags = CHECKS[name]
    url = f"http://127.0.0.1:{relay.server_address[1]}"
    argv = [sys.executable, "-m", "parity", "check", "--model", model, "--url", url, "--json", *flags]
    argv += ["--stages", "model"] if Path(checkout, "parity/run/stages").is_dir() else []
    variables = os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": HF_HOME}
    started = time.perf_counter()
    child = subprocess.Popen(argv, cwd=checkout, env=variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    printed = json.loads(child.stdout.read())
    peak = os.wait4(child.pid, 0)[2].ru_maxrss / 1e6
    seconds = time.perf_counter() - started
    if "error" in printed:
        sys.exit(f"{checkout}: {printed['error']}")
    return printed["results"][0], seconds, seconds - covered(relay.spans), peak


def compare(name, other, threads, scratch):
    workspace = Workspace(scratch)
    config = resolve(workspace, make_pin(workspace, CHECKS[name][0], None, False)).paths["config.json"]
    gguf = llama.convert(config.parent, scratch / "model.gguf", dtype="float16")
    with relayed(gguf, threads=threads) as relay:
        for label, checkout in (("other", other), ("this", CHECKOUT)):
            result, whole, own, peak = check(checkout, relay, name, scratch / label)
            print(f"| {name} | {label} | {result['verdict']} | {whole:.0f} | {own:.0f} | {peak:.2f} |", flush=True)
    theta = 1.3 * json.loads(config.read_text())["rope_theta"]
    with relayed(gguf, "--rope-freq-base", str(theta), threads=threads) as relay:
        result, *_ = check(CHECKOUT, relay, name, scratch / "this")
    causes = [each["summary"] for each in result["causes"][:1]]
    print(f"| {name}, theta 30% too high | this | {result['verdict']}: {', '.join(causes)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--only", choices=CHECKS)
    parser.add_argument("--threads", type=int, default=2, help="The server's.")
    given = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores of {cpu_name()}\n")
    print("| Check | Checkout | Verdict | Seconds | Its own | Peak GB |\n|---|---|---|--:|--:|--:|")
    for name in [given.only] if given.only else CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, given.other, given.threads, Path(scratch))


if __name__ == "__main__":
    main()
