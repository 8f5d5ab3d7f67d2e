"""From transcripts to replies that the judge can weigh."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise

import msgspec
import numpy as np

from parity.engines.servers.vocabulary import Vocabulary
from parity.engines.transcripts.spelling import LeftOut, Spelling, spell
from parity.engines.transcripts.transcript import Transcript, sampler_of
from parity.errors import BadInput, CannotRun, brief
from parity.judge.replies.doubts import doubts_of
from parity.judge.replies.scored import GROUPS, ScoredReply, chances
from parity.reference.hf.loading import is_out_of_memory
from parity.reference.model import Reference
from parity.reference.patching import applied
from parity.reference.scoring import Text
from parity.reference.transcripts.image_rounding import MeterWithImages
from parity.reference.transcripts.passes import LogitTable, gathered, logits_along, tabulated
from parity.reference.transcripts.prompts import Prompter, RenderedPrompt
from parity.reference.transcripts.suspects import Suspect
from parity.store.host.files import read_bytes
from parity.store.records.codec import parse_json
from parity.store.records.oracle import Floats, Ints
from parity.store.records.row import Target
from parity.store.records.sampler import Sampler

_MOST_CANDIDATES = 5
_IMPOSSIBLE = -1000
"""Servers list a token that their sampler has cut off with a log-probability far below this."""
_MOST_CHARACTERS_A_TOKEN = 64
_CORRECT = Suspect("unknown", "")


@dataclass(frozen=True)
class TokenizedReply:
    transcript: Transcript
    prompt: RenderedPrompt
    spelling: Spelling
    sampler: Sampler
    adds_end: bool
    """Whether it ended on an end token that the server does not show."""
    hides_end: bool
    """Whether it might have done so without that being known."""

    def __len__(self) -> int:
        return len(self.spelling.ids) + (self.adds_end or self.spelling.breaks_off)

    @property
    def cost(self) -> int:
        """The tokens that a pass over it takes."""
        return len(self.prompt.ids) + len(self)


class Scorer:
    """Scores with a reference that has been started, for an engine that rounds as `target` does."""

    def __init__(self, reference: Reference, target: Target) -> None:
        if not hasattr(reference.tokenizer, "backend_tokenizer"):
            raise CannotRun("replies are judged by their text, and this model has no tokenizer that can read it.")
        self.reference, self.target = reference, target
        own_file = reference.weights.paths.get("tokenizer.json")
        self.vocabulary = Vocabulary(own_file or reference.tokenizer.backend_tokenizer.to_str())
        self.prompter = Prompter(reference, self.vocabulary)
        self.meter = MeterWithImages(reference, target, self.prompter)
        self.defaults = _model_defaults(reference)
        self.ends = list(dict.fromkeys([*reference.job.eos_ids, *self.vocabulary.markers]))
        self._tokens_of_stops = lru_cache(64)(self._tokens_that_may_stop)

    def tokenized(self, transcript: Transcript, declared: Sampler) -> TokenizedReply:
        """Raise LeftOut if the reply cannot be judged. `declared` has the settings that its request does not name."""
        if transcript.left_out:
            raise LeftOut(transcript.left_out)
        context = self.reference.context or math.inf
        if len(transcript.text) > _MOST_CHARACTERS_A_TOKEN * context:
            raise LeftOut("it is longer than the model's context")
        prompt = self.prompter.of_transcript(transcript)
        spelling, sampler = spell(transcript, self.vocabulary, prompt.text), transcript.sampler.over(declared)
        ids, most = spelling.ids, transcript.most_tokens or math.inf
        if max([*prompt.ids, *ids], default=0) >= self.reference.vocab_size:
            raise BadInput(f"{transcript.where}: it has a token ID that is outside the model's vocabulary.")
        hides_end = bool(transcript.stops) or transcript.finish_reason not in ("stop", "length")
        is_at_limit = (transcript.count or len(ids) + 3 * spelling.is_guessed) >= most
        adds_end = transcript.finish_reason == "stop" and spelling.is_whole and not (hides_end or is_at_limit)
        adds_end = adds_end and bool(self.ends) and not (ids and ids[-1] in self.ends)
        reply = TokenizedReply(transcript, prompt, spelling, sampler, adds_end, hides_end)
        if not (prompt.ids and len(reply)):
            raise LeftOut("it has no text that can be read as tokens")
        if reply.cost > context + 1:
            raise LeftOut("it is longer than the model's context")
        return reply

    def scored(self, replies: Sequence[TokenizedReply], suspect: Suspect = _CORRECT) -> list[ScoredReply]:
        """Score replies in one pass, as if the engine had the `suspect`'s fault."""
        texts, listed = self._texts(replies, suspect), [self._listed(each) for each in replies]
        chosen = np.array([token for _, ids in texts for token in ids])
        wanted = np.column_stack([chosen, np.concatenate([ids for ids, _ in listed])])
        model, in_parts = self.reference.model, self.reference.prefills_in_parts
        try:
            with self.reference.numerics(), applied(suspect.change(model).edits):
                whole = tabulated(logits_along(model, texts, in_parts=in_parts), wanted)
        except Exception as error:  # an unusual architecture fails in its own way
            if not (is_out_of_memory(error) or isinstance(error, RuntimeError)):
                raise
            raise CannotRun(f"the reference could not score the replies ({brief(error)}).") from error
        spans = pairwise(accumulate(map(len, replies), initial=0))
        tables = [LogitTable._make(column[start:end].copy() for column in whole) for start, end in spans]
        if suspect is _CORRECT:
            self.meter.measure(texts, tables)
        return list(map(self._assembled, replies, texts, tables, (logprobs for _, logprobs in listed)))

    def chances_under(self, suspect: Suspect, reply: TokenizedReply, scored: ScoredReply) -> Floats:
        """Return the chances of a scored reply's own columns under a fault. The groups move as the lower tokens do."""
        model, singles = self.reference.model, scored.top_ids.shape[1]
        with self.reference.numerics(), applied(suspect.change(model).edits):
            logits = logits_along(model, self._texts([reply], suspect), in_parts=self.reference.prefills_in_parts)
            moved = np.maximum(gathered(logits, scored.top_ids), -1e4) - scored.logits[:, :singles]
        of_groups = moved[:, singles // 2 :].mean(axis=1, keepdims=True).repeat(scored.logits.shape[1] - singles, 1)
        return chances(replace(scored, logits=scored.logits + np.hstack([moved, of_groups])), scored.sampler)

    def applies(self, suspect: Suspect, reply: TokenizedReply) -> bool:
        if suspect.constant:
            return bool(suspect.change(self.reference.model))
        ids = suspect.prompt_ids(self.prompter, reply.transcript.request, reply.prompt)
        return ids != reply.prompt.ids

    def _texts(self, replies: Sequence[TokenizedReply], suspect: Suspect) -> list[Text]:
        return [
            (
                suspect.prompt_ids(self.prompter, each.transcript.request, each.prompt),
                each.spelling.ids + (self.ends[:1] if each.adds_end else [0] * each.spelling.breaks_off),
            )
            for each in replies
        ]

    def _listed(self, reply: TokenizedReply) -> tuple[Ints, Floats]:
        """Return the IDs and the log-probabilities of the candidates. One that is no number counts as far off."""
        ids, logprobs = np.zeros((len(reply), _MOST_CANDIDATES), int), np.full((len(reply), _MOST_CANDIDATES), np.nan)
        for position, candidates in enumerate(reply.spelling.candidates):
            for rank, (token, logprob) in enumerate(candidates[:_MOST_CANDIDATES]):
                if logprob is None or math.isnan(logprob) or not 0 <= token < self.reference.vocab_size:
                    token, logprob = 0, -_IMPOSSIBLE
                if logprob > _IMPOSSIBLE:
                    ids[position, rank], logprobs[position, rank] = token, min(logprob, -_IMPOSSIBLE)
        return ids, logprobs

    def _assembled(self, reply: TokenizedReply, text: Text, table: LogitTable, logprobs: Floats) -> ScoredReply:
        (prompt_ids, ids), spelling, singles = text, reply.spelling, table.top_ids.shape[1]
        if reply.adds_end and (is_end := np.isin(table.top_ids[-1], self.ends)).any():
            table.chosen[-1] = is_end.argmax()
            ids = [*ids[:-1], int(table.top_ids[-1, table.chosen[-1]])]
        is_unsure = reply.prompt.is_unsure or (spelling.is_guessed and reply.sampler.temperature != 0)
        hidden, fitting = np.zeros((2, *table.logits.shape), bool)
        if reply.hides_end:
            hidden[:, :singles] = np.isin(table.top_ids, self._tokens_of_stops(reply.transcript.stops))
        if spelling.is_guessed:
            fitting[:, :singles] = self._fitting(
                spelling.ids, table.top_ids, may_go_on=bool(reply.transcript.stops) or spelling.breaks_off
            )
        spellings = np.arange(table.logits.shape[1]) == table.chosen[:, None]
        if spelling.breaks_off:  # leaving that token out would make the reply seem to avoid all such tokens
            texts = [self.vocabulary.decoded([token]) for token in table.top_ids[-1].tolist()]
            before = reply.transcript.text.partition("\ufffd")[0]
            may_be_space = not before or before.endswith(" ")
            spellings[-1] = [(may_be_space and text == " ") or "\ufffd" in text for text in texts] + [True] * GROUPS
            table.chosen[-1], fitting[-1] = spellings[-1].argmax(), False
        scored = ScoredReply(
            prompt_ids,
            ids,
            table.top_ids,
            table.logits,
            table.sizes,
            table.chosen,
            reply.sampler,
            self.defaults,
            self.meter.along(text, is_unsure=is_unsure),
            judged=np.ones(len(ids), bool),
            spellings=spellings,
            hidden=hidden,
            repeated=np.zeros(len(ids), bool),
            listed=np.stack([logprobs, table.wanted[:, 1:]], axis=1),
        )
        return doubts_of(scored, fitting, spelling.assumed) if spelling.is_guessed else scored

    def _fitting(self, ids: list[int], top_ids: Ints, *, may_go_on: bool) -> list[list[bool]]:
        """Return which of each position's tokens would have given the same text.

        Servers trim both its ends, and with `may_go_on` a stop string may have cut it inside a token.
        """
        vocabulary, fitting = self.vocabulary, []
        rest, unseen = vocabulary.joined(ids), set(vocabulary.markers) - set(self.reference.job.eos_ids)

        def fits(piece: bytes) -> bool:
            return rest.startswith(piece) or (piece.startswith(rest) and (may_go_on or piece.rstrip() == rest))

        for position, tokens in enumerate(top_ids.tolist()):
            pieces = [b"" if token in unseen else vocabulary.bytes_of(token) or b"\xff" for token in tokens]
            fitting.append([fits(piece) or (not position and fits(piece.lstrip())) for piece in pieces])
            rest = rest[len(vocabulary.joined(ids[position : position + 1])) :]
        return fitting

    def _tokens_that_may_stop(self, stops: tuple[str, ...]) -> list[int]:
        """Return the end tokens, and those that may begin, hold or go on with one of these stop strings."""
        patterns = []
        for stop in (each.encode(errors="replace") for each in stops):
            patterns += [re.escape(stop), *(re.escape(stop[:cut]) + rb"\Z" for cut in range(1, min(len(stop), 64)))]
            patterns += [rb"\A" + re.escape(stop[cut:]) for cut in range(1, min(len(stop), 64))]
        return self.ends + (self.vocabulary.matching(re.compile(b"|".join(patterns))) if patterns else [])


def _model_defaults(reference: Reference) -> Sampler:
    """Return the settings in the model's generation_config.json."""
    path = reference.weights.paths.get("generation_config.json")
    try:
        return sampler_of(parse_json(read_bytes(path), path.name)) if path else Sampler()
    except msgspec.ValidationError as error:
        raise BadInput(f"the model's generation_config.json has a setting that cannot be used: {error}.") from None
