"""The stage `images`: whether a vision model behind the server sees the picture that it is sent."""

from parity.engines.transcripts.images import NEEDS_EXTRA, can_read_images, image_urls, takes_images
from parity.engines.transcripts.transcript import Body
from parity.errors import CannotRun
from parity.run.stages.session import NoRoute, Session, StageOutcome
from parity.store.records.judgement import Stage
from parity.store.workspace.suites import read_suite

_TOKENS, _TOKENS_OF_TEXT = 32, 64
"""A reply without log-probabilities says less, so it is longer."""


def check_images(session: Session) -> StageOutcome:
    own = _own_requests(session)
    try:
        return _check(session, own)
    except NoRoute as reason:
        if own:
            raise CannotRun(f"some of the prompts have images, and {reason}.") from None
        raise


def _check(session: Session, own: dict[str, Body]) -> StageOutcome:
    if session.engine.served.takes_images is False:
        raise NoRoute("the server takes no images")
    if not takes_images(vars(session.scorer.reference.checkpoint.config)):
        return StageOutcome(Stage("not-applicable", "the model takes no images"))
    if not session.scorer.prompter.has_template:
        raise NoRoute("the model has no chat template to say where an image goes")
    if not session.has_chat:
        raise NoRoute("the server has no chat route")
    if not can_read_images():
        raise CannotRun(f"{NEEDS_EXTRA}.")
    from parity.run.stages.image_checks import ImageChecks

    tokens = _TOKENS if session.logprobs else _TOKENS_OF_TEXT
    greedy = {"temperature": 0, "max_tokens": tokens} | (session.logprobs or session.stream)
    if "chat" not in session.passed:  # a fault that shows without images must not be blamed on them
        auditor = session.auditor(1 / 3)
        auditor.add(session.transcripts({f"text {at}": greedy | {"messages": [session.question()]} for at in "1234"}))
        if auditor.has_failed:
            return session.outcome(auditor)
    return ImageChecks(session, greedy).run(own)


def _own_requests(session: Session) -> dict[str, Body]:
    suite = read_suite(session.job.goldens_from or session.job.workspace, session.job.row)
    return {
        f"prompt {number} of the case {case}": {"messages": prompt.messages, "max_tokens": prompt.tokens}
        for case in session.job.target.cases or suite
        for number, prompt in enumerate(suite[case], 1)
        if image_urls(prompt.messages)
    }
