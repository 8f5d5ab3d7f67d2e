"""The tables of docs/measurements/results.md: other people's Triton kernels, through the gate and compiled.

    git clone https://github.com/AMD-AGI/AgentKernelArena
    python benchmarks/arena_kernels.py AgentKernelArena --backend cuda --arch gfx950 [--jobs 8] [TASK...]

Each folder in benchmarks/arena is a task whose candidate imports one kernel from that checkout. A folder without a
contract belongs to the shipped task of the same name. Each task runs in a scratch workspace, through parity's commands.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TASKS = Path(__file__).with_name("arena")


def upstream_file(task):
    """Return the path, in the checkout, of the module that a task's candidate imports."""
    module = re.search(r"(?m)^(?:from|import) (tasks\.[\w.]+)", (TASKS / task / "candidate.py").read_text())[1]
    return Path(*module.split(".")).with_suffix(".py")


def parity(root, *arguments):
    done = subprocess.run([sys.executable, "-m", "parity", *arguments], cwd=root, capture_output=True, text=True)
    if done.returncode not in (0, 1, 3) or not done.stdout:
        raise SystemExit(f"parity {' '.join(arguments)} exited with {done.returncode}: {done.stderr}")
    return done.stdout


def make_workspace(root, task, checkout):
    subprocess.run(["git", "init", "-q", root], check=True)
    parity(root, "init")
    own = (TASKS / task / "contract.toml").exists()
    if not own:
        parity(root, "kernel", "copy", task)
    shutil.copytree(TASKS / task, root / "specs/kernels" / task, dirs_exist_ok=True)
    if own:
        parity(root, "kernel", "new", task)
    # Inside the workspace the kernel can be imported, and its hash goes into the report.
    (root / upstream_file(task)).parent.mkdir(parents=True)
    shutil.copy(checkout / upstream_file(task), root / upstream_file(task))


def measure(task, asked):
    found = {"task": task}
    with tempfile.TemporaryDirectory() as folder:
        make_workspace(root := Path(folder), task, asked.checkout)
        if asked.backend:
            [found["run"]] = json.loads(parity(root, "kernel", "run", task, "--backend", asked.backend, "--json"))[
                "results"
            ]
        if asked.arch:
            [found["compile"]] = json.loads(parity(root, "kernel", "compile", task, "--arch", asked.arch, "--json"))[
                "results"
            ]
    if asked.save:
        with asked.save.open("a") as file:
            file.write(json.dumps(found) + "\n")
    return found


def run_row(run):
    if "kernel" not in run:
        return [run["verdict"], "", "", "", run["reason"]]
    kernel = run["kernel"]
    passed = [case for case in kernel["cases"] if case["verdict"] == "pass"]
    times = sorted(time for case in passed if (time := case["candidate"]["microseconds"]))
    notes = [f"`{problem['code']}` on {problem.get('case', 'every case')}" for problem in run["problems"]]
    notes += [f"advisory `{advisory['check']}`" for advisory in kernel["advisories"]]
    return [
        run["verdict"],
        f"{len(passed)} of {len(kernel['cases'])}",
        f"{times[0]:.1f} to {times[-1]:.1f}" if times else "",
        f"{kernel['speedup']:.2f}" if kernel["speedup"] else "",
        ", ".join(notes),
    ]


def compile_row(report):
    kernels = report["kernels"]
    most = [f"{max((kernel[key] for kernel in kernels), default=0):,}" for key in ("registers", "spills", "shared")]
    matrix = sorted({name for kernel in kernels for name in kernel["matrix"]})
    notes = sorted({problem["code"] for problem in report["problems"]} | set(report["skipped"].values()))
    verdict = {"pass": "compiles"}.get(report["verdict"], report["verdict"]) + "".join(f", {note}" for note in notes)
    return [verdict, *most, ", ".join(f"`{name}`" for name in matrix)]


def print_table(headings, rows):
    print("", *(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a checkout of AgentKernelArena")
    parser.add_argument("tasks", nargs="*", help="the default is all of them")
    parser.add_argument("--backend", choices=["cpu", "cuda", "rocm"], help="run the gate there")
    parser.add_argument("--arch", help="compile for this architecture")
    parser.add_argument("--jobs", type=int, default=1, help="tasks at a time; each is still timed alone")
    parser.add_argument("--save", type=Path, help="append each task's full result to this file, as a line of JSON")
    asked = parser.parse_intermixed_args()
    known = sorted(path.parent.name for path in TASKS.glob("*/candidate.py"))
    if not (asked.backend or asked.arch):
        parser.error("give --backend, --arch or both")
    for task in (tasks := asked.tasks or known):
        if task not in known:
            parser.error(f"there is no task {task}. There are: {', '.join(known)}")
        if not (asked.checkout / upstream_file(task)).is_file():
            parser.error(f"{asked.checkout} has no {upstream_file(task)}")
    with ThreadPoolExecutor(asked.jobs) as pool:
        results = list(pool.map(lambda task: measure(task, asked), sorted(tasks, key=upstream_file)))
    if asked.backend:
        headings = ["Kernel", "Task", "Verdict", "Cases passed", "Time, us", "Speed-up", "Found"]
        rows = [[f"`{upstream_file(one['task']).stem}`", f"`{one['task']}`", *run_row(one["run"])] for one in results]
        print_table(headings, rows)
    if asked.arch:
        headings = ["Kernel", "Verdict", "Registers", "Spills", "LDS bytes", "Matrix instructions"]
        print_table(
            headings, [[f"`{upstream_file(one['task']).stem}`", *compile_row(one["compile"])] for one in results]
        )


if __name__ == "__main__":
    main()
