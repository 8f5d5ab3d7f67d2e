"""The stage `chat`: the template, the tokenizer, the server's own defaults, the text of replies and long prompts."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from parity.engines.transcripts.transcript import Body, Transcript
from parity.errors import CannotRun
from parity.explain.replies.naming import OTHER_PROMPT, OTHER_TOKENS, NamedFault
from parity.reference.cases.texts import drawn_text, log_entry
from parity.run.stages.auditor import Auditor
from parity.run.stages.session import NoRoute, Session, StageOutcome, says
from parity.run.stages.text import TextChecks
from parity.store.host.console import step
from parity.store.host.words import listed
from parity.store.records.judgement import CaughtFault, Cause, Stage

LONG_PROMPT = 4250
"""Long enough to cross the limits at which servers most often cut a prompt: 2,048 and 4,096 tokens."""
_TOKENS, _ROOM = 24, 64
_SHORTEST_LONG = 192
_ACCENTS = "Déjà vu à Zürich, señor Ångström"
_TRYING_TEXTS = {
    "digits and spaces": "Add 1234567 and 3.14159, then 2024-01-31.\n\nWhy   these    gaps?\tWE'LL see, won't we?!",
    "accents": f"Is {unicodedata.normalize('NFC', _ACCENTS)} the same as {unicodedata.normalize('NFD', _ACCENTS)}? ½ ﬁ",
    "other scripts": "Translate: 东京是日本的首都。こんにちは 안녕 Привет مرحبا 👩‍👩‍👧 🦜🎉",
    "code": "Fix this:\r\n```python\ndef f(x):\n    if x <= \"a&b\":\n        return {'k': x[0]}  \n```",
    "white space at the ends": "  \n What is in a name? \n",
}
_ODD_WORDS = ("walrus", "copper", "lantern", "plum", "velvet", "anchor", "thistle", "comet", "pickle", "otter", "igloo")
_OF_TOOLS = ("tool definitions", "a tool's result")
"""A server need not take these conversations."""
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_tide",
        "description": "Gives the height of the tide",
        "parameters": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
    },
}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "get_tide", "arguments": '{"port": "Brest"}'}}


def check_chat(session: Session) -> StageOutcome:
    if not session.scorer.prompter.has_template:
        return StageOutcome(Stage("not-applicable", "the model has no chat template"))
    if not session.has_chat:
        raise NoRoute("the server has no chat route")
    plain = {"temperature": 0, "max_tokens": _TOKENS} | (session.logprobs or session.stream)
    conversations = dict(_conversations(session))
    requests = {
        name: each | plain
        for name, each in conversations.items()
        if session.is_accepted(each) and session.fits(each | plain)
    }
    session.scorer.prompter.prompt(next(iter(conversations.values())))  # a template must take a plain question
    if not requests:
        raise CannotRun(f"a context of {session.context} tokens has no room for a conversation.")
    auditor, texts = session.auditor(1 / 2), TextChecks(session)
    with step("trying conversations"):
        replies = session.transcripts(requests, shows_prompts=True)
        if refused := next((each for each in replies if each.left_out and each.where not in _OF_TOOLS), None):
            session_error = f"the model's template takes {refused.where}, but {refused.left_out}"
            return StageOutcome(Stage("not-run", session_error))
        # Wrong text also looks like wrong tokens, so it is looked for first.
        if wrong_text := texts.first_fault(replies):
            return wrong_text
        auditor.add(replies + texts.transcripts)
    if auditor.has_failed:
        return session.outcome(auditor, _short_fault(session, auditor))
    long, length = _try_long_prompt(session, plain)
    if long.has_failed:
        return session.outcome(long, _long_fault(long, length))
    stage = auditor.stage()
    shows = {"count": any(each.prompt_count for each in replies), "IDs": any(each.prompt_ids for each in replies)}
    caught = ["any change to a prompt"] if shows["IDs"] else ["a prompt with a token more or less"] * shows["count"]
    caught += [*dict.fromkeys(texts.would_catch), *(each.text for each in stage.would_catch if each.fault != "junk")]
    caught += [f"a prompt of {length:,} tokens that is cut short"] * bool(length)
    notes = auditor.skipped() + texts.notes
    if refused_here := [name for name in conversations if name not in requests]:
        notes.append(f"not tried, since the model's own template or context does not take it: {listed(refused_here)}")
    wanted = session.job.target.long_prompt
    if wanted and length < 0.9 * wanted - _ROOM:
        notes.append(f"a prompt of {wanted:,} tokens does not fit the model or the server")
    summary = f"{stage.summary}; the longest prompt had {length:,} tokens" if length else stage.summary
    figures = stage.figures | {"longest_prompt": length or max(each.reply.cost for each in auditor.sample)}
    would_catch = [CaughtFault("chat", text) for text in caught if stage.verdict == "pass"]
    return StageOutcome(structs.replace(stage, summary=summary, notes=notes, would_catch=would_catch, figures=figures))


def _conversations(session: Session) -> Iterator[tuple[str, Body]]:
    question, system = session.question, says("system", "You are Pip, a ship's cook. Begin every reply with Ahoy.")
    earlier = [says("user", "My cat is called Quillon."), says("assistant", "Quillon is a fine name for a cat.")]
    late = says("system", "From now on, answer in capital letters, and mention a parrot.")
    yield "a plain question", {"messages": [question()]}
    yield "a question with a short answer", {"messages": [says("user", "What is 2 + 2? Answer with the number alone.")]}
    yield "a system message", {"messages": [system, question()]}
    yield "several turns", {"messages": [*earlier, says("user", "Write a line about my cat, with its name.")]}
    yield "several turns after a system message", {"messages": [system, *earlier, question()]}
    yield "a system message that comes late", {"messages": [system, *earlier, late, question()]}
    for name, text in _TRYING_TEXTS.items():
        yield f"a text with {name}", {"messages": [says("user", text)]}
    asked = [says("user", "How high is the tide in Brest?")]
    result: Body = says("tool", "6.2 m") | {"tool_call_id": _CALL["id"]}

    def shows(request: Body, text: str) -> bool:
        return session.is_accepted(request) and text in session.scorer.prompter.prompt(request).text

    with_tools = {"messages": asked, "tools": [_TOOL]}
    with_result = {"messages": [*asked, says("assistant", "") | {"tool_calls": [_CALL]}, result]}
    if shows(with_tools, "get_tide"):
        yield _OF_TOOLS[0], with_tools
        yield _OF_TOOLS[1], with_tools | with_result
    elif shows(with_result, result["content"]):
        yield _OF_TOOLS[1], with_result


def _short_fault(session: Session, auditor: Auditor) -> NamedFault:
    """Name a fault, and if no known one fits, see whether the model is right where parity applies the template."""
    fault = auditor.fault()
    is_only_counted = (
        fault.cause.summary == OTHER_PROMPT and not auditor.wrongly_prompted[0].reply.transcript.prompt_ids
    )
    is_named = fault.cause.cause in ("chat-template", "prompt-tokens", "sampler", "stopping") and not is_only_counted
    if is_named or not session.has_completions:
        return fault
    grave = [each for each in auditor.worst if each.weighed.evidence > auditor.worst[0].weighed.evidence / 4]
    wrong = [each.reply for each in auditor.wrongly_prompted or grave]
    plain = {"temperature": 0, "max_tokens": _TOKENS} | ({"logprobs": 5} if session.logprobs else session.stream)
    rendered = session.auditor()
    rendered.add(session.transcripts({each.transcript.where: {"prompt": each.prompt.text} | plain for each in wrong}))
    where = listed([each.transcript.where for each in wrong])
    if is_only_counted:
        if rendered.wrong_prompts < len({each.transcript.where for each in wrong}):
            return fault
        evidence = f"{fault.cause.evidence}. The count is also wrong for a text that is already in the model's template"
        return NamedFault(Cause("prompt-tokens", OTHER_TOKENS, evidence, where))
    if rendered.evidence.tokens and not rendered.has_failed:
        evidence = "the same conversations are answered rightly when they are sent already in the model's template"
        return NamedFault(Cause("chat-template", OTHER_PROMPT, evidence, where))
    if all(each.transcript.where.startswith("a text with") for each in wrong):
        return NamedFault(Cause("prompt-tokens", OTHER_TOKENS, "only texts that try a tokenizer go wrong", where))
    return fault


def _try_long_prompt(session: Session, plain: Body) -> tuple[Auditor, int]:
    """Return the auditor of the longest prompt that the server takes, and its length, or 0 if none is long."""
    length = min(session.job.target.long_prompt or LONG_PROMPT, session.context - _ROOM)
    auditor = session.auditor(1 / 2)
    while length >= min(_SHORTEST_LONG, session.job.target.long_prompt or LONG_PROMPT):
        with step(f"trying a prompt of {length:,} tokens"):
            replies: list[Transcript] = []
            for where, request in _long_conversations(session, length):  # one at a time, as each may fill the cache
                replies += session.transcripts({where: request | plain}, shows_prompts=True)
            if not any(each.left_out for each in replies):
                judged = list(auditor.judge(replies))
                return auditor, max((len(each.reply.prompt.ids) for each in judged), default=0)
        length //= 2  # a server may refuse what is too long for it
    return auditor, 0


def _long_conversations(session: Session, length: int) -> Iterator[tuple[str, Body]]:
    """Yield questions whose answers stand at the beginning and in the middle of one long conversation."""
    draw, encode = session.draw, session.scorer.prompter.encode
    questions = ["What is the password of the north gate?", "What did the ferryman shout?"]
    answers = [
        f"The password of the north gate is {' '.join(draw.sample(_ODD_WORDS, 6))}.",
        f"The ferryman shouted {' '.join(draw.sample(_ODD_WORDS, 6))}.",
    ]

    def conversation(fillers: list[str], question: str) -> Body:
        turns = []
        for asked, answer, filler in zip(questions, answers, fillers, strict=True):
            turns += [says("user", asked), says("assistant", answer), says("user", filler), says("assistant", "Noted.")]
        return {"messages": [*turns, says("user", question)]}

    room = (length - len(session.scorer.prompter.prompt(conversation(["", ""], questions[0])).ids) - 2) // 2
    fillers = []
    for line in (lambda number: drawn_text(draw, number).strip() + ".", log_entry):
        lines, used = ["Read this."], 4
        while used + (size := len(encode(text := f" {line(len(lines))}"))) <= room:
            lines.append(text)
            used += size
        fillers.append("".join(lines))
    for part, question in zip(("beginning", "middle"), questions, strict=True):
        yield f"a long prompt with the answer in its {part}", conversation(fillers, question)


def _long_fault(auditor: Auditor, length: int) -> NamedFault:
    """Short conversations have passed, so whatever is wrong comes with the length."""
    fault = auditor.fault()
    if fault.cause.cause not in ("unfaithful", "sampler", "stopping"):
        return fault
    summary = f"short prompts are right, and one of {length:,} tokens is not"
    return NamedFault(replace(fault.cause, cause="unknown", summary=summary))
