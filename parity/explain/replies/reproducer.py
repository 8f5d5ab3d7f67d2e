"""Plans for the script that shows a fault without parity: requests, each with what any correct server answers."""

import http.client
import math
import pprint
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from parity.engines.transcripts.client import ChatCall, ChatClient
from parity.engines.transcripts.transcript import Body, Transcript
from parity.explain.replies import script
from parity.explain.replies.fitting import SamplerChange
from parity.explain.replies.judged import JudgedReply
from parity.judge.replies.band import Band
from parity.judge.replies.scored import chances, shares
from parity.reference.images.passes import IdsWithImages, decode_with_images
from parity.reference.transcripts.scorer import Scorer
from parity.store.host.console import step
from parity.store.host.files import read_text, write_atomic
from parity.store.records.oracle import Floats
from parity.store.records.trace import Request

_SAME_CONTEXT = 3
"""The script asks one question again and again, so its rounding does not average out. It is allowed so many times."""
_MOST_REQUESTS, _EVIDENCE_WANTED = 4000, 50


@dataclass(frozen=True)
class ScriptPlan:
    steps: list[tuple[ChatCall, Body]]
    """Each call, with the script's keys for what its reply must be."""
    at_once: int = 1
    rounds: int = 1
    is_fatal: bool = False
    """Whether the fault is that the server fails."""


def greedy_step(scorer: Scorer, call: ChatCall) -> tuple[ChatCall, Body]:
    """Return the call as a greedy one, with every beginning that rounding allows its reply."""
    body = call.body | {"temperature": 0}
    if call.cancel_after or body.get("stop") or scorer.target.sampler.over(scorer.defaults).penalties:
        return call, {}
    asked = Transcript(where="", request=body)
    prompt_ids = scorer.prompter.of_transcript(asked).ids
    if isinstance(prompt_ids, IdsWithImages):
        output = decode_with_images(scorer.reference.model, prompt_ids, body["max_tokens"], scorer.ends)
    else:
        [output] = scorer.reference.decode([Request(prompt_ids, body["max_tokens"])])
    rounding = scorer.scored([scorer.tokenized(replace(asked, ids=output.ids), asked.sampler)])[0].rounding
    is_near = output.top_logprobs[:, :1] - output.top_logprobs < rounding.firm[:, None]

    def text(ids: list[int]) -> str:
        shown = [token for token in ids if token not in scorer.ends]
        return scorer.vocabulary.decoded(shown).partition("\ufffd")[0].strip()

    is_open = is_near.all(axis=1) | (is_near & np.isin(output.top_ids, _other_markers(scorer))).any(axis=1)
    end = int(is_open.argmax()) if is_open.any() else len(output.ids)
    branches = [[*output.ids[:at], int(token)] for at in range(end) for token in output.top_ids[at][is_near[at]][1:]]
    expected: Body = {"starts_with": [], "or_is": []}
    for ids in (output.ids[:end], *branches):
        is_over = len(ids) == body["max_tokens"] or any(token in scorer.ends for token in ids)
        is_whole = is_over and "\ufffd" not in scorer.vocabulary.decoded(ids)
        expected["or_is" if is_whole else "starts_with"].append(text(ids))
    expected["usual"] = text(output.ids)
    if body.get("logprobs"):
        listed = zip(output.ids, output.top_logprobs[:, 0].tolist(), strict=True)
        expected["logprobs"] = [(scorer.vocabulary.decoded([token]), round(value, 5)) for token, value in listed]
        expected["most_drift"] = round(4 * float(rounding.level.max()), 5)
    return replace(call, body=body), expected


def plans_for(
    scorer: Scorer, wrong: Sequence[JudgedReply], sample: Sequence[JudgedReply], sampler: SamplerChange | None
) -> Iterator[ScriptPlan]:
    """Yield plans for a fault that needs no other requests beside it, the simplest first."""
    for each in wrong:
        request, prompt = each.reply.transcript.request, each.reply.prompt
        if each.has_wrong_prompt and each.reply.transcript.prompt_count != len(prompt.ids):
            call = ChatCall(
                {key: request[key] for key in request.keys() & {"messages", "prompt", "tools"}} | {"max_tokens": 1}
            )
            yield ScriptPlan([(call, {"expect": {"prompt_tokens": [len(prompt.ids)]}})])
    for each in wrong:
        if each.scored.is_greedy or np.isfinite(each.weighed.errors).any():
            yield ScriptPlan([greedy_step(scorer, ChatCall(each.reply.transcript.request))])
    sampled = [each for each in sample if each.scored.sampler.temperature]
    for position in range(3):
        plans = (_by_share(scorer, each, position, sampler) for each in sampled if len(each.reply) > position + 1)
        if best := min(filter(None, plans), key=lambda plan: plan.rounds, default=None):
            yield best


def _by_share(scorer: Scorer, judged: JudgedReply, position: int, sampler: SamplerChange | None) -> ScriptPlan | None:
    """Return a plan that counts how often a reply begins as this one does, and goes on with one of some tokens."""
    reply = replace(judged.scored, repeated=np.zeros(len(judged.reply), bool))
    band, singles, given = Band.of(reply), reply.top_ids.shape[1], reply.ids[:position]
    best = shares((band.usual == band.usual.max(axis=1, keepdims=True)) * 1.0)
    fault = chances(reply, sampler.of(reply.sampler)) if sampler else (band.usual + best) / 2
    room = _SAME_CONTEXT * float(reply.rounding.level[0]) / (reply.sampler.temperature or 1)
    plans = []
    for among in (fault > band.most, fault < band.least):
        columns = np.flatnonzero(among[position, :singles])

        def chance(of_columns: Floats, lean: float, columns: Any = columns) -> float:
            parts = np.clip(
                [*reply.at_chosen(of_columns)[:position], of_columns[position, columns].sum()], 1e-9, 1 - 1e-9
            )
            return float(np.prod(1 / (1 + (1 / parts - 1) * math.exp(-lean))))

        least, most, wrong = chance(band.least, -room), chance(band.most, room), chance(fault, 0)
        nearest = min(max(wrong, least), most)
        gain = wrong * math.log(wrong / nearest) + (1 - wrong) * math.log((1 - wrong) / (1 - nearest))
        tokens = reply.top_ids[position, columns].tolist()
        texts = [_whole_text(scorer, [*given, token]) for token in tokens]
        others = {
            _whole_text(scorer, [*given, token]) for token in reply.top_ids[position].tolist() if token not in tokens
        }
        is_unclear = others & {*texts} or "\ufffd" in "".join(texts) or {*given, *tokens} & {*_other_markers(scorer)}
        if gain * _MOST_REQUESTS > _EVIDENCE_WANTED and not is_unclear:
            request = {key: value for key, value in judged.reply.transcript.request.items() if key != "seed"}
            expected = {"among": texts, "share": [round(least, 6), round(most, 6)]}
            steps = [(ChatCall(request | {"max_tokens": position + 1}), expected)]
            # A fault that has no settings is only roughly known, and so is the number of requests that it takes.
            plans.append(ScriptPlan(steps, rounds=math.ceil(_EVIDENCE_WANTED / gain * (1 if sampler else 3))))
    return min(plans, key=lambda plan: plan.rounds, default=None)


def _other_markers(scorer: Scorer) -> list[int]:
    """Return the special tokens that a correct server may show, hide or end a reply on."""
    return [token for token in scorer.ends if token not in scorer.reference.job.eos_ids]


def _whole_text(scorer: Scorer, ids: list[int]) -> str:
    return scorer.vocabulary.decoded([token for token in ids if token not in scorer.ends])


def write_reproducer(path: Path, plans: Iterable[ScriptPlan], client: ChatClient, fault: str, key_variable: str) -> str:
    """Write the first plan that shows the fault on this server, and say how that went."""
    with step("looking for a script that shows the fault"):
        for plan in plans:
            steps = [
                {"route": client.route(call.body), "request": client.fields | call.body}
                | {name: value for name in ("cancel_after", "pause") if (value := getattr(call, name))}
                | expected
                for call, expected in plan.steps
            ]
            content = {"fault": fault, "url": str(client.connection.url), "key_variable": key_variable}
            whole: Body = content | {"at_once": plan.at_once, "rounds": plan.rounds, "steps": steps}
            shown = "which was not tried, since the server has failed" if plan.is_fatal else _tried(whole)
            if shown:
                text = read_text(Path(script.__file__)).replace(
                    "= {}\n", f"= {pprint.pformat(whole, width=116, sort_dicts=False)}\n", 1
                )
                write_atomic(path, text.encode(errors="backslashreplace"))
                return f"wrote {path}, {shown}"
    return f"wrote no {path}: none of the short scripts that were tried shows this fault"


def _tried(plan: Body) -> str | None:
    try:
        faults = script.run(plan)
    except (SystemError, OSError, ValueError, http.client.HTTPException):
        return None
    most = plan["rounds"] * len(plan["steps"])
    return f"which showed the fault at request {faults[0][0] + 1:,} of at most {most:,}" if faults else None
