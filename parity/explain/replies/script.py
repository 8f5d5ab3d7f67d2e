#!/usr/bin/env python3
"""Shows a fault of an LLM server. It needs only Python 3.9: python3 THIS_FILE [URL]

The exit status is 1 if the fault shows, 0 if it does not, and 3 if the server cannot be asked.
PLAN has the requests, and what the model's own files say of each reply.
"""

import http.client
import json
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

PLAN: dict[str, Any] = {}


def ask(plan: dict[str, Any], step: dict[str, Any]) -> dict[str, Any]:
    """Send a step's request, and return its reply's text, log-probabilities, finish_reason and prompt_tokens."""
    url, key = urlsplit(plan["url"].rstrip("/").removesuffix("/v1")), os.environ.get(plan["key_variable"])
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    connection = kind(url.netloc, timeout=600)
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
    connection.request("POST", url.path + step["route"], json.dumps(step["request"]), headers)
    with connection.getresponse() as response:
        if response.status != 200:
            raise (SystemError if response.status == 500 else OSError)(f"HTTP {response.status}")
        chunks = [] if step["request"].get("stream") else [json.load(response)]
        for line in response:
            if line.startswith(b"data:") and b"[DONE]" not in line[:16]:
                chunks.append(json.loads(line[5:]))
            if len(chunks) == step.get("cancel_after"):
                break
    connection.close()
    time.sleep(step.get("pause", 0))
    reply: dict[str, Any] = {"text": "", "logprobs": []}
    for chunk in chunks:
        reply.update(chunk.get("usage") or {})
        for choice in chunk.get("choices") or []:
            reply["text"] += (
                (choice.get("message") or choice.get("delta") or {}).get("content") or choice.get("text") or ""
            )
            reply["logprobs"] += (choice.get("logprobs") or {}).get("content") or []
            reply["finish_reason"] = choice.get("finish_reason") or reply.get("finish_reason")
    return reply


def fault_in(reply: dict[str, Any], step: dict[str, Any]) -> str:
    """Return what is wrong with one reply, if anything."""
    text = reply["text"].strip()
    for name, expected in step.get("expect", {}).items():
        if reply.get(name) not in expected:
            return f"{name} is {reply.get(name)!r}, and not {expected[0]!r}"
    if "usual" in step and not text.startswith(tuple(step["starts_with"])) and text not in step["or_is"]:
        return f"the reply is {text!r}, and the model writes {step['usual']!r}"
    errors = []
    for listed, (token, logprob) in zip(reply["logprobs"], step.get("logprobs", [])):  # noqa: B905
        if listed["token"] != token:
            break
        errors.append(listed["logprob"] - logprob)
    if errors and math.hypot(*errors) > step["most_drift"] * math.sqrt(len(errors) + 4):
        return f"the log-probabilities of {text!r} are off by {[round(each, 3) for each in errors]}"
    return ""


def fault_in_share(texts: list[str], step: dict[str, Any]) -> str:
    """Return a message if far more or fewer of the sampled replies are in a set than the model's chances allow."""
    share = sum(text in step["among"] for text in texts) / len(texts)
    nearest = min(max(share, step["share"][0]), step["share"][1])
    pairs = ((share, nearest), (1 - share, 1 - nearest))
    if len(texts) * sum(seen * math.log(seen / max(due, 1e-9)) for seen, due in pairs if seen) < 12:
        return ""
    return f"{share:.0%} of {len(texts)} replies are among {step['among'][:8]}, and the model allows {nearest:.0%}"


def run(plan: dict[str, Any]) -> list[tuple[int, str]]:
    """Play the steps for up to so many rounds, and return the faults of the first round that has any, by request."""
    steps, texts = plan["steps"], []
    with ThreadPoolExecutor(plan["at_once"]) as pool:
        for number in range(plan["rounds"]):
            replies = list(pool.map(lambda step: ask(plan, step), steps))
            faults = [fault_in(reply, step) for reply, step in zip(replies, steps)]  # noqa: B905
            if "among" in steps[0]:
                texts += [reply["text"] for reply in replies]
                faults[0] = fault_in_share(texts, steps[0])
            if any(faults):
                return [(number * len(steps) + at, fault) for at, fault in enumerate(faults) if fault]
    return []


def main() -> int:
    plan = {**PLAN, "url": sys.argv[1] if sys.argv[1:] else PLAN["url"]}
    try:
        faults = run(plan)
    except (SystemError, ConnectionResetError, http.client.HTTPException) as error:
        faults = [(0, f"the server failed ({error!r})")]
    except OSError as error:
        print(f"Cannot ask {plan['url']}: {error}. A key is read from {plan['key_variable']}.")
        return 3
    for number, fault in faults:
        print(f"Request {number + 1}: {fault}")
    print(f"The fault shows: {plan['fault']!r}" if faults else "The fault does not show.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
