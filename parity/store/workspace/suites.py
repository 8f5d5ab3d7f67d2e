"""Prompt files: a prompt a line, JSON Lines or a JSON array."""

import csv
import json
import re
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from parity.errors import BadInput
from parity.store.host.files import decode_text
from parity.store.records.codec import convert, parse_json, plain
from parity.store.records.row import Prompt, Row, Suite
from parity.store.workspace.tree import Tree

MAX_PROMPTS = 100_000
_JSON_LINE = re.compile(r'\s*\{\s*"(text|ids|messages|tokens|batch)"\s*:')
_JSON_ARRAY = re.compile(r'\s*\[\s*["{].*["}]\s*\]\s*\Z', re.DOTALL)
_CSV_HEADER = re.compile(r'(?i)"?(prompts?|text)"?|("?([a-z_]\w*)?"?[,;\t])+"?[a-z_]\w*"?')

USER_CASE = "prompts"


def parse_prompts(data: bytes, where: str) -> list[Prompt]:
    """Parse a prompt file. Blank lines are skipped, and in a text file all else on a line is part of its prompt."""
    text = decode_text(data, where)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise BadInput(f"{where} is empty: a suite needs at least one prompt.")
    if len(lines) > MAX_PROMPTS:
        raise BadInput(f"{where} has {len(lines):,} prompts, and the limit is {MAX_PROMPTS:,}.")
    is_json = re.search(r"\.(jsonl?|ndjson)( \(|$)", where.lower()) or _JSON_LINE.match(lines[0][1])
    # Lines of text may each be an array too.
    if _JSON_ARRAY.match(text) and not (len(lines) > 1 and _JSON_ARRAY.match(lines[0][1])):
        entries = [{"text": each} if isinstance(each, str) else each for each in parse_json(text, where)]
        return convert(entries, Annotated[list[Prompt], Meta(max_length=MAX_PROMPTS)], where)  # type: ignore[arg-type]
    if not is_json:
        if _is_table(text, lines[0][1]):
            raise BadInput(f"{where} looks like CSV with a header. Save one prompt on each line, or JSON Lines.")
        return [Prompt(text=line) for _, line in lines]
    places = [(f"{where}, line {number}", line) for number, line in lines]
    return [convert(parse_json(line, place), Prompt, place) for place, line in places]


def _is_table(text: str, first: str) -> bool:
    """Return whether the first line names columns, and the next row has as many."""
    if not _CSV_HEADER.fullmatch(first):
        return False
    rows = filter(None, csv.reader(text[: csv.field_size_limit()].split("\n"), delimiter=max(",;\t", key=first.count)))
    return len(next(rows)) == len(next(rows, ()))


def render_prompts(prompts: list[Prompt]) -> bytes:
    return "".join(json.dumps(plain(prompt), ensure_ascii=False) + "\n" for prompt in prompts).encode()


def with_tokens(prompts: list[Prompt], tokens: int) -> list[Prompt]:
    return [replace(prompt, tokens=prompt.tokens or tokens) for prompt in prompts]


def read_suite(tree: Tree, row: Row) -> Suite:
    return {
        name: with_tokens(parse_prompts(tree.read(case.prompts), tree.label(case.prompts)), case.tokens)
        for name, case in row.cases.items()
    }
