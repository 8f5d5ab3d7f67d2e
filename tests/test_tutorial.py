"""The tutorial's own commands run, and print what the page says that they print."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.project import CHECKOUT

ID = r"\b[0-9a-f]{10,12}\b|(?<=numpy-)[0-9a-f]{6}\b"
DECIMAL = r"\d+\.\d+"


def steps(page):
    """Yield each command with the lines that are quoted below it. A block of `sh` is one command and quotes nothing."""
    for language, block in re.findall(r"(?s)```(sh|console)\n(.*?)```", page):
        if language == "sh":
            yield block, []
        else:
            for step in re.split(r"(?m)^\$ ", block)[1:]:
                command, *quoted = step.splitlines()
                yield command, [line for line in quoted if line != "..."]


def match(quoted, line, ids):
    """Return whether a line is the quoted one, but for its IDs and last digits. Its IDs are added to `ids`."""
    parts = re.split(rf"(\.\.\.|{ID}|{DECIMAL})", quoted)
    pattern = "".join(
        re.escape(part) if index % 2 == 0 else "(.*)" if part == "..." else rf"({DECIMAL}|[0-9a-f]+)"
        for index, part in enumerate(parts)
    )
    if not (found := re.fullmatch(pattern, line)):
        return False
    for shown, real in zip(parts[1::2], found.groups(), strict=True):
        if re.fullmatch(DECIMAL, shown):
            if float(real) != pytest.approx(float(shown), rel=0.1):
                return False
        elif shown != "..." and ids.setdefault(shown, real) != real:
            return False
    return True


@pytest.mark.parametrize(
    ("line", "matches"),
    [
        ("FAIL 0123456789ab: 0.131 and on", True),
        ("FAIL 0123456789ab: 0.2 ", False),
        ("PASS 0123456789ab: 0.13 ", False),
    ],
)
def test_only_ids_and_last_digits_may_differ_from_the_page(line, matches):
    assert match("FAIL 4f2bbe934912: 0.13 ...", line, {}) == matches


def test_the_tutorial_gives_the_output_that_it_quotes(tmp_path):
    (installation, _), *rest = steps((CHECKOUT / "docs/tutorial.md").read_text())
    assert installation.startswith("scripts/setup\n")  # The environment that runs this test takes its place.
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(CHECKOUT),
        "PARITY_CLONE": str(CHECKOUT),
    }
    env = {name: value for name, value in env.items() if not name.startswith(("GIT_AUTHOR", "GIT_COMMITTER"))}
    (folder_file := tmp_path / "folder").write_text(str(tmp_path))
    ids = {}
    for command, quoted in rest:
        typed = re.sub(ID, lambda shown: ids[shown[0]], command)
        done = subprocess.run(
            ["bash", "-ec", f"{typed}\npwd > {shlex.quote(str(folder_file))}"],
            cwd=folder_file.read_text().strip(),
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == (1 if command.endswith("# exits with 1") else 0), f"$ {typed}\n{done.stdout}"
        lines = iter(done.stdout.splitlines())
        for expected in quoted:
            assert any(match(expected, line, ids) for line in lines), f"$ {typed}\n{done.stdout}lacks: {expected}"
    assert list(tmp_path.glob("my-engine/findings/pythia-numpy-*/*.json"))
