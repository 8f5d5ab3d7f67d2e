"""The samples of lm-evaluation-harness. They hold a task's settings, which each kind of model reads in its own way."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from parity.engines.transcripts.transcript import Body, Transcript, transcripts_of

_TIME_IN_NAME = re.compile(r"_\d{4}-\d\d-\d\dT[\d.-]+$")
_LOCAL_MODELS = ("hf", "hf-auto", "huggingface", "vllm", "sglang")
"""These heed `do_sample`, and draw new random numbers for each reply."""
_API_SEED = 1234
"""The API models send one seed with every request, and do not log it."""


class EvaluationRun(msgspec.Struct):
    """The `config` in a run's results. It is empty if those are not at hand."""

    model: str = ""
    model_args: Any = None


def is_results(fields: Body) -> bool:
    return fields.keys() >= {"results", "config"}


def files_of_same_run(samples: Path) -> list[Path]:
    """The harness writes a run's results beside its samples, with the same time in their names."""
    time = _TIME_IN_NAME.search(samples.stem)
    return sorted(samples.parent.glob(f"*{time[0]}.json")) if time else []


def transcripts_of_sample(fields: Body, run: EvaluationRun, where: str) -> Iterator[Transcript]:
    arguments = fields["arguments"]
    if isinstance(arguments, dict):
        arguments = [_in_order(each) for each in _in_order(msgspec.convert(arguments, dict[str, Body]))]
    arguments, answers = msgspec.convert(arguments, list[list[Any]]), msgspec.convert(fields["resps"], list[list[Any]])
    if not (arguments and all(arguments) and all(answers) and len(arguments) == len(answers)):
        raise ValueError("`resps` must hold the replies to each of the `arguments`")
    for (context, *more), texts in zip(arguments, answers, strict=True):
        if not (more and isinstance(settings := more[0], dict)):
            yield Transcript(where=where, request={}, left_out="the task scores given answers, and generates none")
            continue
        for text in msgspec.convert(texts, list[str]):
            if len(more) > 1:
                yield Transcript(
                    where=where, request={}, text=text, left_out="the task's images or sounds are not kept"
                )
            elif "think_end_token" in str(run.model_args):
                yield Transcript(where=where, request={}, text=text, left_out="the harness has removed the reasoning")
            else:
                yield from transcripts_of(_request(context, settings, run), {"choices": [{"text": text}]}, where)


def _in_order(numbered: Body) -> list[Any]:
    """Return the values of keys such as arg_0 and arg_1, which another program may have written in any order."""
    return [numbered[name] for name in sorted(numbered, key=lambda name: (len(name), name))]


def _request(context: Any, settings: Body, run: EvaluationRun) -> Body:
    if isinstance(context, list) and len(context) == 1 and isinstance(context[0], str):
        context = json.loads(context[0])  # a conversation for a chat API
    request = settings | {"prompt" if isinstance(context, str) else "messages": context}
    request |= {"stop": settings.get("until"), "temperature": _temperature(settings, run)}
    if run.model not in _LOCAL_MODELS:
        request["seed"] = settings.get("seed", _API_SEED)
    return request


def _temperature(settings: Body, run: EvaluationRun) -> Any:
    """Return None if it depends on the kind of model, and that is not known."""
    by_api, do_sample = settings.get("temperature", 0), settings.get("do_sample")
    by_local = 0 if do_sample is False else settings.get("temperature", None if do_sample else 0)
    if run.model in _LOCAL_MODELS:
        return by_local
    return by_api if run.model.endswith("completions") or by_api == by_local else None
