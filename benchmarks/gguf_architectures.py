"""What `parity check` says of each architecture, converted by llama.cpp and served by a real llama-server.

    python -m benchmarks.gguf_architectures [--models NAME...] [--types F16 Q4_K_M]

Each model is tiny, with seeded random weights. It is served once as it is and once with a fault, which for most is
RoPE theta at a hundredth of its value. It is checked with no option but --model and --url.
The command fails if any verdict is wrong.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from transformers import AutoConfig

from parity.reference.quantization.gguf.file import GgufFile
from testkit import llama
from testkit.project import Project
from testkit.published import MODELS, save_published

THETA_SHARE = 0.01
LITTLE_ROPE = ("qwen3next", "qwen35moe")
"""In Q4_K_M, the noise of these tiny models hides even that theta, so they choose one expert in place of two."""


def file_of(model, kind):
    plain = model.with_name("F16.gguf")
    if not plain.exists():
        llama.convert(model, plain, dtype="float16")
    return plain if kind == "F16" else llama.quantize(plain, model.with_name(f"{kind}.gguf"), kind)


def fault_in(model, file):
    """Return the server's flags. `--rope-freq-base` misses layers with a window, and Llama 4 rotates in no others."""
    architecture = GgufFile(file).architecture
    if architecture in LITTLE_ROPE:
        return ["--override-kv", f"{architecture}.expert_used_count=int:1"]
    rope = AutoConfig.from_pretrained(model).get_text_config().rope_parameters
    kinds = {"freq_base": "full_attention", "freq_base_swa": "sliding_attention"}
    thetas = {key: THETA_SHARE * rope.get(kind, rope)["rope_theta"] for key, kind in kinds.items()}
    return ["--override-kv", ",".join(f"{architecture}.rope.{key}=float:{theta}" for key, theta in thetas.items())]


def checked(model, file, *options, has_fault=False):
    """Return the result of checking a server that has this file."""
    flags = fault_in(model, file) if has_fault else []
    with llama.running(file, *flags) as url:
        done = Project(model.parent).parity(
            "check", "--model", model, "--url", url, "--json", "--stages", "model", *options
        )
    return done.result if '"results"' in done.out else {"verdict": f"exit {done.status}: {done.err.splitlines()[-1]}"}


def cell(result):
    return ", ".join([result["verdict"], *(each["cause"] for each in result.get("causes", [])[:1])])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--types", nargs="+", default=["F16", "Q4_K_M"])
    given, wrong = parser.parse_args(), 0
    titles = ["Model", *(title for kind in given.types for title in (kind, f"{kind} with a fault"))]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name in given.models:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            model, cells = save_published(Path(scratch, "model"), name), [name]
            for kind in given.types:
                file = file_of(model, kind)
                right, faulty = checked(model, file), checked(model, file, has_fault=True)
                wrong += (right["verdict"], faulty["verdict"]) != ("pass", "fail")
                cells += [cell(right), cell(faulty)]
        print(f"| {' | '.join(cells)} |", flush=True)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
