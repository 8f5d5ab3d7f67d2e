"""Which of a kernel receipt's files have changed since it was made."""

import subprocess
import sys

import pytest

from parity.kernels.files import source_hash
from parity.kernels.sources import changed_candidate
from parity.store.ledger import receipts
from parity.store.workspace.root import Workspace

FOLDER = "specs/kernels/hgemm"


@pytest.fixture
def changed(hgemm):
    hgemm.write(f"{FOLDER}/candidate_tiles.py", "TILE = 16\n")
    hgemm.write("src/helper.py", "SIZE = 1\n")
    result = hgemm.parity("kernel", "run", "hgemm", "--backend", "cpu", "--json", expect=0).result
    executables = receipts.find(Workspace(hgemm.root), result["receipt"]).receipt.identity.executables
    executables |= {"src/helper.py": source_hash(b"SIZE = 1\n")}
    return lambda: changed_candidate(Workspace(hgemm.root), "hgemm", executables)


@pytest.mark.parametrize("path", [f"{FOLDER}/candidate.py", f"{FOLDER}/candidate_tiles.py", "src/helper.py"])
def test_an_edited_or_deleted_file_is_named(hgemm, changed, path):
    assert changed() == []
    hgemm.write(path, hgemm.read(path) + "# edited\n")
    assert changed() == [path]
    (hgemm.root / path).unlink()
    assert changed() == [path]


def test_a_new_helper_is_a_change_and_a_newer_harness_is_not(hgemm, changed, monkeypatch):
    monkeypatch.setattr("parity.kernels.sources.harness_hash", lambda: "0" * 64)
    hgemm.write("src/unrelated.py", "")
    assert changed() == []
    hgemm.write(f"{FOLDER}/candidate/gemm.hip", "")
    assert changed() == [f"{FOLDER}/candidate/gemm.hip"]


def test_asking_loads_neither_torch_nor_numpy():
    code = "import sys, parity.kernels.sources; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
