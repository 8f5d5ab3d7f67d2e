"""What `parity check` says of each architecture, converted by llama.cpp and served by a real llama-server.

    python -m benchmarks.gguf_architectures [--models NAME...] [--types F16 Q4_K_M]

Each model is tiny, with seeded random weights. It is served once as it is and once with RoPE theta at a tenth of
its value, and checked with no option but --model and --url. The command fails if any verdict is wrong.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from transformers import AutoConfig

from testkit import llama
from testkit.project import Project
from testkit.published import MODELS, save_published

FAULT = 0.1


def file_of(model, kind):
    plain = model.with_name("F16.gguf")
    if not plain.exists():
        llama.convert(model, plain, dtype="float16")
    return plain if kind == "F16" else llama.quantize(plain, model.with_name(f"{kind}.gguf"), kind)


def checked(model, file, *options, has_fault=False):
    """Return the result of checking a server that has this file."""
    rope = AutoConfig.from_pretrained(model).get_text_config().rope_parameters
    flags = ["--rope-freq-base", str(FAULT * rope.get("full_attention", rope)["rope_theta"])] if has_fault else []
    with llama.running(file, *flags) as url:
        done = Project(model.parent).parity("check", "--model", model, "--url", url, "--json", *options)
    return done.result if '"results"' in done.out else {"verdict": f"exit {done.status}: {done.err.splitlines()[-1]}"}


def cell(result):
    return ", ".join([result["verdict"], *(each["cause"] for each in result.get("causes", [])[:1])])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--types", nargs="+", default=["F16", "Q4_K_M"])
    given, wrong = parser.parse_args(), 0
    titles = ["Model", *(title for kind in given.types for title in (kind, f"{kind}, wrong theta"))]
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
