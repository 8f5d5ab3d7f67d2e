"""Time `parity guard` and `parity status` on a workspace of 1,000 rows.

    python benchmarks/guard.py [--rows N]

Each row is a copy of the shipped `pythia` with its own golden text. One in ten has a finding, and the branch under
test holds an approved revision and an unreviewed edit, so the guard must verify signatures and must block.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from parity.review.log.events import write_event
from parity.review.policy.symptoms import symptoms_of
from parity.store.ledger.receipts import read, to_stored
from parity.store.records.review import Failure, StoredEvent
from parity.store.workspace.root import Workspace

CHECKOUT = Path(__file__).parents[1]
LIMIT_SECONDS = 2
PARITY = [sys.executable, "-m", "parity"]
DUMP = '\n[targets.dump]\nengine = "file"\npath = "ids.json"\nbackend = "cpu"\ndtype = "float32"\n'


def call(root: Path, *argv: object, expect: int = 0) -> str:
    done = subprocess.run(list(map(str, argv)), cwd=root, capture_output=True, text=True)
    if done.returncode != expect:
        raise SystemExit(f"{argv} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def commit(root: Path) -> None:
    call(root, "git", "add", "-A")
    call(root, "git", "-c", "user.name=owner", "-c", "user.email=owner@example.org", "commit", "-qm", "Change")


def add_rows(root: Path, count: int) -> None:
    row, oracle = ((CHECKOUT / path).read_text() for path in ("models/pythia.toml", "goldens/pythia/oracle.json"))
    floats = shutil.copy(next((CHECKOUT / "goldens/pythia").glob("*.safetensors")), root.parent)
    for name in (f"row-{number}" for number in range(count)):
        (root / f"models/{name}.toml").write_text(row.replace("prompts/pythia/", f"prompts/{name}/") + DUMP)
        shutil.copytree(CHECKOUT / "specs/prompts/pythia", root / "specs/prompts" / name)
        (folder := root / "goldens" / name).mkdir()
        (folder / "oracle.json").write_text(oracle.replace('"made_with": {', f'"made_with": {{"row": "{name}",'))
        os.link(floats, folder / Path(floats).name)


def add_findings(root: Path, count: int) -> None:
    """One real failure, filed again under every tenth row."""
    (root / "ids.json").write_text("[[0]]")
    call(root, *PARITY, "run", "row-0", "--target", "dump", "--no-record", expect=1)
    failed = read(next((root / ".parity/receipts").iterdir())).receipt
    for name in (f"row-{number}" for number in range(10, count, 10)):
        inputs = {key.replace("row-0", name): value for key, value in failed.inputs.items()}
        sealed, finding = to_stored(replace(failed, row=name, inputs=inputs)), f"{name}-dump-000000"
        event = Failure(
            finding,
            name,
            "dump",
            sealed.id,
            symptoms_of(failed),
            "cpu",
            failed.build,
            inputs,
            format=1,
            created=failed.created,
        )
        write_event(Workspace(root), StoredEvent.of(finding, event), [sealed])


def build(root: Path, count: int) -> None:
    call(root, "git", "init", "-qb", "main")
    call(root, *PARITY, "init")
    for name in ("owner", "reviewer"):
        call(root, "ssh-keygen", "-qt", "ed25519", "-N", "", "-f", root.parent / name)
        call(root, *PARITY, "signer", "add", name, root.parent / f"{name}.pub")
    add_rows(root, count)
    add_findings(root, count)
    commit(root)
    call(root, "git", "checkout", "-qb", "change")
    with (root / "models/row-1.toml").open("a") as file:
        file.write("batch_size = 2\n")
    revision = json.loads(call(root, *PARITY, "revise", "--reason", "Why", "--key", root.parent / "owner", "--json"))
    call(root, *PARITY, "review", revision["id"], "--approve", "--key", root.parent / "reviewer")
    with (root / "specs/prompts/row-2/short.jsonl").open("a") as file:
        file.write('{"text": "One more"}\n')
    commit(root)


def median_seconds(root: Path, *argv: object, expect: int) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        call(root, *argv, expect=expect)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "workspace")).mkdir()
        build(root, count)
        [violation] = json.loads(call(root, *PARITY, "guard", "--base", "main", "--json", expect=1))["violations"]
        print(f"{count} rows; the guard blocks only {violation['path']}")
        torch = median_seconds(root, sys.executable, "-c", "import torch", expect=0)
        guard = median_seconds(root, *PARITY, "guard", "--base", "main", expect=1)
        status = median_seconds(root, *PARITY, "status", expect=1)
    for name, seconds in (("guard", guard), ("status", status)):
        print(f"{name:7}{seconds:5.2f} s, {seconds / torch:.2f} of `import torch`")
    return guard >= LIMIT_SECONDS


if __name__ == "__main__":
    sys.exit(main())
