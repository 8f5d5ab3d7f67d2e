"""What a reviewer needs to see of a changed golden: tokens, margins, and which way they moved."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from parity.errors import BadInput
from parity.judge.constants import NEAR_TIE
from parity.judge.divergence import context, oracle_candidates
from parity.review.diff.changes import find_staged
from parity.store.records.changes import first_difference
from parity.store.records.codec import digest, parse_json, plain
from parity.store.records.golden import Expected, Golden
from parity.store.records.keys import Key
from parity.store.records.oracle import Oracle
from parity.store.records.review import Change
from parity.store.workspace.goldens import oracle_path, read_floats, read_golden
from parity.store.workspace.oracles import unpack
from parity.store.workspace.root import Workspace
from parity.store.workspace.tree import CommitTree, Tree

Token = tuple[int, str | None]
Direction = Literal["toward the oracle", "away from the oracle", "neither is the oracle's"]
_COMMITS_SEARCHED = 50
_TOKENS_SHOWN_AFTER = 8


@dataclass(frozen=True, slots=True)
class TokenChange:
    """The first token at which a prompt's new output leaves its old one."""

    prompt: int
    case: str
    position: int
    context: str
    old: Token | None
    new: Token | None
    old_rest: str
    new_rest: str
    margin: "Margin | None"
    direction: Direction | None

    @property
    def is_suspicious(self) -> bool:
        """Whether it is wider than a near-tie in any dtype, and does not lead to the oracle's token."""
        is_wide = self.margin is not None and self.margin.nats > NEAR_TIE[1]
        return (is_wide or None in (self.old, self.new)) and self.direction != "toward the oracle"


class Margin(NamedTuple):
    nats: float
    is_bound: bool
    """One of the tokens lies below all those that the oracle kept, so the true margin is at least this."""


class PromptText(NamedTuple):
    prompt: str
    output: str


@dataclass(frozen=True, slots=True)
class GoldenDiff:
    moved: list[TokenChange]
    kept: int
    added: list[PromptText]
    removed: list[PromptText]
    compared_with: Literal["the old golden", "the oracle"]
    settings: dict[str, tuple[object, object]]
    """What else differs, such as the noise that the limits follow from."""


def golden_diff(workspace: Workspace, change: Change) -> GoldenDiff | None:
    """Compare the two goldens that have a change's signed hashes. Return None if one cannot be found."""
    kind, row = change.key.kind, change.key.row
    path = oracle_path(row) if kind == "oracle" else change.path
    old, new = _find(workspace, change.key, path, change.old), _find(workspace, change.key, path, change.new)
    oracle = old if kind == "oracle" else _read(workspace, oracle_path(row))
    before = oracle if change.old is None else old
    if before is None or new is None:
        return None
    if oracle and oracle.golden.pin != new.golden.pin:
        oracle = None  # another model's margins say nothing of this one
    left = list(before.golden.prompts)
    moved, kept, added = [], 0, []
    for index, prompt in enumerate(new.golden.prompts):
        match = next((each for each in left if (each.case, each.prompt_ids) == (prompt.case, prompt.prompt_ids)), None)
        if match is None:
            added.append(_whole(prompt))
            continue
        left.remove(match)
        if match.ids == prompt.ids:
            kept += 1
        else:
            moved.append(_moved(index, match, prompt, oracle))
    removed = [_whole(each) for each in left]
    settings = _settings(old.golden, new.golden) if old else {}
    return GoldenDiff(moved, kept, added, removed, "the old golden" if old else "the oracle", settings)


def proposed_golden(workspace: Workspace, change: Change) -> Golden | None:
    """Return the golden that a change leads to, if the file with the signed hash can be found."""
    found = _find(workspace, change.key, change.path, change.new)
    return found.golden if found else None


def _whole(prompt: Expected) -> PromptText:
    output = "".join(f"<{token}>" if text is None else text for token, text in prompt.output)
    return PromptText(prompt.text or context(prompt, 0), output)


def _settings(old: Golden, new: Golden) -> dict[str, tuple[object, object]]:
    names = ("origin", "eos_ids", "vocab_size", "noise", "floats", "made_with")
    pairs = {name: (getattr(old, name), getattr(new, name)) for name in names}
    if old.quantization or new.quantization:
        pairs["quantization"] = (plain(old.quantization), plain(new.quantization))
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _moved(index: int, old: Expected, new: Expected, oracle: Oracle | None) -> TokenChange:
    position = first_difference(old.ids, new.ids)
    was, now = (each.ids[position] if position < len(each.ids) else None for each in (old, new))
    margin, direction = None, None
    if oracle and (at := _matching_oracle_prompt(oracle, new, position)) is not None:
        margin = _margin(oracle_candidates(oracle, at, new.ids[:position]), was, now)
        direction = _direction(oracle.golden.prompts[at].ids[position], was, now)
    old_token, new_token = _tokens(old, new, position, oracle.texts if oracle else {})
    rests = _rest(old, position), _rest(new, position)
    return TokenChange(
        index, new.case, position, context(old, position), old_token, new_token, *rests, margin, direction
    )


def _matching_oracle_prompt(oracle: Oracle, prompt: Expected, position: int) -> int | None:
    """Return the index of the oracle's prompt that has the same tokens up to a position and goes on."""
    for index, own in enumerate(oracle.golden.prompts):
        same_start = own.prompt_ids == prompt.prompt_ids and own.ids[:position] == prompt.ids[:position]
        if same_start and position < len(own.ids):
            return index
    return None


def _margin(logprobs: dict[int, float], was: int | None, now: int | None) -> Margin | None:
    if was is None or now is None:
        return None
    known = [logprobs[token] for token in (was, now) if token in logprobs]
    if len(known) == 2:
        return Margin(abs(known[0] - known[1]), is_bound=False)
    return Margin(known[0] - min(logprobs.values()), is_bound=True) if known else None


def _direction(best: int, was: int | None, now: int | None) -> Direction:
    if now == best:
        return "toward the oracle"
    return "away from the oracle" if was == best else "neither is the oracle's"


def _tokens(old: Expected, new: Expected, position: int, texts: dict[int, str]) -> tuple[Token | None, Token | None]:
    def token_of(prompt: Expected) -> Token | None:
        if position >= len(prompt.output):
            return None
        token, text = prompt.output[position]
        return token, texts.get(token, text)

    was, now = token_of(old), token_of(new)
    # A text that was left behind by an edit of the ID alone must not reassure the reviewer.
    if was and now and was[1] == now[1] and now[0] not in texts:
        now = (now[0], None)
    return was, now


def _rest(prompt: Expected, position: int) -> str:
    return "".join(text or "" for _, text in prompt.output[position + 1 :][:_TOKENS_SHOWN_AFTER])


def _find(workspace: Workspace, key: Key, path: str, wanted: str | None) -> Oracle | None:
    if wanted is None:
        return None
    for tree, place in _places(workspace, key, path, wanted):
        with suppress(BadInput):
            if digest(parse_json(tree.read(place), place)) == wanted:
                return _read(tree, place)
    return None


def _places(workspace: Workspace, key: Key, path: str, wanted: str) -> Iterator[tuple[Tree, str]]:
    yield from ((workspace, path), (workspace, find_staged(workspace, key, wanted)))
    if repository := workspace.repository:
        for commit in repository.commits_changing(path, _COMMITS_SEARCHED):
            yield CommitTree(repository, commit), path


def _read(tree: Tree, path: str) -> Oracle | None:
    if not tree.has(path):
        return None
    golden = read_golden(tree, path)
    with suppress(BadInput):
        return unpack(golden, read_floats(tree, path, golden), path)
    return Oracle(golden)
