"""Try every ROCm path of parity on this machine's AMD card, and pack the receipts and logs to send back.

    python3 scripts/try_rocm.py

Run it with the Python that has ROCm's torch and parity. A step that fails does not stop the others. No finding is
opened here: `parity ingest` does that wherever the receipts are taken in.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PARITY = [sys.executable, "-m", "parity"]
HIP, FLYDSL = "examples/kernels/hgemm.hip", "examples/kernels/hgemm_flydsl.py"
OUTCOMES = {0: "ok", 1: "FAILED", 3: "did not run"}


def steps(out, arch, runtime):
    """Return each step's command by name. Only the receipts of `targets` are meant for the ledger."""
    where = ["--backend", "rocm", "--no-record", *(["--runtime", runtime] if runtime else [])]
    trial = [*PARITY, "kernel", "run", "hgemm", *where, "--export", str(out / "trials")]
    compiling = [*PARITY, "kernel", "compile", "--arch", arch]
    tests = ["tests/engines/test_gpu.py", *gpu_test_files(), "-p", "no:cacheprovider"]
    return {
        "doctor": [*PARITY, "doctor"],
        "targets": [*PARITY, "run", "--all", *where, "--require", "rocm", "--export", str(out / "receipts")],
        "hip-candidate": [*trial, "--candidate", HIP],
        "flydsl-candidate": [*trial, "--candidate", FLYDSL],
        "profile-kernel": [*trial, "--profile"],
        "profile-model": [*PARITY, "run", "pythia", *where, "--case", "short", "--profile"],
        "compare": [*PARITY, "kernel", "compare", "hgemm", "specs/kernels/hgemm/baseline.py", "--backend", "rocm"],
        "sanitizer": [*PARITY, "kernel", "qualify", "gpu-asan"],
        "compile-triton": [*compiling, "--all"],
        "compile-hip": [*compiling, "--source", HIP, "--matrix"],
        "compile-flydsl": [*compiling, "--source", FLYDSL, "--matrix"],
        "tests": [sys.executable, "-m", "pytest", "-q", *tests],
    }


def gpu_test_files():
    """Return the test files that hold the faulty kernels and other tests that need a GPU."""
    files = sorted((CHECKOUT / "tests/kernels").glob("test_*.py"))
    return [str(path.relative_to(CHECKOUT)) for path in files if "needs_gpu" in path.read_text()]


def find_card():
    """Return the card's architecture, or exit with 3 if torch sees no AMD card."""
    from parity.engines.gpu import find_gpu
    from parity.errors import CannotRun

    try:
        return find_gpu("rocm").arch
    except CannotRun as error:
        print(error, file=sys.stderr)
        sys.exit(3)


def run_step(name, command, out):
    """Run one step with its output in a log, and return its exit status."""
    with (out / "logs" / f"{name}.txt").open("w") as log:
        print("$", shlex.join(command), file=log, flush=True)
        return subprocess.run(command, cwd=CHECKOUT, stdout=log, stderr=log, stdin=subprocess.DEVNULL).returncode


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=CHECKOUT / ".parity/rocm-trial", help="A new folder to fill.")
    parser.add_argument("--runtime", metavar="NAME", help="Run the jobs in this pinned image, such as mi355x.")
    parser.add_argument("--step", action="append", choices=[*steps(Path(), "", None)], help="Only this step.")
    options = parser.parse_args(argv)
    if (out := options.out.resolve()).exists():
        parser.error(f"{out} exists. Move it away, or name another folder with --out.")
    arch = find_card()
    if not (options.runtime or os.environ.get("PARITY_IMAGE")):
        print("Without --runtime or PARITY_IMAGE, a failure counts, but a pass is only a diagnostic.")
    (out / "logs").mkdir(parents=True)
    statuses = []
    for name, command in steps(out, arch, options.runtime).items():
        if name in (options.step or [name]):
            print(f"{name:<18}", end="", flush=True)
            statuses.append(status := run_step(name, command, out))
            print(outcome := OUTCOMES.get(status, f"ERROR (exit status {status})"))
            with (out / "summary.txt").open("a") as summary:
                print(f"{name:<18}{outcome}", file=summary)
    if (traces := CHECKOUT / ".parity/receipts/traces").is_dir():
        shutil.copytree(traces, out / "traces")
    archive = shutil.make_archive(str(out), "gztar", out.parent, out.name)
    print(f"The logs are in {out / 'logs'}. Send {archive}, to be taken in with:")
    print(f"  tar xf {shlex.quote(Path(archive).name)} && parity ingest {shlex.quote(f'{out.name}/receipts')}")
    return 1 if {*statuses} - {0, 3} else max(statuses)


if __name__ == "__main__":
    sys.exit(main())
