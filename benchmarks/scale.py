"""Measure `parity status` and `parity report --html` on 1,000 rows and 100,000 receipts, in CPU time.

    python benchmarks/scale.py [--rows N] [--receipts N] [--keep DIR]

The workspace is a git repository with 1,000 source files. Each row is a copy of the shipped `pythia` with prompts and
goldens of its own, and three of its targets have run: transformers in float32 and bfloat16, and a dump. One row in ten
has an open finding, and every other target that ran is passing. The receipts are copies of real ones. A target's last
receipt is whole, and its older ones lack their outputs, which neither command reads.

The report is also measured on a quarter of the rows, to show how it grows. With --keep, the workspaces stay in DIR,
and a later run uses them again.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

from guard import CHECKOUT, PARITY, call, commit
from msgspec.structs import replace

from parity.review.log.events import write_event
from parity.review.policy.symptoms import symptoms_of
from parity.store.host.files import sha256
from parity.store.ledger import receipts
from parity.store.records.codec import canonical, readable
from parity.store.records.receipt import Receipt
from parity.store.records.review import Failure, StoredEvent
from parity.store.workspace.items import inputs_of
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace

REQUIRED = {"status": 0.6, "report --html": 5}
TARGETS = ("cpu", "cpu-bf16", "dump")
DUMP = '\n[targets.dump]\nengine = "file"\npath = "build/pythia.json"\nbackend = "cpu"\ndtype = "float32"\n'


def real_receipts(root: Path) -> dict[str, Receipt]:
    """Run the shipped row on each target, and then on a wrong dump, whose receipt is named `failure`."""
    for folder in ("goldens/pythia", "specs/prompts/pythia"):
        shutil.copytree(CHECKOUT / folder, root / folder)
    shutil.copy(CHECKOUT / "specs/runtimes.toml", root / "specs")
    (root / "models/pythia.toml").write_text((CHECKOUT / "models/pythia.toml").read_text() + DUMP)
    oracle = json.loads((root / "goldens/pythia/oracle.json").read_text())
    right = [[token for token, _ in prompt["output"]] for prompt in oracle["prompts"]]
    found = {}
    for name in ("failure", *reversed(TARGETS)):
        is_failure = name == "failure"
        (root / "build/pythia.json").write_text(
            json.dumps([[*ids[:3], ids[3] + is_failure, *ids[4:]] for ids in right])
        )
        run = ("run", "pythia", "--target", "dump" if is_failure else name, "--no-record", "--json")
        [result] = json.loads(call(root, *PARITY, *run, expect=int(is_failure)))["results"]
        found[name] = receipts.find(Workspace(root), result["receipt"]).receipt
    return found


def add_row(root: Path, name: str) -> None:
    row = (root / "models/pythia.toml").read_text()
    (root / f"models/{name}.toml").write_text(row.replace("/pythia/", f"/{name}/").replace("/pythia.", f"/{name}."))
    shutil.copy(root / "build/pythia.json", root / f"build/{name}.json")
    shutil.copytree(root / "specs/prompts/pythia", root / "specs/prompts" / name)
    oracle = json.loads((root / "goldens/pythia/oracle.json").read_text())
    # The last bytes are a value in one of the arrays, so each row's file has a hash of its own.
    floats = next((root / "goldens/pythia").glob("*.safetensors")).read_bytes()[:-4] + bytes.fromhex(
        sha256(name.encode())[:8]
    )
    oracle |= {"floats": sha256(floats), "made_with": oracle["made_with"] | {"row": name}}
    (folder := root / "goldens" / name).mkdir()
    (folder / "oracle.json").write_bytes(readable(oracle))
    (folder / f"oracle-{sha256(floats)[:12]}.safetensors").write_bytes(floats)


def add_runs(workspace: Workspace, last: Receipt, older: Receipt, count: int) -> None:
    """Write a target's last receipt, and one for each night before it."""
    text = canonical(replace(older, outputs=[], judgement=replace(older.judgement, prompts=[])))
    nights = ((datetime.now(UTC) - timedelta(days=days)).isoformat().encode() for days in range(1, count))
    for data in (canonical(last), *(text.replace(older.created.encode(), night) for night in nights)):
        (receipts.folder(workspace) / f"{sha256(data)}.json").write_bytes(data)


def add_finding(workspace: Workspace, failed: Receipt) -> None:
    stored, name = receipts.to_stored(failed), f"{failed.row}-{failed.target}-000000"
    details = (symptoms_of(failed), failed.identity.platform, failed.build, failed.inputs)
    event = Failure(name, failed.row, failed.target, stored.id, *details, format=1, created=failed.created)
    write_event(workspace, StoredEvent.of(name, event), [stored])


def build(root: Path, rows: int, total: int) -> None:
    for folder in ("build", "src"):
        (root / folder).mkdir(parents=True)
    call(root, "git", "init", "-qb", "main")
    call(root, "git", "config", "core.compression", "0")
    call(root, "git", "config", "gc.auto", "0")
    call(root, *PARITY, "init")
    (root / ".gitignore").write_text("build/\n")
    for number in range(1000):
        (root / f"src/kernel_{number}.c").write_text(f"int kernel_{number};\n")
    commit(root)
    real, workspace = real_receipts(root), Workspace(root)
    for number in range(rows):
        add_row(root, name := f"row-{number}")
        items = row_items(workspace, name)
        own = {
            key: replace(run, row=name, inputs=inputs_of(items, name, run.target, run.identity.platform))
            for key, run in real.items()
        }
        for place, target in enumerate(TARGETS):
            last = own["failure" if target == "dump" and number % 10 == 0 else target]
            add_runs(workspace, last, own[target], len(range(place, total // rows, len(TARGETS))))
            if last.verdict == "fail":
                add_finding(workspace, last)
    for path in ("goldens/pythia", "specs/prompts/pythia"):
        shutil.rmtree(root / path)
    (root / "models/pythia.toml").unlink()
    for run in real.values():
        (receipts.folder(workspace) / f"{receipts.to_stored(run).id}.json").unlink()
    commit(root)
    call(root, "git", "repack", "-adq", "--window=0")  # as a clone is, and as git itself would with so many files


def cpu_seconds(root: Path, *argv: object, expect: int = 0) -> float:
    """Return the user and system time of a command, with that of the programs that it starts."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    call(root, *argv, expect=expect)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def prepare(folder: Path, rows: int, total: int) -> Path:
    """Return a workspace whose index and caches are up to date, once its statuses are those that were planted."""
    if not (root := folder / f"{rows}-rows-{total}-receipts").exists():
        shutil.rmtree(unfinished := folder / "unfinished", ignore_errors=True)
        build(unfinished, rows, total)
        unfinished.rename(root)
        print(
            f"{rows} rows: building the index took {cpu_seconds(root, *PARITY, 'status', expect=1):.1f} s", flush=True
        )
    shown = json.loads(call(root, *PARITY, "status", "--json", expect=1))["rows"]
    counts = Counter(target["status"] for row in shown for target in row["targets"])
    failing = len(range(0, rows, 10))
    if (counts["failing"], counts["passing"]) != (failing, rows * len(TARGETS) - failing):
        raise SystemExit(f"the targets are not as planted: {dict(counts)}. Delete {root}, and run this again.")
    print(f"{rows} rows, {len(os.listdir(root / '.parity/receipts'))} receipts, targets: {dict(counts)}", flush=True)  # noqa: PTH208
    return root


def measure(folder: Path, rows: int, total: int) -> bool:
    root, quarter = prepare(folder, rows, total), prepare(folder, rows // 4, total // 4)
    report = (*PARITY, "report", "--html")

    def status_without(cache: str) -> float:
        (root / ".parity/cache" / cache).unlink()
        return cpu_seconds(root, *PARITY, "status", expect=1)

    contenders = {
        "import torch": lambda: cpu_seconds(root, sys.executable, "-c", "import torch"),
        "status": lambda: cpu_seconds(root, *PARITY, "status", expect=1),
        "report --html": lambda: cpu_seconds(root, *report, folder / "report.html"),
        "report --html, a quarter of the rows": lambda: cpu_seconds(quarter, *report, folder / "quarter.html"),
    }
    rounds = [{name: work() for name, work in contenders.items()} for _ in range(3)]
    times = {name: statistics.median(each[name] for each in rounds) for name in contenders}
    times["status, once every row's files are new"] = status_without("rows")
    for name, seconds in times.items():
        required = f" (required: at most {REQUIRED[name]})" if name in REQUIRED else ""
        print(f"{name:40}{seconds:6.2f} s {seconds / times['import torch']:6.2f} of `import torch`{required}")
    print(f"the page has {(folder / 'report.html').stat().st_size / 1e6:.1f} MB")
    return all(times[name] <= most * times["import torch"] for name, most in REQUIRED.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--receipts", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, metavar="DIR")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return not measure((given.keep or Path(scratch)).absolute(), given.rows, given.receipts)


if __name__ == "__main__":
    sys.exit(main())
