"""What `parity audit` catches, how often it raises a false alarm, and what it costs.

python -m benchmarks.audit write FOLDER     SmolLM2's replies with each fault, as text alone
python -m benchmarks.audit faults FOLDER    audits them, beside a rule on the mean log-probability
python -m benchmarks.audit alarms           correct samplers on tiny models
python -m benchmarks.audit speed FOLDER     beside a plain forward pass, and with ten times the transcripts
python -m benchmarks.audit served GGUF      SmolLM2's replies from a real llama-server
python -m benchmarks.audit large FOLDER     the same for random weights in the shape of an 8B model, on a GPU
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import torch

from benchmarks.large_models import SHAPES, save_random
from parity.engines.transcripts.files import TranscriptFiles
from parity.engines.transcripts.transcript import Transcript, transcripts_of
from parity.judge.constants import FALSE_ALARMS
from parity.run.stages.auditor import Auditor
from parity.store.records.sampler import Sampler
from testkit import llama
from testkit.chat_server import save_tiny_chat
from testkit.models import SMOLLM2, byte_tokenizer
from testkit.project import Project
from testkit.sampling import Writer, conversations, scorer_of, without_system, write_lines

TOKENS = 4000
DECLARED = {"temperature": 0.7}
Z_AT_ONE_IN_A_THOUSAND = 3.29
FAULTS = {
    "penalty-1.1": ("sampler", "repetition penalty", {"actual": {"repetition_penalty": 1.1}}),
    "temperature-1": ("sampler", "temperature", {"actual": {"temperature": 1.0}}),
    "min-p-0.05": ("sampler", "min-p", {"actual": {"min_p": 0.05}}),
    "top-p-0.9": ("sampler", "top-p", {"actual": {"top_p": 0.9}}),
    "temperature-twice": ("sampler", "twice", {"actual": {"temperature": 0.49}}),
    "system-dropped": ("chat-template", "system", {"render": without_system}),
    "top-k-20": ("sampler", "top-k", {"actual": {"top_k": 20}}),
    "top-k-40": ("sampler", "top-k", {"actual": {"top_k": 40}}),
    "second-start": ("chat-template", "start token", {"render": "<|im_start|>".__add__}),
    "temperature-0.77": ("sampler", "temperature", {"actual": {"temperature": 0.77}}),
    "theta-low": ("rope-theta", "theta", {}),
    "junk": ("unfaithful", "", {"junk": 1 / 500}),
    "larger-model": ("unfaithful", "", {}),
    "correct": (None, "", {}),
}
"""Each with the cause that is due, a word that its summary must have, and how it is planted."""


def write(folder, names, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        theta = {"rope_parameters": {"rope_type": "default", "rope_theta": 70_000}} if name == "theta-low" else {}
        writer = Writer(SMOLLM2.replace("135M", "360M") if name == "larger-model" else SMOLLM2, "bfloat16", **theta)
        for seed in range(seeds):
            kept, tokens, chats = [], 0, conversations(46, seed, system=None)
            for record in writer.records(chats, DECLARED, seed=seed, ids=True, **FAULTS[name][2]):
                if tokens < TOKENS:
                    tokens += len(record["response"]["choices"][0].pop("token_ids"))
                    kept.append(record)
            write_lines(folder / f"{name}_{seed}.jsonl", kept)


def mean_logprob_z(judged):
    """How many standard deviations the replies' log-probability lies from what the model expects of its own."""
    difference = variance = 0
    for each in judged:
        reply, usual = each.scored, each.weighed.band.usual
        logs = np.log(np.maximum(usual / np.maximum(reply.sizes, 1), 1e-300))
        mean = (usual * logs).sum(axis=1)
        difference += (reply.at_chosen(logs) - mean)[reply.judged].sum()
        variance += ((usual * logs**2).sum(axis=1) - mean**2)[reply.judged].sum()
    return difference / math.sqrt(variance)


def faults(folder, names):
    with scorer_of(SMOLLM2, "bfloat16") as new_scorer:
        for name in names:
            cause, word, _ = FAULTS[name]
            counts, needed = Counter(), []
            for path in sorted(folder.glob(f"{name}_*.jsonl")):
                auditor, judged, crossed = Auditor(new_scorer(), FALSE_ALARMS, Sampler()), [], None
                for each in auditor.judge(TranscriptFiles([path])):
                    judged.append(each)
                    crossed = crossed or (auditor.has_failed and sum(len(one.reply) for one in judged))
                stage = auditor.stage()
                is_named = any(each.cause == cause and word in each.summary for each in stage.causes)
                by_mean = abs(mean_logprob_z(judged)) > Z_AT_ONE_IN_A_THOUSAND
                counts.update({"audits": 1, stage.verdict: 1, "named": is_named, "mean rule": int(by_mean)})
                needed += [crossed] * bool(crossed)
                said = [f"{each.cause}: {each.summary}" for each in stage.causes]
                print(path.name, stage.verdict, f"{auditor.evidence.peak:.1f}", *said, file=sys.stderr, flush=True)
            print(name, dict(counts), f"median tokens to fail: {np.median(needed or [np.nan]):.0f}", flush=True)


SAMPLERS = (
    {"temperature": 0},
    {"temperature": 0.1},
    {"temperature": 0.7},
    {"temperature": 1.5},
    {"temperature": 1.0, "top_k": 5},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    {"temperature": 0.7, "repetition_penalty": 1.2},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
)


def _transcripts(writer, count, settings, seed, **options):
    chats = [[{"role": "user", "content": f"{random.Random(f'{seed} {n}').random():.9f}"}] for n in range(count)]
    for record in writer.records(chats, settings, seed=seed, ids=True, **options):
        yield from transcripts_of(record["request"], record["response"], "")


def alarms(each, long):
    """`each` audits of about 500 tokens for every model, dtype and sampler, and one of `long` replies."""
    total, closest = Counter(), 0
    kinds = {"llama": {}, "qwen3": {}, "mixtral": {"num_key_value_heads": 2, "num_local_experts": 4}}
    for (architecture, config), dtype in zip(
        [*kinds.items(), *[("llama", {})] * 2], ("bfloat16",) * 3 + ("float16", "float32"), strict=True
    ):
        with tempfile.TemporaryDirectory() as folder:
            save_tiny_chat(folder, architecture, **config)
            writer, runs = Writer(folder, dtype), []
            for number, settings in enumerate(SAMPLERS):
                replies = list(_transcripts(writer, 16 * each, settings, number, tokens=32))
                runs += [(settings, replies[start::each]) for start in range(each)]
            if long and (architecture, dtype) == ("llama", "bfloat16"):
                runs.append(("as in a soak", _like_a_soak(writer, long)))
            with scorer_of(folder, dtype) as new_scorer:
                for settings, replies in runs:
                    auditor = Auditor(new_scorer(), FALSE_ALARMS, Sampler())
                    auditor.add(replies)
                    evidence = auditor.evidence
                    closest = max(closest, evidence.peak / evidence.limit)
                    total.update(
                        audits=1, alarms=int(auditor.has_failed), tokens=evidence.tokens, replies=evidence.replies
                    )
                    if evidence.peak > evidence.limit / 2 or evidence.tokens > 10_000:
                        print(
                            architecture,
                            dtype,
                            settings,
                            evidence.tokens,
                            evidence.replies,
                            f"{evidence.peak:.1f} nats",
                        )
        print(architecture, dtype, dict(total), f"the closest used {closest:.0%} of the limit", flush=True)


def _like_a_soak(writer, replies):
    """Short replies with the samplers of `parity soak`, two fifths of them with log-probabilities."""
    samplers = [{"temperature": 0}] * 4 + [{"temperature": 0.6, "top_p": 0.7}, {"temperature": 0.8, "top_p": 0.9}]
    for seed in range(100, 100 + replies // 500):
        yield from _transcripts(writer, 500, samplers[seed % 6], seed, tokens=12, logprobs=seed % 5 < 2)


def speed(folder):
    """Both leave out loading the model. The plain pass is transformers' own, in float32 and in batches of eight."""
    from transformers import AutoModelForCausalLM

    paths, model = (
        sorted(folder.glob("correct_*.jsonl")),
        AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32),
    )
    with scorer_of(SMOLLM2, "bfloat16") as new_scorer:
        for path in paths[:3]:
            started, scorer = time.perf_counter(), new_scorer()
            auditor = Auditor(scorer, FALSE_ALARMS, Sampler())
            rows = sorted(
                (each.scored.prompt_ids + each.scored.ids for each in auditor.judge(TranscriptFiles([path]))), key=len
            )
            verdict, own, started = auditor.stage().verdict, time.perf_counter() - started, time.perf_counter()
            with torch.inference_mode():
                for batch in (rows[at : at + 8] for at in range(0, len(rows), 8)):
                    model(torch.tensor([row + [0] * (len(batch[-1]) - len(row)) for row in batch]), use_cache=False)
            plain = time.perf_counter() - started
            print(f"{verdict}: {own:.1f} s, and {plain:.1f} s for a plain pass: {own / plain:.2f} times", flush=True)
    for files in (paths[:1], paths[:10]):
        command = [sys.executable, "-m", "parity", "audit", "--model", SMOLLM2, "--json", *files]
        started, child = (
            time.perf_counter(),
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL),
        )
        [result], peak = json.load(child.stdout)["results"], os.wait4(child.pid, 0)[2].ru_maxrss
        print(f"{len(files)} files, {result['verdict']}: {time.perf_counter() - started:.1f} s, {peak / 1e6:.2f} GB")


def served(gguf):
    """A real llama-server's replies as it gives them, with its default cut-offs declared and not."""
    quantized = ("--quantized", gguf) if "f16" not in gguf.name.lower() else ("--dtype", "float16")
    cut_offs = [each for setting in ("top_k=40", "top_p=0.95", "min_p=0.05") for each in ("--sampler", setting)]
    with tempfile.TemporaryDirectory() as scratch:
        with llama.running(gguf) as url, httpx.Client(base_url=url, timeout=600, trust_env=False) as client:

            def record(chat):
                request = {"messages": chat, "max_tokens": 100, **DECLARED}
                return {"request": request, "response": client.post("/v1/chat/completions", json=request).json()}

            write_lines(Path(scratch, "log.jsonl"), ThreadPoolExecutor(16).map(record, conversations(32, 0)))
        for options in (cut_offs, ()):
            print(
                Project(scratch).parity("audit", "--model", SMOLLM2, "log.jsonl", *quantized, *options).out, flush=True
            )


def large(folder, shape, backend, replies=64, tokens=192):
    """Random weights answer prompts of 64 tokens in bfloat16. The times leave out loading the model."""
    from transformers import AutoModelForCausalLM

    save_random(shape, folder, backend)
    byte_tokenizer().save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(backend)
    length = min(64, model.config.max_position_embeddings // 4)
    prompts = torch.randint(256, (replies, length), device=backend)
    written = model.generate(prompts, max_new_tokens=min(tokens, 3 * length), do_sample=True, top_k=0, **DECLARED)
    rows = written.tolist()
    transcripts = [Transcript(where="", request={"prompt": row[:length], **DECLARED}, ids=row[length:]) for row in rows]
    model.float()
    started = time.perf_counter()
    with torch.inference_mode():
        for batch in written.split(8):
            model(batch, use_cache=False).logits[0, 0, 0].item()
    plain = time.perf_counter() - started
    del model
    torch.cuda.empty_cache()
    with scorer_of(folder, "bfloat16", backend) as new_scorer:
        for name, declared in (("right", DECLARED), ("declared 20% too hot", {"temperature": 0.84})):
            started, auditor = time.perf_counter(), Auditor(new_scorer(), FALSE_ALARMS, Sampler())
            auditor.add(replace(each, request=each.request | declared) for each in transcripts)
            own = time.perf_counter() - started
            speed = (
                f"{written.numel() / own:,.0f} tokens a second with the prompts, {own / plain:.2f} times a plain pass"
            )
            print(f"{name}: {'fail' if auditor.has_failed else auditor.stage().verdict}, {speed}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("write", "faults", "alarms", "speed", "served", "large"))
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--each", type=int, default=20)
    parser.add_argument("--long", type=int, default=100_000)
    given = parser.parse_args()
    parts = {
        "write": lambda: write(given.folder, given.only, given.seeds),
        "faults": lambda: faults(given.folder, given.only),
        "alarms": lambda: alarms(given.each, given.long),
        "speed": lambda: speed(given.folder),
        "served": lambda: served(given.folder.resolve()),
        "large": lambda: large(given.folder, given.shape, given.backend),
    }
    parts[given.part]()


if __name__ == "__main__":
    main()
