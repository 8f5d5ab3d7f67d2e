"""Changing a changelog in place. Only the characters at fault are touched, and the result is read back first."""

import json
import re
import stat
from dataclasses import dataclass
from pathlib import Path

from parity.changelog.check import ChangelogCheck
from parity.changelog.document import Document, Node
from parity.changelog.entries import KEYS, ChangelogEntry, Text, read_entries
from parity.changelog.problems import WARNINGS, ChangelogProblem
from parity.errors import BadInput
from parity.host.files import write_atomic

_PLAIN_KEY = re.compile(r"(?!(?i:null|true|false|yes|no|on|off)\Z)[A-Za-z][A-Za-z0-9_./*-]*")


@dataclass(frozen=True, slots=True)
class Splice:
    start: int
    end: int
    text: str = ""


@dataclass(frozen=True, slots=True)
class Draft:
    keys: list[str]
    description: list[str]
    link: str


def mend(check: ChangelogCheck, problems: list[ChangelogProblem]) -> tuple[bytes, list[ChangelogProblem]]:
    """The file without its duplicate keys and wrong links, and the problems that this mends."""
    document, splices, mended = check.document, list[Splice](), list[ChangelogProblem]()
    expected = {entry: _summary(entry) for entry in check.entries}
    for entry in check.new:
        keys, description, url = expected[entry]
        if (items := entry.fields.get(KEYS)) and (removals := _removals(document, entry, items)):
            splices += removals
            keys = list(dict.fromkeys(keys))
            lines = {key.line for key in entry.keys}
            mended += [problem for problem in problems if problem.code == "duplicate-key" and problem.line in lines]
        # Without a base, an earlier entry's link to another pull request is most likely right.
        if entry.link and (check.base or entry is check.entries[-1]):
            for problem in check.links.own(entry):
                if problem.code not in WARNINGS and problem.expected and not entry.link.node.shared:
                    splices.append(_relink(document, entry.link, url := problem.expected))
                    mended.append(problem)
        expected[entry] = keys, description, url
    return _apply(document, splices, list(expected.values())), list(dict.fromkeys(mended))


def _removals(document: Document, entry: ChangelogEntry, items: Node) -> list[Splice]:
    """Nothing, where one of the duplicates cannot be taken out safely."""
    if not isinstance(items.value, list):
        return []
    seen, splices = set(), list[Splice]()
    ends = {item.start: before.end for before, item in zip(items.value, items.value[1:], strict=False)}
    for key in entry.keys:
        if key.value not in seen:
            seen.add(key.value)
            continue
        if key.node.shared:
            return []
        if items.flow:
            # From the comma before it, so that a comment in between stays.
            gap = document.text[ends[key.node.start] : key.node.start]
            comma = ends[key.node.start] + re.sub(r"#[^\r\n]*", lambda found: " " * len(found[0]), gap).index(",")
            parts = [(comma, comma + 1), (key.node.start, key.node.end)] if "#" in gap else [(comma, key.node.end)]
            splices += [Splice(*part) for part in parts]
            continue
        start, end = document.line_span(key.node.start)[0], document.line_span(key.node.end - 1)[1]
        if not (dash := _dash(document, key.node)):
            return []
        if (comment := document.text.find("#", key.node.end, end)) >= 0:
            start, end = start + dash.index("-"), comment
        splices.append(Splice(start, end))
    return splices


def _relink(document: Document, link: Text, right: str) -> Splice:
    node = link.node
    written = document.text[node.start : node.end]
    if link.value and (offset := written.find(link.value)) >= 0:
        return Splice(node.start + offset, node.start + offset + len(link.value), right)
    return Splice(node.start, node.end, right if written else f" {right}")


def render(document: Document, draft: Draft) -> str:
    """An entry, indented as the last one is."""
    entries = read_entries(document)
    dash, item = "- ", None
    if entries:
        dash = _dash(document, entries[-1].node) or dash
        item = next((_dash(document, key.node) for key in entries[-1].keys), None)
    field = " " * len(dash)
    item = item if item and item.startswith(field) else f"{field}  - "
    lines = [
        f"{dash}config-keys:",
        *(item + (key if _PLAIN_KEY.fullmatch(key) else _quote(key)) for key in draft.keys),
        f"{field}description:",
        *(item + _quote(text) for text in draft.description),
        f"{field}pr-link: {draft.link}",
    ]
    return "".join(f"{line}\n" for line in lines)


def _dash(document: Document, node: Node) -> str | None:
    """What stands before a list's item on its line, if that is only its dash."""
    before = document.text[document.line_span(node.start)[0] : node.start]
    return before if re.fullmatch(r" *-[ \t]+", before) else None


def _quote(text: str) -> str:
    """JSON's strings are YAML's too, once the characters that YAML forbids or takes for line ends are escaped."""
    special = "[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"
    return re.sub(special, lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text, ensure_ascii=False))


def append(document: Document, draft: Draft) -> bytes:
    root, text, newline = document.root, document.text, document.newline
    entry = render(document, draft).replace("\n", newline)
    if root.flow and root.value:
        raise BadInput(f"{document.name} is one [...] list, so nothing can be appended. Use --dry-run, and paste.")
    splices = [Splice(root.start, root.end)] if root.flow else []
    # A block list ends where the next token starts: at a document marker, or the end of the file.
    end = root.end if root.value and text.startswith(("...", "---"), root.end) else len(text)
    ended = end == 0 or text[end - 1] in "\r\n"
    spaced = not root.value or (ended and not text[slice(*document.line_span(end - 1))].strip())
    splices.append(Splice(end, end, newline * (not ended) + newline * (not spaced) + entry))
    expected = [*map(_summary, read_entries(document)), (draft.keys, draft.description, draft.link)]
    return _apply(document, splices, expected)


def _summary(entry: ChangelogEntry) -> tuple[list[str], list[str], str]:
    return [key.value for key in entry.keys], [text.value for text in entry.description], entry.url


def _apply(document: Document, splices: list[Splice], expected: list[tuple[list[str], list[str], str]]) -> bytes:
    pieces, done = [], 0
    for splice in sorted(splices, key=lambda splice: splice.start):
        pieces += [document.text[done : splice.start], splice.text]
        done = splice.end
    try:
        data = document.encode("".join(pieces) + document.text[done:])
        if [_summary(entry) for entry in read_entries(Document(data, document.name))] == expected:
            return data
    except (BadInput, UnicodeError):
        pass
    raise BadInput(
        f"{document.name} would not read back as meant after this edit, so it is unchanged. Edit it by hand."
    )


def save(path: Path, data: bytes) -> None:
    """Through a symbolic link, and with the file's permissions."""
    path = path.resolve()
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    write_atomic(path, data)
    if mode is not None:
        path.chmod(mode)
