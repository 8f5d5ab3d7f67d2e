"""What parity says of quantized GGUF files on a real llama-server, with a fault in the server or in the file.

    python -m benchmarks.quantized FOLDER [--types Q8_0 ...] [--faults NAME...]

The model is SmolLM2-135M-Instruct with the case `short` of its shipped row. FOLDER keeps the files and each type's
golden, which takes most of the time.
"""

import argparse
import shutil
import sys
from pathlib import Path

import tomlkit

from parity.store.workspace.pins import resolve
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row
from testkit import llama
from testkit.project import CHECKOUT, Project

ROW = "short"
IN_SERVER = {
    "server-theta-high": ("rope-theta", ["--rope-freq-base", "130000"]),
    "server-theta-low": ("rope-theta", ["--rope-freq-base", "70000"]),
    "server-epsilon": ("norm-epsilon", ["--override-kv", "llama.attention.layer_norm_rms_epsilon=float:0.001"]),
}
IN_FILE = {
    "file-theta": ("rope-theta", {"rope_theta": 130_000}),
    "file-epsilon": ("norm-epsilon", {"rms_norm_eps": 1e-3}),
    "file-unpermuted": ("head-mapping", {"interleave": False}),
}
FAULTS = IN_SERVER | IN_FILE


def project_in(folder):
    """Return a workspace whose one row has the shipped row's pin and its case `short`."""
    if (folder / f"goldens/{ROW}/oracle.json").exists():
        return Project(folder)
    project, row = Project.new(folder), tomlkit.parse((CHECKOUT / "models/smollm2.toml").read_text())
    row["cases"], row["targets"] = {"short": row["cases"]["short"]}, {"cpu": row["targets"]["cpu"]}
    project.write(f"models/{ROW}.toml", tomlkit.dumps(row))
    shutil.copytree(CHECKOUT / "specs/prompts/smollm2", folder / "specs/prompts/smollm2", dirs_exist_ok=True)
    project.parity("golden", "capture", ROW, expect=0)
    return project


def quantized_file(folder, name, kind, **fault):
    if not (path := folder / f"{name}.gguf").exists():
        workspace = Workspace(CHECKOUT)
        model = resolve(workspace, read_row(workspace, "smollm2").model).paths["config.json"].parent
        llama.quantize(llama.convert(model, folder / "plain.gguf", dtype="float16", **fault), path, kind)
    return path


def judged(project, target, file, flags=()):
    """Run a target, and return its result and the cause that is named first."""
    serve = llama.serve_command(file, *flags)
    project.set_target(ROW, target, engine="llama-cpp", dtype="float16", quantized=str(file), serve=serve)
    result = project.parity("run", ROW, "--target", target, "--no-record", "--json").result
    if result["verdict"] != "fail":
        return result, ""
    explained = project.parity("explain", ROW, "--target", target, "--offline", "--json", expect=0)
    project.parity("forget", ROW, "--target", target, expect=0)
    return result, explained.json["causes"][0]["cause"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_K_M", "Q4_0", "IQ4_NL"])
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=list(FAULTS))
    given = parser.parse_args()
    folder, wrong = given.folder.resolve(), 0
    project = project_in(folder / "workspace")
    print("| Type | Fault | Verdict | Named first | Share of the nearest limit |\n|---|---|---|---|--:|")
    for kind in given.types:
        target, file = kind.lower(), quantized_file(folder, kind, kind)
        for fault in ["none", *given.faults]:
            due, how = FAULTS.get(fault, ("", []))
            if fault in IN_FILE:
                result, named = judged(project, fault, quantized_file(folder, f"{kind}-{fault}", kind, **how))
            else:
                result, named = judged(project, target, file, how)
            checks = project.receipt(result["receipt"])["judgement"].get("checks") if result.get("receipt") else None
            used = f"{max(check['value'] / check['limit'] for check in checks):.0%}" if checks else ""
            print(f"| {kind} | {fault} | {result['verdict']} | {named} | {used} |", flush=True)
            wrong += (result["verdict"], named) != ("fail" if due else "pass", due)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
