import subprocess
import sys

from parity.store.host.scratch import large_scratch

KILLED = """
import os
from parity.store.host.scratch import large_scratch
with large_scratch() as folder:
    (folder / "left.safetensors").touch()
    os._exit(9)
"""


def test_a_killed_process_s_folder_is_removed_and_one_in_use_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with large_scratch() as in_use:
        (in_use / "used.safetensors").touch()
        subprocess.run([sys.executable, "-c", KILLED])
        assert len(list(tmp_path.rglob("*.safetensors"))) == 2
        with large_scratch():
            assert [path.name for path in tmp_path.rglob("*.safetensors")] == ["used.safetensors"]
    assert not list((tmp_path / "parity/scratch").iterdir())
