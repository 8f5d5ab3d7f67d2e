"""Breaking and mending a small engine, or a kernel, in a team's repository."""

DUMP, ROW, PROMPTS = "out/ids.json", "models/tiny.toml", "specs/prompts/tiny/prompts.jsonl"
CANDIDATE = "specs/kernels/hgemm/candidate.py"
ENGINE = """import json, sys
import fault
answers = json.load(open("out/ids.json"))
for line in sys.stdin:
    print(json.dumps({"outputs": [{"ids": ids} for ids in answers]}), flush=True)
"""
BROKEN, FIXED = "raise MemoryError('CUDA out of memory')\n", "size = 1\n"
PADDING = "".join(f"# line {number}\n" for number in range(9))


def run(team, *flags, expect=None):
    return team.run(*flags, target="engine", expect=expect)


def broken_on_main(team, *, approved=True):
    team.write("fault.py", PADDING + BROKEN)
    team.land()
    finding = run(team, expect=1)["finding"]
    if approved:
        team.approve(team.diagnose(finding, "product"))
    team.land()
    return finding


def commit_only(team, *paths):
    team.git("add", *paths)
    team.git("commit", "-qm", "Commit some files")


def kernel_run(team, *flags, expect=1):
    return team.parity("run", "hgemm", "--backend", "cpu", "--json", *flags, expect=expect).result


def break_kernel(team, error="RuntimeError('CUDA out of memory')"):
    team.write(CANDIDATE, f"def run(out, a, b):\n    raise {error}\n")
