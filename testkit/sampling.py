"""Transcripts from transformers' own `generate`, with or without a fault, in the form that `parity audit` reads."""

import json
import random
import tempfile
from contextlib import contextmanager
from pathlib import Path

from parity.store.records.target_table import make_target
from parity.store.workspace.pins import make_pin
from parity.store.workspace.root import Workspace

SYSTEM = "You are a cheerful guide who answers in a few plain sentences."
_FORMS = (
    "Tell me a short story about {}.",
    "Explain {} to a child.",
    "What would you like to know about {}, and why?",
    "Write a letter to a friend about {}.",
    "Give me some advice on {}.",
    "Describe a day spent with {}.",
)
_TOPICS = (
    "bees|volcanoes|an old lighthouse|jazz|sleep|night trains|chess|coral reefs|money|baking bread|computers|"
    "migrating birds|glass|a lost dog|football|the printing press|rivers|winter|a crowded market|the moon"
)


def conversations(count, seed, system=SYSTEM):
    """Different open-ended questions, each after a system message."""
    draw = random.Random(seed)
    questions = [form.format(topic) for form in _FORMS for topic in _TOPICS.split("|")]
    opening = [{"role": "system", "content": system}] if system else []
    if count > len(questions):
        questions = [f"{draw.randrange(10**9)}: {draw.choice(questions)}" for _ in range(count)]
    return [[*opening, {"role": "user", "content": text}] for text in draw.sample(questions, count)]


class Writer:
    """A model that writes replies. `config` replaces values of its config.json."""

    def __init__(self, name, dtype="float32", **config):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype), **config)

    def records(
        self, chats, declared, *, actual=None, render=None, junk=0, ids=False, logprobs=False, tokens=100, seed=0
    ):
        """Requests that declare one sampler, with replies from the `actual` one.

        `render` turns the template's text into the prompt that is really used. A share `junk` of the tokens comes from
        anywhere in the vocabulary. Without `ids` a reply has nothing but its text and the reason for its end.
        """
        import torch

        tokenizer, end = self.tokenizer, self.tokenizer.eos_token_id
        texts = [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
        inputs = tokenizer(list(map(render or str, texts)), add_special_tokens=False, padding=True, return_tensors="pt")
        settings = {"top_k": 0, **declared, **(actual or {})}
        settings = {"do_sample": True, **settings} if settings["temperature"] else _without_sampling(settings)

        def with_junk(_, scores):
            return torch.where(torch.rand(len(scores), 1) < junk, torch.rand_like(scores), scores)

        torch.manual_seed(seed)
        written = self.model.generate(
            input_ids=inputs.input_ids,
            attention_mask=inputs.attention_mask,
            max_new_tokens=tokens,
            pad_token_id=end,
            logits_processor=[with_junk] if junk else [],
            return_dict_in_generate=True,
            output_logits=logprobs,
            **settings,
        )
        best = torch.stack(written.logits, 1).float().log_softmax(2).topk(5) if logprobs else None
        for number, row in enumerate(written.sequences[:, inputs.input_ids.shape[1] :].tolist()):
            row = row[: row.index(end) + 1] if end in row else row
            message = {"role": "assistant", "content": tokenizer.decode(row, skip_special_tokens=True)}
            choice = {"message": message, "finish_reason": "stop" if row[-1] == end else "length"}
            if best:
                steps = zip(row, best.indices[number].tolist(), best.values[number].tolist(), strict=False)
                choice["logprobs"] = {"content": [_listed(*step) for step in steps]}
            request = {"messages": chats[number], "max_tokens": tokens, **declared}
            yield {"request": request, "response": {"choices": [choice | ({"token_ids": row} if ids else {})]}}


def _listed(token, candidates, values):
    return {
        "id": token,
        "top_logprobs": [{"id": each, "logprob": value} for each, value in zip(candidates, values, strict=True)],
    }


def _without_sampling(settings):
    return {"do_sample": False, "repetition_penalty": settings.get("repetition_penalty", 1.0)}


def without_system(text):
    """A ChatML prompt without its system message."""
    return text[text.index("<|im_start|>user") :]


@contextmanager
def scorer_of(model, dtype, backend="cpu"):
    """Start the reference, and give a function that makes a new scorer with it."""
    from parity.reference.model import Reference
    from parity.reference.transcripts.scorer import Scorer

    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(Path(scratch))
        with Reference(workspace, make_pin(workspace, str(model), None, False), backend=backend) as reference:
            yield lambda: Scorer(reference, make_target("transcripts", "cpu", dtype))


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
