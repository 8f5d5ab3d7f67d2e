"""Finding the fault under which some replies are likeliest, and naming it only if they would pass with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.engines.replies import prompt_difference
from parity.explain.replies.fitting import (
    CLEAR_GAIN,
    SamplerChange,
    change_in_words,
    fit_sampler,
    gain_of,
    likelihood,
    mixed,
    shuns_likely_tokens,
)
from parity.explain.replies.judged import JudgedReply
from parity.explain.replies.race import DECISIVE, LONG_PROMPT, SuspectRace
from parity.judge.constants import FALSE_ALARMS
from parity.judge.replies.evidence import ReplyEvidence
from parity.judge.replies.scored import ScoredReply
from parity.reference.transcripts.scorer import Scorer
from parity.reference.transcripts.suspects import PROMPT_SUSPECTS, Suspect
from parity.store.host.console import step
from parity.store.host.words import count, quoted
from parity.store.records.judgement import Cause, Picture

OTHER_PROMPT = "the conversation becomes another prompt than the model's template gives"
OTHER_TOKENS = "the prompt is split into other tokens than the model's"
_LEFT_UNEXPLAINED = 0.2


@dataclass(frozen=True)
class NamedFault:
    cause: Cause
    sampler: SamplerChange | None = None
    """The settings that fit, if they are the cause."""
    pictures: Sequence[Picture] = ()


def name_fault(scorer: Scorer, sample: Sequence[JudgedReply], favoured: Sequence[Suspect] = ()) -> NamedFault:
    """Name the cause of a sample that fails. The `favoured` suspects already have evidence behind them."""
    sample = sorted(sample, key=lambda each: -each.weighed.evidence)
    scored, worst = [each.scored for each in sample], sample[0]
    if stopping := _wrong_end(scorer, sample):
        return NamedFault(stopping)
    with step("looking for the sampler that fits"):
        change = fit_sampler(scored)
    resampled = [change.applied(each) for each in scored]
    gains = np.array([gain_of(each, other) for each, other in zip(scored, resampled, strict=True)])
    passes = gains.sum() > CLEAR_GAIN and not _evidence(resampled, FALSE_ALARMS**2).has_failed
    suspect, rescored, gain = None, scored, 0.0
    # A wrong prompt or model makes replies look hotter. It does not look like a cut-off, a penalty or a colder sampler.
    is_hotter = change.heat > 1 or "temperature" in change.settings
    passes = passes and not (is_hotter and shuns_likely_tokens(resampled))
    if not passes or is_hotter or (favoured and gains.sum() < 2 * DECISIVE):
        with step("trying faults on the reference"):
            suspect, rescored, gain = SuspectRace(scorer, sample).winner(gains, favoured)
    if suspect:  # it may have won before all were tried
        scored, gains = scored[: len(rescored)], gains[: len(rescored)]
    shape, of_shape = max(_shapes(scored), key=lambda each: each[1])
    before, tokens = _evidence(scored), count(sum(int(each.judged.sum()) for each in scored), "token")

    def because(nats: float) -> str:
        return f"{tokens} are 10^{nats / np.log(10):.0f} times as likely with this fault as without it"

    # A prompt that is cut at another place than was tried still comes far nearer.
    is_near_cut = suspect and suspect.cause == "truncation" and gain > before.tokens
    if suspect and gain > max(gains.sum(), of_shape, CLEAR_GAIN) and (is_near_cut or _accounts_for(before, rescored)):
        detail = _difference(scorer, suspect, sample)
        return NamedFault(Cause(suspect.cause, suspect.words, because(gain) + detail))
    if passes and gains.sum() > of_shape:
        words = change_in_words(change, worst.scored.sampler)
        return NamedFault(Cause("sampler", words, f"{because(gains.sum())}, and then pass"), change)
    if of_shape > max(gain, gains.sum(), CLEAR_GAIN):
        return NamedFault(replace(shape, evidence=because(of_shape) + _worst_token(scorer, worst)))
    nearest = suspect.words if suspect and gain > gains.sum() else change_in_words(change, worst.scored.sampler)
    evidence = f"no known fault accounts for them{_worst_token(scorer, worst)}"
    evidence += f". The nearest is that {nearest}" if max(gain, gains.sum()) > CLEAR_GAIN else ""
    return NamedFault(Cause("unfaithful", "the replies do not come from this model with these settings", evidence))


def name_wrong_prompt(scorer: Scorer, wrong: Sequence[JudgedReply]) -> Cause:
    """Name the cause of replies whose prompts the engine shows or counts otherwise than the model's files do."""
    first = min(wrong, key=lambda each: len(each.reply.prompt.ids))
    transcript, expected = first.reply.transcript, first.reply.prompt.ids

    def fits(suspect: Suspect, each: JudgedReply) -> bool:
        shown = each.reply.transcript
        ids = suspect.prompt_ids(scorer.prompter, shown.request, each.reply.prompt)
        return ids == shown.prompt_ids if shown.prompt_ids else len(ids) == shown.prompt_count

    # A server may have several faults, so a suspect need only account for most of these prompts.
    accounted = {
        suspect: [each for each in wrong if fits(suspect, each)] for suspect in PROMPT_SUSPECTS if fits(suspect, first)
    }
    most = max(accounted.values(), key=len, default=[])
    suspects = [suspect for suspect, own in accounted.items() if len(own) == len(most) > len(wrong) / 2]
    tried = [(suspect, scorer.scored([each.reply for each in most], suspect)) for suspect in suspects]
    fitting = [each for each in tried if transcript.prompt_ids or not _evidence(each[1]).has_failed]
    best = max(fitting, key=lambda each: sum(map(gain_of, (one.scored for one in most), each[1])), default=None)
    found = transcript.prompt_ids or (
        best and best[0].prompt_ids(scorer.prompter, transcript.request, first.reply.prompt)
    )
    counted = len(found) if found else transcript.prompt_count or 0
    evidence = f"the server's prompt has {count(counted, 'token')}, and the model's own has {len(expected):,}"
    difference = found and f"the server {prompt_difference(expected, found, scorer.vocabulary.decoded)}"
    if best:
        return Cause(best[0].cause, best[0].words, f"{difference}; {evidence}", transcript.where)
    if len(expected) > LONG_PROMPT and counted < 0.98 * len(expected):
        return Cause("truncation", "part of a long prompt is dropped", evidence, transcript.where)
    is_same_text = found and scorer.vocabulary.joined(found) == scorer.vocabulary.joined(expected)
    evidence = f"{difference}; {evidence}" if difference else evidence
    if is_same_text or not transcript.request.get("messages"):
        return Cause("prompt-tokens", OTHER_TOKENS, evidence, transcript.where)
    return Cause("chat-template", OTHER_PROMPT, evidence, transcript.where)


def _evidence(replies: Sequence[ScoredReply], chance: float = FALSE_ALARMS) -> ReplyEvidence:
    evidence = ReplyEvidence(chance)
    for each in replies:
        evidence.add(each)
    return evidence


def _accounts_for(before: ReplyEvidence, replies: Sequence[ScoredReply]) -> bool:
    after = _evidence(replies)
    return not after.has_failed or after.peak < _LEFT_UNEXPLAINED * before.peak


def _shapes(replies: Sequence[ScoredReply]) -> Iterator[tuple[Cause, float]]:
    """Yield the ways of drawing tokens that no setting describes, each with its gain."""

    def gain(share: float, is_junk: bool) -> float:
        others = (each.sizes if is_junk else (each.logits == each.logits[:, :1]) * 1.0 for each in replies)
        gains = (mixed(each, share, other) - likelihood(each) for each, other in zip(replies, others, strict=True))
        return sum(float(one[each.judged].sum()) for each, one in zip(replies, gains, strict=True))

    for share in (0.1, 0.2, 0.3, 0.5, 0.7):
        words = (
            f"about {share:.0%} of the tokens are the likeliest one, and not drawn, as when a draft is always accepted"
        )
        yield Cause("sampler", words, ""), gain(share, False)
    for one_in in (10, 30, 100):
        yield Cause("unfaithful", f"about one token in {one_in} is junk", ""), gain(1 / one_in, True)


def _wrong_end(scorer: Scorer, sample: Sequence[JudgedReply]) -> Cause | None:
    """Return a cause if every impossible token is an end, or stands where the reply had to end."""
    places = [(each, at) for each in sample for at in each.weighed.impossible]
    early = [each for each, at in places if each.scored.ids[at] in scorer.ends and at == len(each.scored.ids) - 1]
    late = [each for each, at in places if each.scored.top_ids[at, 0] in scorer.reference.job.eos_ids]
    if not places or len(early) + len(late) < len(places):
        return None
    summary = "replies end where the model would go on" if early else "replies go on where the model ends them"
    return Cause("stopping", summary, _worst_token(scorer, (early or late)[0]).removeprefix("; "))


def _difference(scorer: Scorer, suspect: Suspect, sample: Sequence[JudgedReply]) -> str:
    for reply in (each.reply for each in sample if suspect.reprompt and scorer.applies(suspect, each.reply)):
        found = suspect.prompt_ids(scorer.prompter, reply.transcript.request, reply.prompt)
        difference = prompt_difference(reply.prompt.ids, found, scorer.vocabulary.decoded)
        return f"; in {reply.transcript.where}, it is as if the server {difference}"
    return ""


def _worst_token(scorer: Scorer, judged: JudgedReply) -> str:
    if not judged.weighed.impossible:
        return ""
    at, scored = judged.weighed.impossible[0], judged.scored
    before, found, best = (
        quoted(scorer.vocabulary.decoded(ids))
        for ids in ((scored.prompt_ids + scored.ids[:at])[-8:], [scored.ids[at]], [int(scored.top_ids[at, 0])])
    )
    return f"; in {judged.reply.transcript.where}, {found} follows {before}, where the model expects {best}"
