"""How much of `parity run` against a real llama-server is parity's own time.

    python -m benchmarks.server_overhead [--workspace DIR] [--row smollm2] [--threads 2]

parity runs as a process of its own, through a relay that notes when a request is at the server. Its own time is all
the rest, from the interpreter's start to its exit. Its CPU time also counts what it does while the server works.
"""

import argparse
import resource
import selectors
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from parity.store.host.machine import cpu_name
from parity.store.workspace.pins import resolve
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row
from testkit import llama
from testkit.project import CHECKOUT, Project


class Relay(socketserver.ThreadingTCPServer):
    request_queue_size = 64
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Forward)
        self.port, self.spans = port, []


class Forward(socketserver.BaseRequestHandler):
    """A connection carries one request, which is at the server from its last byte in to the last byte out."""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as server, selectors.DefaultSelector() as ready:
            ready.register(self.request, selectors.EVENT_READ, server)
            ready.register(server, selectors.EVENT_READ, self.request)
            last = {}
            with suppress(ConnectionError):  # a cancelled stream
                while data := (key := ready.select()[0][0]).fileobj.recv(1 << 20):
                    last[key.fileobj] = time.perf_counter()
                    key.data.sendall(data)
            if len(last) == 2:
                self.server.spans.append((last[self.request], last[server]))


def covered(spans):
    """The length of the union of some intervals."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(project, row, relay, flags):
    relay.spans.clear()
    argv = [sys.executable, "-m", "parity", "-C", project.root, "run", row, "--target", "server", "--no-record", *flags]
    cpu, started = children_cpu(), time.perf_counter()
    done = subprocess.run(argv, capture_output=True, text=True)
    whole, cpu = time.perf_counter() - started, children_cpu() - cpu
    if done.returncode:
        sys.exit(f"the run did not pass:\n{done.stdout}{done.stderr}")
    own = whole - covered(relay.spans)
    name = " ".join(flags) or "every case"
    print(f"| {name} | {whole:.1f} s | {own:.2f} s ({own / whole:.1%}) | {cpu:.2f} s ({cpu / whole:.1%}) |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workspace", type=Path, default=CHECKOUT)
    parser.add_argument("--row", default="smollm2", help="A row of a SmolLM2 model, with the built-in cases.")
    parser.add_argument("--threads", type=int, default=2, help="The server's.")
    arguments = parser.parse_args()
    source, row = Workspace(arguments.workspace), arguments.row
    weights = resolve(source, read_row(source, row).model).paths["config.json"].parent
    with tempfile.TemporaryDirectory() as scratch:
        project = Project.new(Path(scratch, "project"))
        for folder in ("models", "goldens", "specs"):
            shutil.copytree(source.root / folder, project.root / folder, dirs_exist_ok=True)
        project.commit()
        gguf = llama.convert(weights, Path(scratch, "model.gguf"))
        with (
            llama.running(gguf, *llama.FLOAT32_CACHE, threads=arguments.threads) as url,
            Relay(int(url.rpartition(":")[2])) as relay,
        ):
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            project.set_target(row, "server", engine="llama-cpp", url=f"http://127.0.0.1:{relay.server_address[1]}")
            print(f"{row} in float32, llama-server with {arguments.threads} threads, {cpu_name()}\n")
            print("| Run | Whole | parity's own time | parity's CPU time |\n|---|---|---|---|")
            for flags in ([], ["--case", "short"]):
                measure(project, row, relay, flags)
            relay.shutdown()


if __name__ == "__main__":
    main()
