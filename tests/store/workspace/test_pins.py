import os

import httpx
import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError

from parity.errors import CannotRun
from parity.store.host import files
from parity.store.workspace.pins import make_pin
from parity.store.workspace.root import Workspace
from testkit.models import PYTHIA


def test_a_hub_name_is_pinned_at_a_revision_with_every_file_that_is_loaded(empty):
    pin = make_pin(Workspace(empty.root), PYTHIA, None, False)
    assert len(pin.revision) == 40 and {"config.json", "model.safetensors", "tokenizer.json"} <= pin.files.keys()


def test_a_dropped_connection_is_not_taken_for_an_absent_file(empty, monkeypatch):
    download = huggingface_hub.hf_hub_download

    def flaky(repo, name, revision):
        if name == "generation_config.json":
            raise ConnectionError
        return download(repo, name, revision=revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", flaky)
    with pytest.raises(CannotRun, match=r"generation_config\.json .*no answer"):
        make_pin(Workspace(empty.root), PYTHIA, None, False)


def test_a_hash_is_remembered_until_the_file_changes_even_under_its_old_time(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MIN_AGE_NS", -(10**9))
    (path := tmp_path / "weights").write_bytes(b"a" * files.HashCache.MIN_CACHED_BYTES)
    first, before = files.HashCache(tmp_path / "cache").sha256(path), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert files.HashCache(tmp_path / "cache").sha256(path) == first

    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"b" * files.HashCache.MIN_CACHED_BYTES)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert files.HashCache(tmp_path / "cache").sha256(path) != first


@pytest.mark.parametrize(("status", "refused"), [(401, "config.json"), (403, "config.json"), (403, "tokenizer.json")])
def test_a_gated_model_names_its_licence_and_the_token(empty, monkeypatch, status, refused):
    download = huggingface_hub.hf_hub_download

    def gated(repo, name, revision):
        if name == refused:
            raise GatedRepoError("gated", response=httpx.Response(status, request=httpx.Request("HEAD", "https://hub")))
        return download(repo, name, revision=revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", gated)
    with pytest.raises(CannotRun, match=r"accept its licence .* HF_TOKEN to a token of that account\.$"):
        make_pin(Workspace(empty.root), PYTHIA, None, False)
