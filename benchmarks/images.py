"""Measure the stage `images`.

    python -m benchmarks.images tiny [--runs 52]
    python -m benchmarks.images llama [--server PROGRAM] [--only mean]

`tiny` plants each fault in a stand-in server, and then runs correct ones. `llama` checks a real llama-server with
SmolVLM-256M, as converted and with a wrong mean or deviation in its mmproj file. It also takes apart the difference on
one image of 2048x512.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from parity.engines.transcripts.transcript import transcripts_of
from parity.explain.images.trials import ImageTrial
from parity.reference.images.variants import image_faults
from parity.reference.model import Reference
from parity.reference.transcripts.scorer import Scorer
from parity.store.records.sampler import Sampler
from parity.store.records.target_table import make_target
from parity.store.workspace.pins import make_pin, resolve
from parity.store.workspace.root import Workspace
from testkit import llama
from testkit.project import Project
from testkit.tools import need_tool
from testkit.vision import FAMILIES, RIGHT, WRONG, VisionServer, image_part, save_vision_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DTYPES = ("float32", "bfloat16")
PLANTED = {"mean": ("image_mean", 0.35), "deviation": ("image_std", 0.3)}


def check(folder, model, url, *more):
    return Project(folder).parity("check", "--model", model, "--url", url, "--stages", "images", "--json", *more).result


def tiny(folder, runs):
    for family, dtype in itertools.product(FAMILIES, DTYPES):
        model, outcomes = save_vision_model(folder / family, family), Counter()
        with VisionServer(model, dtype=dtype) as server:
            for fault, words in WRONG.items():
                server.faults = {fault}
                result = check(folder, model, server.url, "--dtype", dtype)
                [cause] = result["causes"] or [{"cause": f"missed ({result['verdict']})", "summary": ""}]
                outcome = "named" if words in cause["summary"] else cause["cause"]
                outcomes[outcome] += 1
                if outcome != "named":
                    print(f"  {fault}: {outcome}: {cause['summary']}")
            start = time.monotonic()
            for way in itertools.islice(itertools.cycle(RIGHT), runs // 4):
                server.faults = {way}
                outcomes[f"correct, {check(folder, model, server.url, '--dtype', dtype)['verdict']}"] += 1
        print(f"{family}, {dtype}: {dict(outcomes)}; {(time.monotonic() - start) / (runs // 4):.1f} s a correct run")


def planted(source, path, key, value):
    import gguf

    field = gguf.GGUFReader(shutil.copy(source, path), "r+").fields[f"clip.vision.{key}"]
    for index in field.data:
        field.parts[index][0] = value
    return path


def take_apart(workspace, pin, url):
    """Print the drift on one image of 2048x512, as the reference is given each of llama.cpp's two differences."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (128, 512, 3), np.uint8)).resize((2048, 512), 0)
    messages = [{"role": "user", "content": [image_part(image), {"type": "text", "text": "Describe this image."}]}]
    request = {"messages": messages, "temperature": 0, "max_tokens": 24, "logprobs": True, "top_logprobs": 5}
    response = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=900, trust_env=False).json()
    with Reference(workspace, pin) as reference:
        scorer = Scorer(reference, make_target("llama-cpp", "cpu", "float16", url=url))
        reply = scorer.tokenized(transcripts_of(request, response, "one image")[0], Sampler())
        usual = ImageTrial(reply, scorer.scored([reply])[0])
        faults = list(image_faults(scorer.prompter.processor.settings, "<image>", "<image>"))
        space, resizing = (next(each for each in faults if each.kind == kind) for kind in ("marks", "filter"))
        print(f"the server counts {reply.transcript.prompt_count} tokens; noise {usual.scored.rounding.level[0]:.3f}")
        given = {"nothing": (), "the space": (space,), "the resizing": (resizing,), "both": (space, resizing)}
        for name, variants in given.items():
            trial = usual.under(scorer, variants)
            other = f"{np.count_nonzero(trial.scored.chosen)} of {len(reply)} tokens differ"
            print(f"  given {name}: {len(trial.ids)} tokens, {trial.drift:.3f} nats, {other}")


def real(folder, program, only):
    workspace = Workspace(folder)
    pin = make_pin(workspace, SMOLVLM, None, False)
    text, tower = folder / "text.gguf", folder / "mmproj.gguf"
    converter = [sys.executable, need_tool("convert_hf_to_gguf.py", ".tools/converter"), resolve(workspace, pin).folder]
    for path, flags in ((text, []), (tower, ["--mmproj"])):
        subprocess.run([*converter, *flags, "--outtype", "f16", "--outfile", path], check=True, capture_output=True)
    llama.llama_server = lambda: program or need_tool("llama-server")
    for name in only or ("one-image", "converted", *PLANTED):
        file = planted(tower, folder / f"{name}.gguf", *PLANTED[name]) if name in PLANTED else tower
        with llama.running(text, "--mmproj", str(file), "--metrics") as url:
            if name == "one-image":
                take_apart(workspace, pin, url)
                continue
            start, result = time.monotonic(), check(folder, SMOLVLM, url)
            lines = (line.split() for line in httpx.get(f"{url}/metrics", trust_env=False).text.splitlines())
            own = sum(float(line[1]) for line in lines if line[0].endswith("seconds_total"))
            print(f"{name}: {result['verdict']} in {time.monotonic() - start:.0f} s, {own:.0f} s of them the server's")
            print(json.dumps([each["evidence"] for each in result["causes"]], indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tiny", "llama"])
    parser.add_argument("--runs", type=int, default=52)
    parser.add_argument("--server")
    parser.add_argument("--only", action="append", choices=["one-image", "converted", *PLANTED])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.part == "tiny":
            tiny(Path(scratch), options.runs)
        else:
            real(Path(scratch), options.server, options.only)
