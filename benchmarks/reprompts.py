"""How many tokens a diverging run asks for, beside asking for all that remain each time.

python -m benchmarks.reprompts

The engine is simulated: it gives the golden's token, except at a share of the positions that are drawn at random.
"""

import random
from pathlib import Path

from parity.engines import Engine, Expected, Job, Output
from parity.engines.follow import follow
from parity.store.records.row import Pin
from parity.store.records.target_table import make_target
from parity.store.workspace.root import Workspace

PROMPTS, PROMPT_LENGTH = 16, 16


class Diverging(Engine):
    def __init__(self, job, wrong):
        super().__init__(job)
        self.wrong, self.asked, self.requests = wrong, 0, 0

    def decode(self, requests):
        self.asked += sum(each.max_new_tokens for each in requests)
        self.requests += len(requests)
        return [Output.of(self._tokens(each)) for each in requests]

    def _tokens(self, request):
        start = len(request.ids) - PROMPT_LENGTH
        return [int(at in self.wrong[request.index]) for at in range(start, start + request.max_new_tokens)]

    def identity(self):
        raise NotImplementedError


def main():
    job = Job(Workspace(Path.cwd()), Pin(), make_target("command", "cpu", "bfloat16", reprompts=8))
    print("| Tokens a prompt | Positions that diverge | Asking for all that remain | parity | Requests, each way |")
    print("|---|---|---|---|---|")
    for tokens in (32, 256):
        prompts = [Expected("case", [0] * PROMPT_LENGTH, tokens, [(0, None)] * tokens)] * PROMPTS
        for share in (0.03, 0.15, 0.5):
            draw = random.Random(0)
            wrong = [[at for at in range(tokens) if draw.random() < share] for _ in prompts]
            follow(engine := Diverging(job, wrong), prompts, range(PROMPTS))
            again = [tokens - at - 1 for each in wrong for at in each[: job.target.reprompts] if at + 1 < tokens]
            clean = PROMPTS * tokens
            ratios = f"{1 + sum(again) / clean:.1f} times | {engine.asked / clean:.1f} times"
            print(f"| {tokens} | {share:.0%} | {ratios} | {PROMPTS + len(again)}, {engine.requests} |")


if __name__ == "__main__":
    main()
