"""A command engine that replays answers.json, and runs a line of Python on each reply before it is sent.

    python scripted_engine.py [BEFORE_REPLY [AT_EXIT]]

Each process and request is noted in the files `pids` and `requests`.
"""

import json
import os
import sys
import time
from pathlib import Path


def note(name, value):
    with Path(name).open("a") as file:
        print(json.dumps(value), file=file)


def continuation(answers, ids):
    for answer in answers:
        done = len(ids) - len(answer["prompt"])
        if done >= 0 and (answer["prompt"] + answer["ids"])[: len(ids)] == ids:
            return {"ids": answer["ids"][done:], "logprobs": answer["logprobs"][done:]}
    raise SystemExit(f"asked off the golden's path: {ids}")


def fork_sleeper():
    if (pid := os.fork()) == 0:
        time.sleep(600)
    note("pids", pid)


def main(before_reply="", at_exit=""):
    note("pids", os.getpid())
    for line in sys.stdin:
        note("requests", request := json.loads(line))
        answers = json.loads(Path("answers.json").read_text())
        outputs = [continuation(answers, prompt["ids"]) for prompt in request["prompts"]]
        reply = {"outputs": outputs}
        exec(before_reply, globals(), {"request": request, "reply": reply, "outputs": outputs, "first": outputs[0]})
        print(json.dumps(reply), flush=True)
    exec(at_exit)


if __name__ == "__main__":
    main(*sys.argv[1:])
