"""Time `parity check` against a real llama-server, beside a script that calls generate() a prompt at a time.

    python -m benchmarks.check [--rounds 1] [--threads 2]

Both use SmolLM2-135M-Instruct and the same 16 prompts of up to 32 tokens, and the server has it in float16. A check is
charged for every moment at which the server has no request. A first check starts with an empty cache.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import httpx
from huggingface_hub.constants import HF_HOME

from benchmarks.server_overhead import Relay, covered
from parity.store.host.machine import cpu_name
from parity.store.workspace.pins import resolve
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row
from testkit import llama
from testkit.models import SMOLLM2
from testkit.project import CHECKOUT

ROW = "smollm2"
PEER = "generate(), a prompt at a time"
FIRST, SECOND = "first check", "second check"
FAULTY = "first check of theta 15% too high, with its cause"
EVERY_STAGE = "first check with every stage"
MOST = {FIRST: 1.0, SECOND: 0.35}


@contextmanager
def relayed(gguf, *flags, threads):
    with llama.running(gguf, *flags, threads=threads) as url, Relay(int(url.rpartition(":")[2])) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()


def timed(*arguments, **variables):
    started = time.perf_counter()
    argv = [sys.executable, *map(str, arguments)]
    done = subprocess.run(argv, cwd=CHECKOUT, env=os.environ | variables, capture_output=True, text=True)
    return time.perf_counter() - started, done


def check(relay, cache, causes, stages=("--stages", "model")):
    """Return the seconds of one check less the server's, after making sure that it came to the right answer."""
    relay.spans.clear()
    options = ["--model", SMOLLM2, "--prompts", f"specs/prompts/{ROW}/short.jsonl", "--json", *stages]
    url = f"http://127.0.0.1:{relay.server_address[1]}"
    # The hub's cache lies under XDG_CACHE_HOME too, and downloading is no part of either side's time.
    seconds, done = timed("-m", "parity", "check", "--url", url, *options, XDG_CACHE_HOME=cache, HF_HOME=HF_HOME)
    if done.returncode != (1 if causes else 0):
        sys.exit(f"the check exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    [result] = json.loads(done.stdout)["results"]
    if [each["cause"] for each in result["causes"][:1]] != causes:
        sys.exit(f"the check named {result['causes']}, and not {causes}")
    for each in result["causes"][:1]:
        print(f"named {each['cause']}: {each['summary']}\n")
    return seconds - covered(relay.spans)


def generated(relay):
    metrics = httpx.get(f"http://127.0.0.1:{relay.server_address[1]}/metrics", trust_env=False).text
    return int(re.search(r"(?m)^llamacpp:tokens_predicted_total (\d+)", metrics)[1])


def generate(folder):
    seconds, done = timed("benchmarks/speed.py", "cpu", "--row", ROW, "--script", folder)
    if done.returncode:
        sys.exit(f"the script failed:\n{done.stderr}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2, help="The server's.")
    given = parser.parse_args()
    workspace, times = Workspace(CHECKOUT), defaultdict(list)
    folder = resolve(workspace, read_row(workspace, ROW).model).paths["config.json"].parent
    theta = json.loads((folder / "config.json").read_text())["rope_theta"]
    with tempfile.TemporaryDirectory() as scratch:
        gguf = llama.convert(folder, Path(scratch, "model.gguf"), dtype="float16")
        with relayed(gguf, "-c", "8192", "--metrics", threads=given.threads) as relay:
            for number in range(given.rounds):
                times[PEER].append(generate(folder))
                for name in (FIRST, SECOND):
                    times[name].append(check(relay, f"{scratch}/cache-{number}", []))
                before = generated(relay)
                times[EVERY_STAGE].append(check(relay, f"{scratch}/cache-all-{number}", [], stages=()))
                print(f"with every stage, the server generated {generated(relay) - before:,} tokens")
        with relayed(gguf, "--rope-freq-base", str(1.15 * theta), threads=given.threads) as relay:
            times[FAULTY].append(check(relay, f"{scratch}/cache-faulty", ["rope-theta"]))
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(f"{len(os.sched_getaffinity(0))} cores of {cpu_name()}\n")
    print("| Process | Seconds | Share of the script's time | At most |\n|---|--:|--:|--:|")
    for name, seconds in medians.items():
        print(f"| {name} | {seconds:.1f} | {seconds / medians[PEER]:.2f} | {MOST.get(name, '')} |")
    print(f"\nEvery stage takes {medians[EVERY_STAGE] / medians[FIRST]:.2f} times the stage `model` alone.")
    return any(medians[name] > most * medians[PEER] for name, most in MOST.items())


if __name__ == "__main__":
    sys.exit(main())
