"""The stages of `parity check`, and `parity soak`, on a real llama-server with a tiny model.

python -m benchmarks.stages alarms [--checks 200]     checks of a correct server, each with another seed
python -m benchmarks.stages memory                    a soak's peak memory, and that with ten times the requests
python -m benchmarks.stages sender                    the rate of requests beside a bare loop, with an instant server
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import ssl
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx

from parity.run.stages.load import LoadRun
from parity.store.host.process import free_port
from testkit import llama
from testkit.chat_server import save_tiny_chat
from testkit.project import Project

STREAMS = 256
_CHUNK = {"choices": [{"delta": {"content": "a"}}]}
_EVENTS = [_CHUNK] * 15 + [{"choices": [{"delta": {"content": "a"}, "finish_reason": "length"}]}]


@contextmanager
def tiny_server():
    with tempfile.TemporaryDirectory() as scratch:
        model = save_tiny_chat(Path(scratch, "model"))
        with llama.running(llama.convert(model, Path(scratch, "model.gguf"), dtype="float16"), "-c", "16384") as url:
            yield Project(scratch), ("--model", model, "--url", url, "--json")


def alarms(checks):
    """The stage `model` has the same prompts whatever the seed, so only the first check has it."""
    verdicts = Counter()
    with tiny_server() as (user, options):
        for seed in range(checks):
            done = user.parity(
                "check", *options, "--seed", seed, "--stages", "model," * (not seed) + "chat,sampling,load"
            )
            verdicts[done.result["verdict"]] += 1
            if done.status:
                print(seed, done.result["causes"], done.result["inconclusive"], flush=True)
            print(dict(verdicts), end="\r", file=sys.stderr, flush=True)
    print(dict(verdicts))


def memory(requests=300):
    with tiny_server() as (_, options):
        for count in (requests, 10 * requests):
            command = [sys.executable, "-m", "parity", "soak", *map(str, options), "--requests", str(count)]
            child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            [result], peak = json.load(child.stdout)["results"], os.wait4(child.pid, 0)[2].ru_maxrss
            print(f"{count:,} requests, {result['verdict']}: {peak / 1e3:.0f} MB", result["causes"], flush=True)


def instant_server(port):
    stream = "".join(f"data: {json.dumps(each)}\n\n" for each in _EVENTS).encode()
    whole = json.dumps({"choices": [{"message": {"content": "a" * 16}, "finish_reason": "length"}]}).encode()

    async def answer(reader, writer):
        while head := await reader.readline() and await reader.readuntil(b"\r\n\r\n"):
            length = head.lower().partition(b"content-length: ")[2].partition(b"\r")[0]
            body = await reader.readexactly(int(length or 0))
            content = b'{"data": [{"id": "m"}]}' if not body else stream if b'"stream"' in body else whole
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(content), content))
        writer.close()

    async def serve():
        await (await asyncio.start_server(answer, "127.0.0.1", port, backlog=4096)).serve_forever()

    asyncio.run(serve())


async def bare_loop(url, bodies, keep_alive):
    """One httpx client for each stream, which is quicker than one for all. It parses each reply."""
    waiting, tls = iter(bodies), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    async def user():
        limits = httpx.Limits(max_keepalive_connections=int(keep_alive))
        async with httpx.AsyncClient(base_url=url, verify=tls, trust_env=False, limits=limits, timeout=60) as client:
            for body in waiting:
                reply = await client.post("/v1/chat/completions", json=body)
                _ = [json.loads(line.removeprefix("data: ")) for line in reply.text.splitlines() if line]

    await asyncio.gather(*(user() for _ in range(STREAMS)))


def sender(requests=4000):
    url, sent = f"http://127.0.0.1:{(port := free_port())}", {}
    multiprocessing.Process(target=instant_server, args=(port,), daemon=True).start()

    def only_send(run, spool, send=LoadRun._send):
        started = time.perf_counter()
        send(run, spool)
        sent.update(seconds=time.perf_counter() - started, streams=run._session.client.most_in_flight)
        spool.seek(0)
        sent["bodies"] = [json.loads(line)["request"] for line in spool]
        spool.truncate(0)

    with tempfile.TemporaryDirectory() as scratch, patch.object(LoadRun, "_send", only_send):
        model = save_tiny_chat(Path(scratch, "model"), max_position_embeddings=32768)
        options = ("--url", url, "--engine", "openai", "--requests", requests, "--concurrency", STREAMS)
        Project(scratch).parity("soak", "--model", model, *options, expect=3)
    print(f"parity soak: {requests / sent['seconds']:.0f} requests a second, with {sent['streams']} in flight")
    for keep_alive in (True, False):
        started = time.perf_counter()
        asyncio.run(bare_loop(url, sent["bodies"], keep_alive))
        seconds = time.perf_counter() - started
        name = f"a bare loop {'that keeps its connections' if keep_alive else 'with a connection a request'}"
        print(f"{name}: {requests / seconds:.0f}, of which parity has {seconds / sent['seconds']:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("alarms", "memory", "sender"))
    parser.add_argument("--checks", type=int, default=200)
    given = parser.parse_args()
    {"alarms": lambda: alarms(given.checks), "memory": memory, "sender": sender}[given.part]()
