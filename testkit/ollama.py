"""A real Ollama for tests and benchmarks. It keeps everything in one folder, and uses no network but the loopback."""

import hashlib
import os
import re
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from parity.store.host.process import Child, free_port
from testkit.tools import need_tool


def environment(home):
    """The variables that keep Ollama inside `home`, and stop it from asking ollama.com for anything."""
    return {"HOME": str(home), "OLLAMA_MODELS": str(Path(home, "models")), "OLLAMA_NO_CLOUD": "1"}


@contextmanager
def running(home, **variables):
    """Start `ollama serve`, and give its URL."""
    url = f"http://127.0.0.1:{free_port()}"
    env = {"PATH": os.environ["PATH"], "OLLAMA_HOST": url, **environment(home), **variables}
    child = Child(
        [
            "env",
            "-i",
            *(f"{name}={value}" for name, value in env.items()),
            need_tool("ollama", ".tools/ollama/bin"),
            "serve",
        ],
        home,
    )
    try:
        deadline = time.monotonic() + 120
        while not _answers(url):
            assert child.wait(0.05) is None and time.monotonic() < deadline, child.tail()
        yield url
    finally:
        child.stop(5)


def create(url, name, source, template=None, **parameters):
    """Give a GGUF file to the server, as `ollama create` does, or a model's folder for it to convert.

    `template` and `parameters` are those of a Modelfile. Return the path of the GGUF file that the server keeps.
    """
    paths = {each.name: each for each in source.iterdir()} if source.is_dir() else {"model.gguf": source}
    with httpx.Client(base_url=url, trust_env=False, timeout=300) as client:
        files = {own: _upload(client, path) for own, path in paths.items()}
        model = {"model": name, "files": files, "parameters": {"num_thread": 1, **parameters}}
        model |= {"template": template} if template else {}
        reply = client.post("/api/create", json={**model, "stream": False})
        assert reply.is_success, reply.text
        modelfile = client.post("/api/show", json={"model": name}).json()["modelfile"]
    return Path(re.search(r"^FROM (.+)$", modelfile, re.MULTILINE)[1])


def _upload(client, path):
    with path.open("rb") as file:
        digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        file.seek(0)
        client.post(f"/api/blobs/{digest}", content=file).raise_for_status()
    return digest


def _answers(url):
    try:
        return httpx.get(f"{url}/api/version", trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False
