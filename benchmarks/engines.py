"""What parity says of each real engine, on SmolLM2's shipped golden.

python -m benchmarks.engines [--python PYTHON] [--case CASE] [ENGINE ...]

PYTHON has ctranslate2, onnxruntime-genai (with onnx-ir), mlx-lm and transformers, which converts for the first two.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from parity.store.workspace.pins import resolve
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row
from testkit import llama, ollama
from testkit.project import CHECKOUT, Project

ROW = "smollm2"
ADAPTERS = CHECKOUT / "examples/adapters"
ENGINES = ("llama-cpp", "openai", "ollama", "ctranslate2", "onnxruntime-genai", "mlx-lm")


@contextmanager
def target_for(engine, weights, folder, python):
    """Convert the model for an engine, and give the keys of its target."""
    converted = str(folder / engine)
    if engine in ("llama-cpp", "openai", "ollama"):
        gguf = folder / "f16.gguf"
        gguf.exists() or llama.convert(weights, gguf, dtype="float16")
        with ollama.running(folder) if engine == "ollama" else llama.running(gguf) as url:
            if engine == "ollama":
                ollama.create(url, ROW, gguf)
            yield {"engine": engine, "url": url, "dtype": "float16"}
        return
    if engine == "ctranslate2":
        convert = ["ctranslate2.converters.transformers", "--model", weights, "--output_dir", converted]
        convert += ["--quantization", "float32"]
    elif engine == "onnxruntime-genai":
        convert = ["onnxruntime_genai.models.builder", "-i", weights, "-o", converted, "-p", "fp32", "-e", "cpu"]
        convert += ["-c", folder / "cache", "--extra_options", "hf_token=false"]
    else:
        convert = None
    if convert:
        subprocess.run([python, "-m", *convert], check=True, stdout=sys.stderr, cwd=folder)
    script = ADAPTERS / f"{engine.replace('-', '_')}_engine.py"
    arguments = [converted] if convert else ["{weights}", "float32"]
    yield {"engine": "command", "command": [python, str(script), *arguments], "dtype": "float32"}


def table_line(project, engine, target, case):
    project.set_target(ROW, engine, backend="cpu", **target)
    result = project.parity("run", ROW, "--target", engine, "--case", case, "--no-record", "--json").result
    if not result.get("receipt"):
        return f"| {engine} | | {target['dtype']} | {result['verdict']} | | | {result['reason']} |"
    runtime = json.loads(project.parity("show", result["receipt"], "--json").out)["identity"]["runtime"]
    judged, positions = (sum(each[key] for each in result["prompts"]) for key in ("judged", "positions"))
    drift = max(each["drift"] or 0 for each in result["prompts"])
    problems = {each["code"]: each["message"] for each in reversed(result["problems"])}
    said = "; ".join(f"`{code}`: {message}" for code, message in problems.items()) or result.get("inconclusive") or ""
    cells = (engine, runtime.get("version", ""), target["dtype"], result["verdict"], f"{judged} of {positions}")
    return f"| {' | '.join(cells)} | {drift:.2g} | {said} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "engines", nargs="*", metavar="ENGINE", help=f"Any of {', '.join(ENGINES)}. The default is all."
    )
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--case", default="short")
    arguments = parser.parse_args()
    if strangers := set(arguments.engines) - set(ENGINES):
        parser.error(f"unknown engine {strangers.pop()}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        project = Project.new(Path(scratch, "project"))
        project.write(f"models/{ROW}.toml", (CHECKOUT / f"models/{ROW}.toml").read_text())
        for folder in (f"goldens/{ROW}", f"specs/prompts/{ROW}"):
            shutil.copytree(CHECKOUT / folder, project.root / folder)
        workspace = Workspace(project.root)
        weights = resolve(workspace, read_row(workspace, ROW).model).paths["config.json"].parent
        print("| Engine | Version | dtype | Verdict | Positions judged | Largest drift of a prompt | Problems |")
        print("|---|---|---|---|---|---|---|")
        for engine in arguments.engines or ENGINES:
            with target_for(engine, weights, Path(scratch), arguments.python) as target:
                print(table_line(project, engine, target, arguments.case), flush=True)


if __name__ == "__main__":
    main()
