"""A stand-in for a server with OpenAI's chat and completions routes, with one fault of the kinds in public reports.

python -m testkit.chat_server MODEL PORT [--fault NAME] [--dtype D] [--text-only] [--chat-only]

It counts cached tokens as a prefix cache would, but computes every prompt anew.
"""

import argparse
import codecs
import json
import random
import threading
import unicodedata
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.generation import logits_process

from parity.engines.servers.vocabulary import Vocabulary
from parity.reference.hf.decoding import cache_argument
from testkit import quick_llama
from testkit.llama import save_tiny_for_gguf
from testkit.models import END

FAULTS = {
    "chat": {
        "system-dropped": "chat-template",
        "late-system-dropped": "chat-template",
        "start-token-added": "chat-template",
        "assistant-turn-not-opened": "chat-template",
        "messages-trimmed": "chat-template",
        "role-in-capitals": "chat-template",
        "tool-result-dropped": "chat-template",
        "accents-composed": "prompt-tokens",
        "spaces-joined": "prompt-tokens",
        "stream-drops-spaces": "detokenizer",
        "stream-repeats-a-chunk": "detokenizer",
        "stream-loses-its-end": "detokenizer",
        "held-text-lost": "detokenizer",
        "spaces-doubled": "detokenizer",
        "stop-string-ignored": "stopping",
        "stop-string-kept": "stopping",
        "always-finishes-with-stop": "stopping",
        "one-token-too-many": "stopping",
        "middle-of-prompt-dropped": "truncation",
        "start-of-prompt-dropped": "truncation",
        "default-penalty": "sampler",
    },
    "sampling": {
        "temperature-twice": "sampler",
        "temperature-ignored": "sampler",
        "one-seed": "sampler",
        "hidden-top-k": "sampler",
        "top-p-ignored": "sampler",
        "top-k-one-too-many": "sampler",
        "greedy-without-logprobs": "sampler",
    },
    "load": {
        "crossed-rows": "batching",
        "cancel-spoils-cache": "prefix-cache",
        "state-after-cancel": "request-state",
        "cache-ignores-first-block": "prefix-cache",
    },
}
"""By the stage that should find them, each with the cause that is due.

More have a test of their own: `stream-splits-characters`, `wrong-draft`, `rare-junk`, `one-junk-reply`,
`leaked-prompt` and `dies`.
"""
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_BLOCK, _LIMIT = 16, 512


def save_tiny_chat(folder, architecture="llama", **config):
    """A tiny model with a chat template, which writes ASCII with spaces, and now and then ends its reply."""
    from safetensors.torch import load_file, save_file

    save_tiny_for_gguf(folder, architecture, **{"max_position_embeddings": 1024} | config)
    tokenizer = AutoTokenizer.from_pretrained(folder, bos_token="<end>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    tensors = load_file(path := Path(folder, "model.safetensors"))
    tensors["lm_head.weight"][[END, *tokenizer.encode(" ")]] *= torch.tensor([[30], [34]])
    save_file(tensors, path, {"format": "pt"})
    return folder


class ChatServer(ThreadingHTTPServer):
    """`rate` is the share of the replies that a rare fault strikes. `seen` has every request's body."""

    request_queue_size = 512
    auto_class = AutoModelForCausalLM

    def __init__(self, model, fault=None, dtype="float32", *, port=0, text_only=False, chat_only=False, rate=0.1):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url, self.fault, self.rate = f"http://127.0.0.1:{self.server_port}", fault, rate
        self.text_only, self.key = text_only, None
        self.routes = ["/v1/chat/completions", "/v1/completions"][: 1 if chat_only else 2]
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.vocabulary = Vocabulary(self.tokenizer.backend_tokenizer.to_str())
        self.model = self.auto_class.from_pretrained(model, dtype=getattr(torch, dtype))
        self.cache_name, self.is_quick = cache_argument(self.model), quick_llama.fits(self.model)
        self.context = self.model.config.get_text_config().max_position_embeddings
        self.lock, self.draw, self.seen = threading.Lock(), random.Random(0), []
        self.rows, self.blocks, self.spoiled, self.left_over, self.most_in_flight = {}, set(), set(), [], 0
        self.first_blocks = {}

    def prompt_ids(self, body):
        fault = self.fault
        if "messages" not in body:
            return self.tokenizer.encode(self._as_split(body["prompt"]))
        messages = [
            message | {"content": message["content"].strip()} if fault == "messages-trimmed" else message
            for number, message in enumerate(body["messages"])
            if message["role"] != "system" or fault not in ("system-dropped", number and "late-system-dropped")
            if message["role"] != "tool" or fault != "tool-result-dropped"
        ]
        opens = fault != "assistant-turn-not-opened"
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=opens)
        text = text.replace("user", "USER") if fault == "role-in-capitals" else text
        start = [self.tokenizer.bos_token_id] * (fault == "start-token-added")
        return start + self.tokenizer.encode(self._as_split(text), add_special_tokens=False)

    def _as_split(self, text):
        if self.fault == "accents-composed":
            return unicodedata.normalize("NFC", text)
        return text.replace("   ", " ") if self.fault == "spaces-joined" else text

    def _as_computed(self, ids):
        if len(ids) > _LIMIT and self.fault == "middle-of-prompt-dropped":
            return ids[: _LIMIT // 2] + ids[-_LIMIT // 2 :]
        if len(ids) > _LIMIT and self.fault == "start-of-prompt-dropped":
            return ids[-_LIMIT:]
        if self.fault == "cancel-spoils-cache" and tuple(ids[:_BLOCK]) in self.spoiled:
            return ids[-1:] * 2 * _BLOCK + ids[2 * _BLOCK :]
        if self.fault == "cache-ignores-first-block":
            return self.first_blocks.setdefault(tuple(ids[_BLOCK : 3 * _BLOCK]), ids[:_BLOCK]) + ids[_BLOCK:]
        left_over, self.left_over = self.left_over, []
        return left_over + ids if self.fault == "state-after-cancel" else ids

    def _next_logits(self, ids, cache):
        if self.is_quick:
            return quick_llama.next_logits(self.model, ids, cache)
        return self.model(torch.tensor([ids]), **{self.cache_name: cache}).logits[0, -1].float()

    def _chosen(self, logits, context, body, draw):
        fault, temperature = self.fault, body.get("temperature", 1)
        steps = [logits_process.RepetitionPenaltyLogitsProcessor(1.3)] * (
            fault == "default-penalty" and "messages" in body
        )
        if fault == "greedy-without-logprobs" and not body.get("logprobs") and len(context) % 2:
            temperature = 0
        if temperature:
            power = {"temperature-twice": 2, "temperature-ignored": 0}.get(fault, 1)
            steps.append(logits_process.TemperatureLogitsWarper(float(temperature**power)))
            if top_k := body.get("top_k") or (10 if fault == "hidden-top-k" else 0):
                steps.append(logits_process.TopKLogitsWarper(top_k + (fault == "top-k-one-too-many")))
            if fault != "top-p-ignored":
                steps.append(logits_process.TopPLogitsWarper(body.get("top_p", 1)))
            steps.append(logits_process.MinPLogitsWarper(body.get("min_p", 0)))
        [logits] = logits_process.LogitsProcessorList(steps)(torch.tensor([context]), logits[None])
        return draw.choices(range(len(logits)), logits.softmax(0).tolist())[0] if temperature else int(logits.argmax())

    def tokens(self, body, prompt):
        """Yield each token with the log-probabilities at its position, and on the last one the reason for the end."""
        draw = random.Random(body.get("seed", 0 if self.fault == "one-seed" else self.draw.random()))
        most = min(body.get("max_tokens", 16), self.context - len(prompt)) + (
            self.fault == "one-token-too-many" and "messages" in body
        )
        context, cache, row = list(prompt), {} if self.is_quick else DynamicCache(), object()
        new, fault, leak = self._as_computed(prompt), self._rare_fault(body, draw), []
        try:
            for number in range(most):
                with self.lock, torch.inference_mode():
                    logits = self._next_logits(new, cache)
                    others, self.rows[row] = (
                        [each for key, each in self.rows.items() if key is not row],
                        (logits, prompt),
                    )
                    self.most_in_flight = max(self.most_in_flight, len(self.rows))
                    logits = others[0][0] if fault == "crossed-rows" and number == 3 and others else logits
                    token = self._chosen(logits, context, body, draw)
                if number == 2 and (self.drafts(body) or fault in ("rare-junk", "one-junk-reply")):
                    token = int(logits.topk(40).indices[-1])
                if fault == "leaked-prompt" and number == 0 and others:
                    leak = others[0][1][-60:-20]
                token = leak.pop(0) if leak else token
                new, finish = [token], "stop" if token == self.tokenizer.eos_token_id else None
                context += new
                yield token, logits.log_softmax(0), finish or ("length" if number + 1 == most else None)
                if finish:
                    return
        finally:
            with self.lock:
                del self.rows[row]

    def _rare_fault(self, body, draw):
        """Return the fault if it strikes this reply."""
        if (
            self.fault == "one-junk-reply"
            and body.get("stream_options")
            and not body["temperature"]
            and 8 < body["max_tokens"] < 40
        ):
            self.fault = None
            return "one-junk-reply"
        return self.fault if draw.random() < self.rate else None

    def drafts(self, body):
        return self.fault == "wrong-draft" and not body.get("logprobs")

    def pieces(self, body, prompt):
        """The same with each token's text first, which is held back while it may begin a stop string."""
        fault, is_stream = self.fault, body.get("stream")
        stops = [] if fault == "stop-string-ignored" else body.get("stop", [])
        decoder, held = codecs.getincrementaldecoder("utf-8")("replace"), ""
        for number, (token, logprobs, finish) in enumerate(self.tokens(body, prompt)):
            data = b"" if finish == "stop" else self.vocabulary.bytes_of(token)
            held += decoder.decode(data, bool(finish) or bool(is_stream and fault == "stream-splits-characters"))
            ends = [held.index(stop) + len(stop) * (fault == "stop-string-kept") for stop in stops if stop in held]
            unsure = [at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops)]
            cut = min(ends or (unsure if not finish or fault == "held-text-lost" else []), default=len(held))
            text, held, finish = held[:cut], held[cut:], "stop" if ends else finish
            if "messages" in body:
                text = text.replace(" ", "  ") if fault == "spaces-doubled" else text
                finish = "stop" if finish and fault == "always-finishes-with-stop" else finish
            if is_stream:
                text = text.strip(" ") if fault == "stream-drops-spaces" else text
                text *= 2 if fault == "stream-repeats-a-chunk" and number == 4 else 1
                text = "" if fault == "stream-loses-its-end" and finish else text
            yield text, token, logprobs, finish
            if finish:
                return

    def cached(self, prompt):
        first = _BLOCK if self.fault == "cache-ignores-first-block" else 0
        starts = [tuple(prompt[first:end]) for end in range(_BLOCK, len(prompt), _BLOCK)]
        found = _BLOCK * sum(hash(each) in self.blocks for each in starts)
        self.blocks.update(map(hash, starts))
        return found

    def cancelled(self, prompt):
        self.spoiled.add(tuple(prompt[:_BLOCK]))
        self.left_over = prompt[-4 * _BLOCK :]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        models = {"data": [{"id": "served", "owned_by": "tests", "max_model_len": self.server.context}]}
        self._whole(*((200, models) if self.path == "/v1/models" else (404, {})))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append(body)
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self._whole(401, {})
        if self.path not in server.routes:
            return self._whole(404, {})
        if server.fault == "dies" and len(server.rows) > 3:
            return self._whole(500, {"error": {"message": "the engine is dead"}})
        prompt = server.prompt_ids(body)
        if prompt is None:
            return self._whole(400, {"error": {"message": "a message's content must be a string"}})
        if len(prompt) >= server.context:
            return self._whole(400, {"error": {"message": "the prompt is longer than the context"}})
        usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": {"cached_tokens": server.cached(prompt)}}
        pieces = server.pieces(body, prompt)
        if not body.get("stream"):
            pieces = list(pieces)
            return self._whole(200, self._chunk(body, pieces, usage | {"completion_tokens": len(pieces)}))
        self.send_response(200)
        self.end_headers()
        try:
            for number, piece in enumerate(pieces, 1):
                chunk = self._chunk(body, [piece], usage | {"completion_tokens": number})
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        except ConnectionError:
            pieces.close()
            return server.cancelled(prompt)
        with suppress(ConnectionError):
            self.wfile.write(b"data: [DONE]\n\n")

    def _chunk(self, body, pieces, usage):
        def entry(token, logprobs):
            data = self.server.vocabulary.bytes_of(token)
            return {
                "id": token,
                "token": data.decode(errors="replace"),
                "bytes": [*data],
                "logprob": logprobs[token].item(),
            }

        text, finish = "".join(piece[0] for piece in pieces), pieces[-1][3]
        said = (
            {"delta" if body.get("stream") else "message": {"content": text}} if "messages" in body else {"text": text}
        )
        choice = said | {"finish_reason": finish}
        if body.get("logprobs") and not self.server.text_only:
            most = body.get("top_logprobs", 0) if "messages" in body else body["logprobs"]
            content = [
                entry(token, values)
                | {"top_logprobs": [entry(each, values) for each in values.topk(most).indices.tolist()]}
                for _, token, values, _ in pieces
            ]
            choice["logprobs"] = {"content": content}
        timings = {"timings": {"draft_n": usage["completion_tokens"] // 2}} if self.server.drafts(body) else {}
        return {"choices": [choice]} | ({"usage": usage, **timings} if finish else {})

    def _whole(self, status, content):
        self.send_response(status)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(json.dumps(content).encode())

    def log_message(self, *ignored):
        pass


@contextmanager
def serving(model, fault=None, dtype="float32", **options):
    with ChatServer(model, fault, dtype, **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("port", type=int)
    parser.add_argument("--fault")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--text-only", action="store_true")
    parser.add_argument("--chat-only", action="store_true")
    ChatServer(**vars(parser.parse_args())).serve_forever()
