"""A real model behind the wire formats of vLLM, SGLang and llama-server, for tests that need a server to misbehave.

python -m tests.support.fake_server KIND MODEL_FOLDER PORT [--die-on N]
"""

import argparse
import json
import os
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tokenizers import Tokenizer

from testkit.faulty_engine import Model

DECODE_ROUTES = {"vllm": "/v1/completions", "sglang": "/generate", "llama-cpp": "/completion"}
NAME = "served"


class FakeServer(ThreadingHTTPServer):
    """`hooks[route](body, reply)` may edit a reply, or return (status, body[, headers]) or a handler's function."""

    request_queue_size = 64

    def __init__(self, kind, folder, port=0, fault=None):
        super().__init__(("127.0.0.1", port), _Handler)
        self.kind, self.route, self.url = kind, DECODE_ROUTES[kind], f"http://127.0.0.1:{self.server_port}"
        self.model, self.tokenizer = Model(folder, fault), Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        ends = json.loads(Path(folder, "generation_config.json").read_text())["eos_token_id"]
        self.eos_ids = ends if isinstance(ends, list) else [ends]
        self.source, self.key, self.hooks, self.seen = "/remote/model", None, {}, []
        self.folder = Path(folder)
        self._lock = threading.Lock()

    def bodies(self):
        return [body for route, body in self.seen if route == self.route]

    def error(self, status, message):
        details = {"vllm": {"type": "BadRequestError", "param": None, "code": status}, "llama-cpp": {"code": status}}
        return status, {"error": {"message": message, **details.get(self.kind, {})}}

    def answer(self, route, body):
        if route == self.route:
            return {"vllm": self._vllm, "sglang": self._sglang, "llama-cpp": self._llama}[self.kind](body)
        if route == "/tokenize":
            return {"tokens": self.tokenizer.encode(body["content" if self.kind == "llama-cpp" else "prompt"]).ids}
        return {"/health": {}, **self._descriptions()}.get(route)

    def _descriptions(self):
        if self.kind == "vllm":
            return {"/version": {"version": "1.2.3"}, "/v1/models": {"data": [{"id": NAME, "root": self.source}]}}
        if self.kind == "sglang":
            return {
                "/server_info": {"version": "1.2.3", "device": "cpu", "api_key": self.key, "uptime": len(self.seen)},
                "/model_info": {"model_path": self.source, "served_model_name": NAME},
            }
        return {
            "/props": {"build_info": "1.2.3", "model_path": self.source},
            "/v1/models": {"data": [{"id": NAME, "meta": {"n_vocab": self.model.config["vocab_size"]}}]},
        }

    def _generate(self, ids, tokens, top_k):
        with self._lock:
            [output] = self.model.generate([{"ids": ids, "max_new_tokens": tokens}], top_k or 1, self.eos_ids)
        return output["ids"], output["logprobs"] if top_k else None

    def _vllm(self, body):
        assert (body["model"], body["temperature"], body["add_special_tokens"]) == (NAME, 0, False)
        assert (body["repetition_penalty"], body["presence_penalty"], body["frequency_penalty"]) == (1, 0, 0)
        assert body["return_token_ids"] and body["return_tokens_as_token_ids"]
        ids, steps = self._generate(body["prompt"], body["max_tokens"], body["logprobs"])
        top = steps and {"top_logprobs": [{f"token_id:{token}": value for token, value in step} for step in steps]}
        return {"choices": [{"text": "", "token_ids": ids, "prompt_token_ids": body["prompt"], "logprobs": top}]}

    def _sglang(self, body):
        sampling = body["sampling_params"]
        assert sampling["temperature"] == 0
        top_k = body["top_logprobs_num"] if body["return_logprob"] else 0
        ids, steps = self._generate(body["input_ids"], sampling["max_new_tokens"], top_k)
        meta = {"prompt_tokens": len(body["input_ids"]), "finish_reason": {"type": "length", "length": len(ids)}}
        if steps:
            meta["output_top_logprobs"] = [[[value, token, None] for token, value in step] for step in steps]
        return {"text": "", "output_ids": ids, "meta_info": meta}

    def _llama(self, body):
        assert body["temperature"] == 0 and body["return_tokens"] and "ignore_eos" not in body
        ids, steps = self._generate(body["prompt"], body["n_predict"], body["n_probs"])
        listed = [
            {"id": chosen, "top_logprobs": [{"id": token, "logprob": value} for token, value in step]}
            for chosen, step in zip(ids, steps or (), strict=False)
        ]
        return {"tokens": ids, "tokens_evaluated": len(body["prompt"]), "completion_probabilities": listed}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._serve(None)

    def do_POST(self):
        self._serve(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _serve(self, body):
        server = self.server
        server.seen.append((self.path, body))
        if server.key and self.path != "/health" and self.headers["Authorization"] != f"Bearer {server.key}":
            return self._send(*server.error(401, f"Unauthorized: {self.headers['Authorization']}"))
        reply = server.answer(self.path, body)
        changed = server.hooks[self.path](body, reply) if self.path in server.hooks else None
        with suppress(ConnectionError):
            if callable(changed):
                return changed(self)
            self._send(*changed or ((404, {"detail": "Not Found"}) if reply is None else (200, reply)))

    def _send(self, status, reply, headers=()):
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *ignored):
        pass


@contextmanager
def serving(kind, folder, fault=None):
    with FakeServer(kind, folder, fault=fault) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=DECODE_ROUTES)
    parser.add_argument("folder")
    parser.add_argument("port", type=int)
    parser.add_argument("--die-on", type=int, help="Exit on a request for this many tokens.")
    arguments = parser.parse_args()
    server = FakeServer(arguments.kind, arguments.folder, arguments.port)
    server.source = arguments.folder

    def die(body, reply):
        if body.get("max_tokens") == arguments.die_on:
            print("out of memory", file=sys.stderr, flush=True)
            os._exit(9)

    server.hooks = {server.route: die} if arguments.die_on else {}
    with Path("pids").open("a") as file:
        print(os.getpid(), file=file)
    server.serve_forever()


if __name__ == "__main__":
    main()
