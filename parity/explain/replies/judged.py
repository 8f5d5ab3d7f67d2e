"""A reply with all that has been found out about it."""

from dataclasses import dataclass

from parity.judge.replies.evidence import Weighed
from parity.judge.replies.scored import ScoredReply
from parity.reference.transcripts.scorer import TokenizedReply

_DATE_TOKENS = 3
"""Another date may be written with so many tokens more or fewer."""


@dataclass(frozen=True)
class JudgedReply:
    reply: TokenizedReply
    weighed: Weighed

    @property
    def scored(self) -> ScoredReply:
        return self.weighed.band.reply

    @property
    def has_wrong_prompt(self) -> bool:
        """Whether the engine shows, or counts, other tokens than those of the model's own prompt."""
        transcript, prompt = self.reply.transcript, self.reply.prompt
        if transcript.prompt_ids and not prompt.is_unsure:
            return transcript.prompt_ids != prompt.ids
        counted = len(transcript.prompt_ids or ()) or transcript.prompt_count or len(prompt.ids)
        return abs(counted - len(prompt.ids)) > _DATE_TOKENS * prompt.is_unsure
