"""An engine that replays answers.json, with the fault that the file `fault` beside it names.

Tests copy it into a repository as an executable. Without arguments it speaks the command protocol, and given a port
it serves vLLM's /v1/completions.
"""

import json
import os
import resource
import signal
import sys

FOLDER = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would double this program's start-up time)


def read(name):
    with open(f"{FOLDER}/{name}") as file:  # noqa: PTH123
        return file.read()


def generate(ids, limit):
    for number, (prompt, output) in enumerate(json.loads(read("answers.json"))):
        done = len(ids) - len(prompt)
        if done >= 0 and (prompt + output)[: len(ids)] == ids:
            if number == 0 and FAULT.startswith("wrong-token-"):
                output[int(FAULT[-1])] ^= 1
            return output[done : done + limit]
    sys.exit(f"asked off the golden's path: {ids}")


def serve(port):
    from socketserver import StreamRequestHandler, TCPServer

    class CompletionHandler(StreamRequestHandler):
        def handle(self):
            route, length, reply = self.rfile.readline().split()[1], 0, {"data": []}
            while line := self.rfile.readline().strip().lower():
                length = int(line.split()[1]) if line.startswith(b"content-length:") else length
            asked = json.loads(self.rfile.read(length) or "{}")
            if route == b"/v1/completions":
                reply = {"choices": [{"token_ids": generate(asked["prompt"], asked["max_tokens"])}]}
            body = json.dumps(reply)
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    TCPServer(("127.0.0.1", port), CompletionHandler).serve_forever()


FAULT = read("fault")
if FAULT.startswith("one-start-in-"):
    with open("../starts", "a") as starts:  # noqa: PTH123
        FAULT = "none" if starts.tell() % int(FAULT[-1]) else "wrong-token-2"
        starts.write(".")
if FAULT == "segfault":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)
if FAULT == "out-of-memory":
    raise RuntimeError("CUDA out of memory")
if FAULT == "syntax-error":
    compile("def attention(:", "attention.py", "exec")
if sys.argv[1:]:
    serve(int(sys.argv[1]))
for request in map(json.loads, sys.stdin):
    outputs = [{"ids": generate(prompt["ids"], prompt["max_new_tokens"])} for prompt in request["prompts"]]
    print(json.dumps({"outputs": outputs}), flush=True)
