"""What a reviewer needs to see of a changed golden: tokens, margins, and which way they moved."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from parity.errors import BadInput
from parity.judge.divergence import context, oracle_candidates
from parity.review.staging import staged_path
from parity.schema.codec import digest, parse_json
from parity.schema.golden import Expected, Golden
from parity.schema.oracle import Oracle
from parity.schema.review import Change
from parity.workspace.goldens import oracle_path, read_floats, read_golden
from parity.workspace.items import split_key
from parity.workspace.oracles import unpack
from parity.workspace.root import Workspace
from parity.workspace.tree import CommitTree, Tree

Token = tuple[int, str | None]
_HISTORY = 50


@dataclass(frozen=True, slots=True)
class Moved:
    """The first token at which a prompt's new output leaves its old one."""

    prompt: int
    case: str
    position: int
    context: str
    old: Token | None
    new: Token | None
    old_rest: str
    new_rest: str
    margin: float | None
    direction: Literal["toward the oracle", "away from the oracle", "neither is the oracle's"] | None


@dataclass(frozen=True, slots=True)
class GoldenDiff:
    moved: list[Moved]
    kept: int
    added: list[str]
    removed: list[str]
    compared_with: Literal["the old golden", "the oracle"]
    settings: dict[str, tuple[object, object]]
    """What else differs, such as the noise that the limits follow from."""


def golden_diff(workspace: Workspace, change: Change) -> GoldenDiff | None:
    """Worked out from the files that have the signed hashes. None if one of them cannot be found."""
    kind, row, _ = split_key(change.key)
    path = oracle_path(row) if kind == "oracle" else change.path
    old, new = (_find(workspace, change.key, path, wanted) if wanted else None for wanted in (change.old, change.new))
    oracle = old if kind == "oracle" else _read(workspace, oracle_path(row))
    before = old or (oracle if change.old is None else None)
    if before is None or new is None:
        return None
    left = list(before.golden.prompts)
    moved, kept, added = [], 0, []
    for index, prompt in enumerate(new.golden.prompts):
        match = next((each for each in left if (each.case, each.prompt_ids) == (prompt.case, prompt.prompt_ids)), None)
        if match is None:
            added.append(context(prompt, len(prompt.output)))
            continue
        left.remove(match)
        if match.ids == prompt.ids:
            kept += 1
        else:
            moved.append(_moved(index, match, prompt, oracle, judge_direction=kind == "anchor"))
    removed, settings = [context(each, 0) for each in left], _settings(old.golden, new.golden) if old else {}
    return GoldenDiff(moved, kept, added, removed, "the old golden" if old else "the oracle", settings)


def _settings(old: Golden, new: Golden) -> dict[str, tuple[object, object]]:
    names = ("origin", "eos_ids", "vocab_size", "noise", "floats", "made_with")
    pairs = {name: (getattr(old, name), getattr(new, name)) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _moved(index: int, old: Expected, new: Expected, oracle: Oracle | None, *, judge_direction: bool) -> Moved:
    position = next(at for at, (one, other) in enumerate(zip_longest(old.ids, new.ids)) if one != other)
    was, now = (each.output[position] if position < len(each.output) else None for each in (old, new))
    margin, best, texts = None, None, oracle.texts if oracle else {}
    for at, prompt in enumerate(oracle.golden.prompts if oracle else ()):
        if oracle and prompt.prompt_ids == new.prompt_ids and prompt.ids[:position] == new.ids[:position]:
            known, best = oracle_candidates(oracle, at, new.ids[:position]), next(iter(prompt.ids[position:]), None)
            if was and now and was[0] in known and now[0] in known:
                margin = abs(known[was[0]] - known[now[0]])
            break
    direction: Literal["toward the oracle", "away from the oracle", "neither is the oracle's"] | None = None
    if best is not None:
        direction = "away from the oracle" if was and was[0] == best else "neither is the oracle's"
        direction = "toward the oracle" if now and now[0] == best and judge_direction else direction
    # A text that was left behind by an edit of the ID alone must not reassure the reviewer.
    was, now = (token and (token[0], texts.get(token[0], token[1])) for token in (was, now))
    if was and now and was[1] == now[1] and now[0] not in texts:
        now = (now[0], None)
    rests = ("".join(text or "" for _, text in each.output[position + 1 : position + 9]) for each in (old, new))
    return Moved(
        index, new.case, position, context(old, position), was, now, next(rests), next(rests), margin, direction
    )


def _find(workspace: Workspace, key: str, path: str, wanted: str) -> Oracle | None:
    for tree, place in _places(workspace, key, path, wanted):
        with suppress(BadInput):
            if digest(parse_json(tree.read(place), place)) == wanted:
                return _read(tree, place)
    return None


def _places(workspace: Workspace, key: str, path: str, wanted: str) -> Iterator[tuple[Tree, str]]:
    yield from ((workspace, path), (workspace, staged_path(key, wanted)))
    if repository := workspace.repository:
        log = repository.ask("log", f"-{_HISTORY}", "--format=%H", "--", repository.prefix + path) or ""
        yield from ((CommitTree(repository, commit), path) for commit in log.split())


def _read(tree: Tree, path: str) -> Oracle | None:
    if not tree.has(path):
        return None
    golden = read_golden(tree, path)
    with suppress(BadInput):
        return unpack(golden, read_floats(tree, path, golden), path)
    return Oracle(golden)
