"""Measure what one bug on 30 targets leaves in git, from red to closed.

    python benchmarks/evidence.py [--targets N] [--one-by-one]

The row is the shipped `pythia`. The engine replays its oracle, and the bug adds noise to the log-probabilities.
`--one-by-one` diagnoses and approves each finding by itself, which also works with the first release.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

CHECKOUT = Path(__file__).parents[1]
ENGINE = """import json, random, sys
answers, noise = json.load(open("answers.json")), float(open("noise").read())
def reply(asked):
    start, ids, tops = next(a for a in answers if a[0] + a[1][: len(asked) - len(a[0])] == asked)
    done, draw = len(asked) - len(start), random.Random(len(asked))
    tops = [[(token, min(logprob + draw.gauss(0, noise), 0)) for token, logprob in top] for top in tops[done:]]
    return {"ids": [max(top, key=lambda each: each[1])[0] for top in tops], "logprobs": tops}
for line in sys.stdin:
    print(json.dumps({"outputs": [reply(each["ids"]) for each in json.loads(line)["prompts"]]}), flush=True)
"""


def call(root: Path, *argv: object, expect: int = 0) -> str:
    done = subprocess.run(list(map(str, argv)), cwd=root, capture_output=True, text=True)
    if done.returncode != expect:
        raise SystemExit(f"{argv} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def parity(root: Path, *argv: object, expect: int = 0) -> dict:
    return json.loads(call(root, sys.executable, "-m", "parity", *argv, "--json", expect=expect))


def write_engine(root: Path) -> None:
    prompts = json.loads((root / "goldens/pythia/oracle.json").read_text())["prompts"]
    arrays = load_file(next((root / "goldens/pythia").glob("*.safetensors")))
    rows = zip(arrays["top_ids"].tolist(), arrays["top_logprobs"].tolist(), strict=True)
    tops = (list(zip(ids, logprobs, strict=True)) for ids, logprobs in rows)
    answers = [
        (each["prompt_ids"], [token for token, _ in each["output"]], [next(tops) for _ in each["output"]])
        for each in prompts
    ]
    (root / "answers.json").write_text(json.dumps(answers))
    (root / "engine.py").write_text(ENGINE)


def make_workspace(root: Path, targets: int) -> None:
    call(root.parent, "git", "init", "-qb", "main", root)
    parity(root, "init")
    for folder in ("goldens/pythia", "specs/prompts/pythia"):
        shutil.copytree(CHECKOUT / folder, root / folder)
    row = (CHECKOUT / "models/pythia.toml").read_text().partition("[targets.")[0]
    command = json.dumps([sys.executable, "-IS", "engine.py"])
    target = f'engine = "command"\ncommand = {command}\nbackend = "cpu"\ndtype = "float32"\n'
    (root / "models/pythia.toml").write_text(row + "".join(f"[targets.t{n}]\n{target}" for n in range(targets)))
    write_engine(root)
    for name in ("owner", "reviewer"):
        call(root, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root.parent / name)
        parity(root, "signer", "add", f"{name}@example.org", root.parent / f"{name}.pub")
    (root / "noise").write_text("0.1")
    call(root, "git", "add", "-A")
    call(root, "git", "-c", "user.name=owner", "-c", "user.email=owner@example.org", "commit", "-qm", "Start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", type=int, default=30)
    parser.add_argument("--one-by-one", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        make_workspace(root := Path(scratch, "project"), arguments.targets)
        findings = [result["finding"] for result in parity(root, "run", "pythia", expect=1)["results"]]
        groups = [[finding] for finding in findings] if arguments.one_by_one else [findings]
        for group in groups:
            cause = ("--cause", "product", "--summary", "Noise")
            diagnosis = parity(root, "diagnose", *group, *cause, "--key", root.parent / "owner")["id"]
            parity(root, "review", diagnosis, "--approve", "--key", root.parent / "reviewer")
        (root / "noise").write_text("0")
        closed = [name for result in parity(root, "run", "pythia")["results"] for name in result["closed"]]
        sizes = [path.stat().st_size for path in (root / "findings").rglob("*.json")]
    print(f"{len(closed)} findings closed in {2 * len(groups) + 1} commands: {len(sizes)} files, {sum(sizes):,} bytes")


if __name__ == "__main__":
    main()
