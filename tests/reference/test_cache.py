"""The cache of oracles and suites."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from parity.reference.cache import cached
from parity.store.records.golden import Expected, Golden
from parity.store.records.oracle import Oracle
from parity.store.records.row import Prompt, Suite
from testkit.project import CHECKOUT


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "parity/references"


def oracle(token):
    prompts = [Expected("short", [1], 1, [(token, "a")])]
    golden = Golden(1, "oracle", "captured", "0" * 64, "0" * 64, {}, prompts)
    return Oracle(golden, np.array([[token, 9]]), np.array([[-0.5, -1.0]]), {9: "b"})


def test_an_oracle_is_captured_once_for_each_key():
    first = cached("key", Oracle, lambda: oracle(3))
    again = cached("key", Oracle, lambda: oracle(4))
    assert (again.golden, again.top_ids.tolist(), again.texts) == (first.golden, [[3, 9]], {3: "a", 9: "b"})
    assert cached("another key", Oracle, lambda: oracle(4)).top_ids.tolist() == [[4, 9]]


def test_an_entry_that_other_code_made_is_not_used(tmp_path):
    def in_new_process(text):
        script = f"from parity.reference.cache import *; print(*cached('key', dict, lambda: {{{text!r}: []}}))"
        return subprocess.check_output([sys.executable, "-Bc", script], cwd=tmp_path, text=True).strip()

    shutil.copytree(CHECKOUT / "parity", tmp_path / "parity", dirs_exist_ok=True)
    assert (in_new_process("first"), in_new_process("second")) == ("first", "first")
    with (tmp_path / "parity/engines/follow.py").open("a") as file:
        file.write("# edited\n")
    assert in_new_process("third") == "third"


def test_a_suite_keeps_its_prompts_and_their_order():
    suite = {"z": [Prompt(text="a", tokens=2)], "a": [Prompt(messages=[{"role": "user", "content": "b"}])]}
    cached("key", Suite, lambda: suite)
    assert list(cached("key", Suite, dict).items()) == list(suite.items())


def test_a_damaged_entry_is_computed_again(folder, capsys):
    cached("key", Oracle, lambda: oracle(3))
    [entry] = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"\x01")
    assert cached("key", Oracle, lambda: oracle(4)).top_ids.tolist() == [[4, 9]]
    assert "is damaged" in capsys.readouterr().err


def test_an_entry_that_cannot_be_read_is_computed_again_and_replaced(folder, capsys):
    cached("key", Oracle, lambda: oracle(3))
    [entry] = folder.iterdir()
    entry.unlink()
    entry.symlink_to(entry)  # unlike a missing permission, this also stops root
    assert [cached("key", Oracle, lambda token=token: oracle(token)).top_ids[0, 0] for token in (4, 5)] == [4, 4]
    assert "cannot read" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_loses_no_result(folder, capsys):
    folder.parent.write_text("a file in the way")
    assert cached("key", Oracle, lambda: oracle(3)).top_ids.tolist() == [[3, 9]]
    assert "computed again next time" in capsys.readouterr().err
