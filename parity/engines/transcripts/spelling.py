"""Which tokens an engine wrote: from its IDs, its list of tokens, its stream's chunks, or else its text."""

from dataclasses import dataclass, field, replace
from itertools import takewhile

from parity.engines.replies import Scored
from parity.engines.servers.vocabulary import TextReply, Vocabulary, read_tokens
from parity.engines.transcripts.transcript import Transcript

_LOST = "\ufffd"
_THINK = "<think>"
_UNSEEN = 4
"""So many tokens of a reply may show nowhere: its end token, and those of an unfinished character."""


class LeftOut(Exception):
    """A reply cannot be judged. The message says why, in words that hold for many replies."""


@dataclass(frozen=True)
class Spelling:
    ids: list[int]
    is_whole: bool
    """Whether they account for all of the reply's text."""
    is_guessed: bool = False
    """Whether they are only the usual tokens of that text."""
    candidates: list[Scored] = field(default_factory=list)
    assumed: int = 0
    """How many of the first tokens a reasoning parser is taken to have removed."""
    breaks_off: bool = False
    """Whether the next token is known only to be no valid text."""


def spell(transcript: Transcript, vocabulary: Vocabulary, prompt: str) -> Spelling:
    """Return a reply's tokens, as far as they can be known. `prompt` is the text that came before them."""
    spelling = _from_list(transcript, vocabulary)
    if transcript.ids:
        candidates = spelling.candidates if spelling.ids == transcript.ids[: len(spelling.ids)] else []
        return Spelling(transcript.ids, True, candidates=candidates)
    if not spelling.ids:
        spelling = _of_reasoning(transcript, vocabulary, prompt) or _from_text(transcript, vocabulary)
    elif not (spelling.is_whole or transcript.reasoning or transcript.calls_tools):
        by_chunk = _from_text(transcript, vocabulary)
        if not by_chunk.is_guessed and by_chunk.ids[: len(spelling.ids)] == spelling.ids:
            spelling = replace(by_chunk, candidates=spelling.candidates)
    if spelling.is_whole and transcript.count:
        room = _UNSEEN + len(spelling.ids) // 8 * spelling.is_guessed + max(map(len, transcript.stops), default=0)
        if transcript.count > len(spelling.ids) + room:
            raise LeftOut("the server counts more tokens than it shows, as with hidden reasoning")
    return spelling


def _from_list(transcript: Transcript, vocabulary: Vocabulary) -> Spelling:
    # llama-server lists a drafted token as certain, and without candidates.
    listed = [
        replace(each, logprob=each.logprob or None) if not each.candidates else each for each in transcript.listed
    ]
    is_parsed = transcript.reasoning or transcript.calls_tools
    text = b"".join(each.data for each in listed).decode(errors="replace") if is_parsed else transcript.text
    positions, is_whole = read_tokens(TextReply(text, listed, None, transcript.count, None), vocabulary)
    ids = [token for token, _ in positions]
    if transcript.count not in (len(ids), len(ids) + 1) or transcript.pieces:
        # A stream may leave out the entry of a token whose text it held back.
        shown = transcript.text.encode(errors="replace")
        known = max(vocabulary.spelt(ids, opening + shown) for opening in (b"", b" "))
        is_complete = len(vocabulary.joined(ids[:known]).strip()) >= len(shown.strip())
        if transcript.count != len(ids):
            ids, is_whole = ([], False) if is_parsed else (ids[:known], is_whole and known == len(ids) and is_complete)
    return Spelling(ids, is_whole, candidates=[candidates for _, candidates in positions[: len(ids)]])


def _of_reasoning(transcript: Transcript, vocabulary: Vocabulary, prompt: str) -> Spelling | None:
    """What follows the reasoning is left out, since the marks between the two are not known exactly."""
    if not transcript.reasoning:
        return None
    if vocabulary.id_of(_THINK.encode()) is None:
        raise LeftOut("a reasoning parser has removed marks that are not known")
    opening = "" if prompt.rstrip().endswith(_THINK) else _THINK
    opening += "" if (prompt + opening).endswith("\n") or transcript.reasoning.startswith("\n") else "\n"
    assumed = vocabulary.ids_of(opening)
    ids = vocabulary.ids_of(transcript.reasoning.partition(_LOST)[0].rstrip())[:-1]
    return Spelling(assumed + ids, False, is_guessed=True, assumed=len(assumed))


def _from_text(transcript: Transcript, vocabulary: Vocabulary) -> Spelling:
    if transcript.calls_tools:
        raise LeftOut("a parser has taken a tool call out of the text")
    text, is_lost, _ = transcript.text.partition(_LOST)
    pieces = list(takewhile(lambda piece: _LOST not in piece, filter(None, transcript.pieces)))
    tokens = [vocabulary.id_of(piece.encode(errors="replace")) for piece in pieces]
    # Most servers send a chunk for each token. A proxy may cut the text anew, and so does holding back a stop string.
    is_by_token = bool(pieces) and 10 * tokens.count(None) <= len(pieces) and not transcript.stops
    # A token that ends inside a character gives part of its text to a later chunk.
    is_exact = is_by_token and None not in tokens and all(piece[0].isascii() for piece in pieces[1:])
    is_exact = is_exact and len(pieces) <= (transcript.count or 0) <= len(transcript.pieces) + 1
    ids: list[int] = []
    for piece in _rejoined(pieces) if is_by_token else [text]:
        token = vocabulary.id_of(piece.encode(errors="replace")) if is_by_token else None
        ids += vocabulary.ids_of(piece) if token is None else [token]
    ids = ids[: vocabulary.spelt(ids, text.encode(errors="replace"))]
    if text.endswith(" ") and (is_lost or transcript.finish_reason != "stop"):
        ids = ids[:-1]  # its last token may end inside a character
    is_whole = not is_lost and vocabulary.joined(ids) == text.encode(errors="replace")
    return Spelling(ids, is_whole, is_guessed=bool(is_lost) or not is_exact, breaks_off=bool(is_lost))


def _rejoined(pieces: list[str]) -> list[str]:
    """Join a lone space to the character after it, whose first bytes were most likely in the same token."""
    joined: list[str] = []
    for piece in pieces:
        joined.append(joined.pop() + piece if joined[-1:] == [" "] and not piece[0].isascii() else piece)
    return joined
