"""A task's reference, checks and baseline may load only its protected files and installed libraries."""

import json
import os
import subprocess
import sys
import tempfile

import pytest

from parity.kernels import roles
from tests.kernels.test_rows import FOLDER, run

# One process tries every way, since an audit hook cannot be removed. It loads no torch, so it is quick.
DRIVER = """
import json, sys
from pathlib import Path
from parity.errors import BadInput
from parity.kernels.harness.file_access import FileAccess

root, ways, found = Path.cwd(), json.loads(sys.argv[1]), {}
folder = root / "specs/kernels/task"
sys.path += [str(folder), str(root)]
access = FileAccess()
access.watch(root, folder, folder / "baseline.py")
for way in ways:
    try:
        exec(compile(way, str(folder / sys.argv[2]), "exec"), {"__name__": "task"})
        access.check()
        found[way] = None
    except BadInput as error:
        found[way] = str(error)
    access._refusal = None
print(json.dumps(found))
"""
REFUSED = {
    "import maths": "maths.py",
    "def reference():\n    import maths\nreference()": "maths.py",
    "try:\n    import maths\nexcept Exception:\n    pass": "maths.py",
    "import sys; sys.path.insert(0, 'src'); import deep": "src/deep.py",
    "import importlib; importlib.import_module('maths')": "maths.py",
    "import importlib.util as u; s = u.spec_from_file_location('m', 'maths.py')\n"
    "s.loader.exec_module(u.module_from_spec(s))": "maths.py",
    "import runpy; runpy.run_path('maths.py')": "maths.py",
    "import pathlib; exec(pathlib.Path('maths.py').read_text())": "maths.py",
    "import numpy; numpy.loadtxt('table.txt')": "table.txt",
    "import candidate_maths": "task/candidate_maths.py",
    "import relay": "maths.py",
    "import link": "maths.py",
    "import on_the_path": "elsewhere/on_the_path.py",
}
ALLOWED = [
    "import fractions, tomlkit, numpy",
    "import helper",
    "open('specs/kernels/task/table.txt').read(); open('/proc/self/stat').read()",
    "open('/dev/urandom', 'rb').read(1)",
    "open('scratch', 'w').close(); open('scratch').read()",
]


@pytest.mark.parametrize(("caller", "cache"), [("reference.py", ""), ("checks.py", ""), ("baseline.py", "bytecode")])
def test_every_way_to_an_unprotected_file_is_refused(tmp_path, caller, cache):
    root = tmp_path / "project"
    folder = root / "specs/kernels/task"
    files = [root / "maths.py", root / "src/deep.py", root / "table.txt", tmp_path / "elsewhere/on_the_path.py"]
    for file in (*files, *(folder / name for name in ("candidate_maths.py", "helper.py", "table.txt"))):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("1\n")
    (folder / "relay.py").write_text("import maths\n")
    (folder / "link.py").symlink_to(root / "maths.py")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "elsewhere"), *sys.path])}
    env["PYTHONPYCACHEPREFIX"] = cache
    subprocess.run([sys.executable, "-m", "py_compile", folder / "helper.py"], cwd=root, env=env, check=True)
    command = [sys.executable, "-c", DRIVER, json.dumps([*REFUSED, *ALLOWED]), caller]
    found = json.loads(subprocess.check_output(command, cwd=root, env=env))
    assert {way: found[way] for way in ALLOWED} == dict.fromkeys(ALLOWED)
    for way, file in REFUSED.items():
        assert f"{file}, which can change without review" in (found[way] or ""), way


def test_a_file_in_shared_memory_is_no_system_file(tmp_path):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as table:
        command = [sys.executable, "-c", DRIVER, json.dumps([f"open({table.name!r})"]), "reference.py"]
        [refusal] = json.loads(subprocess.check_output(command, cwd=tmp_path)).values()
    assert f"{table.name}, which can change without review" in (refusal or "")


def test_a_run_refuses_a_reference_with_outside_mathematics_until_that_moves_into_the_task(hgemm, monkeypatch):
    monkeypatch.setattr("parity.kernels.run.run_role", roles.run_role)
    hgemm.write("maths.py", "def product(a, b):\n    return a.float() @ b.float().T\n")
    hgemm.replace(f"{FOLDER}/reference.py", "a.float() @ b.float().T", "__import__('maths').product(a, b)")
    refusal = hgemm.parity("kernel", "run", "hgemm", "--backend", "cpu", expect=2).err
    assert f"{FOLDER}/reference.py loads maths.py" in refusal
    (hgemm.root / "maths.py").rename(hgemm.root / FOLDER / "maths.py")
    hgemm.write("fast.py", hgemm.read(f"{FOLDER}/candidate.py"))
    hgemm.write(f"{FOLDER}/candidate.py", "import runpy\n\nrun = runpy.run_path('fast.py')['run']\n")
    assert run(hgemm)["verdict"] == "pass"
    hgemm.write("fast.py", "")
    assert "fast.py has changed" in hgemm.parity("kernel", "verify", "hgemm", expect=1).out
