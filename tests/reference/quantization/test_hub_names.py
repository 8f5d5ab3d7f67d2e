"""A GGUF file on the hub, named as llama.cpp's and Ollama's users name it. Two functions stand in for the hub."""

import huggingface_hub
import pytest

from parity.errors import BadInput
from parity.store.workspace.quantized import locate
from parity.store.workspace.root import Workspace

SPLIT = ["Q8_0/model-Q8_0-00002-of-00002.gguf", "Q8_0/model-Q8_0-00001-of-00002.gguf"]
FILES = ["README.md", "mmproj-F16.gguf", "model-BF16.gguf", "model-IQ4_XS.gguf", "model.f16.gguf", *SPLIT]


@pytest.fixture
def downloads(monkeypatch):
    def download(repo, name):
        asked.append(name)
        return f"{repo}/{name}"

    asked = []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: FILES)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


@pytest.mark.parametrize(
    ("name", "files"),
    [("owner/repo:F16", ["model.f16.gguf"]), ("hf.co/owner/repo:iq4_xs", FILES[3:4]), ("owner/repo:Q8_0", SPLIT[::-1])],
)
def test_a_type_names_the_model_s_file_with_all_its_parts(downloads, tmp_path, name, files):
    assert locate(Workspace(tmp_path), name).as_posix() == f"owner/repo/{files[0]}"
    assert downloads == files


def test_a_type_that_the_repository_lacks_is_refused_with_those_that_it_has(downloads, tmp_path):
    with pytest.raises(BadInput, match=r"no GGUF file of the type Q4_XS\. It has model-BF16\.gguf, "):
        locate(Workspace(tmp_path), "owner/repo:Q4_XS")
    assert downloads == []
