"""Drafting an entry from what changed in the configs, and editing a changelog in place.

Only the characters at fault are touched, and the result is read back before it is saved.
"""

import json
import re
import stat
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from parity.changelog.check import ChangelogCheck
from parity.changelog.configs import Catalog, Config
from parity.changelog.document import Document, Node
from parity.changelog.entries import KEYS, ChangelogEntry, TextValue, read_entries
from parity.changelog.links import PLACEHOLDER
from parity.changelog.problems import WARNINGS, ChangelogProblem
from parity.errors import BadInput
from parity.store.host.files import write_atomic

_PLAIN_KEY = re.compile(r"(?!(?i:null|true|false|yes|no|on|off)\Z)[A-Za-z][A-Za-z0-9_./*-]*")


@dataclass(frozen=True, slots=True)
class TextEdit:
    start: int
    end: int
    text: str = ""


@dataclass(frozen=True, slots=True)
class Draft:
    keys: list[str]
    description: list[str]
    link: str


def apply_fixes(check: ChangelogCheck, problems: list[ChangelogProblem]) -> tuple[bytes, list[ChangelogProblem]]:
    """Return the file with duplicate keys removed and wrong links corrected, and the problems that this fixes."""
    document, edits, fixed = check.document, list[TextEdit](), list[ChangelogProblem]()
    expected = {entry: _summary(entry) for entry in check.entries}
    for entry in check.new:
        keys, description, url = expected[entry]
        if (items := entry.fields.get(KEYS)) and (removals := _removals(document, entry, items)):
            edits += removals
            keys = list(dict.fromkeys(keys))
            lines = {key.line for key in entry.keys}
            fixed += [problem for problem in problems if problem.code == "duplicate-key" and problem.line in lines]
        # Without a base, an earlier entry's link to another pull request is most likely right.
        if entry.link and (check.base or entry is check.entries[-1]):
            for problem in check.links.check_link(entry):
                if problem.code not in WARNINGS and problem.expected and not entry.link.node.shared:
                    url = problem.expected
                    edits.append(_relink(document, entry.link, url))
                    fixed.append(problem)
        expected[entry] = keys, description, url
    return _apply(document, edits, list(expected.values())), list(dict.fromkeys(fixed))


def _removals(document: Document, entry: ChangelogEntry, items: Node) -> list[TextEdit]:
    """Return the edits that remove an entry's duplicate keys, or none if any of them cannot be removed safely."""
    if not isinstance(items.value, list):
        return []
    seen, edits = set(), list[TextEdit]()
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
            edits += [TextEdit(*part) for part in parts]
            continue
        start, end = document.line_span(key.node.start)[0], document.line_span(key.node.end - 1)[1]
        if not (dash := _dash(document, key.node)):
            return []
        if (comment := document.text.find("#", key.node.end, end)) >= 0:
            start, end = start + dash.index("-"), comment
        edits.append(TextEdit(start, end))
    return edits


def _relink(document: Document, link: TextValue, url: str) -> TextEdit:
    node = link.node
    written = document.text[node.start : node.end]
    if link.value and (offset := written.find(link.value)) >= 0:
        return TextEdit(node.start + offset, node.start + offset + len(link.value), url)
    return TextEdit(node.start, node.end, url if written else f" {url}")


def render(document: Document, draft: Draft) -> str:
    """Return a draft as YAML, indented like the file's last entry."""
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
    """Return what precedes a list item on its line, or None if that is more than its dash."""
    before = document.text[document.line_span(node.start)[0] : node.start]
    return before if re.fullmatch(r" *-[ \t]+", before) else None


def _quote(text: str) -> str:
    """Return text as a YAML string: a JSON string in which YAML's forbidden characters and line ends are escaped."""
    special = "[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"
    return re.sub(special, lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text, ensure_ascii=False))


def append(document: Document, draft: Draft) -> bytes:
    """Return the file with a drafted entry at its end."""
    root, text, newline = document.root, document.text, document.newline
    entry = render(document, draft).replace("\n", newline)
    if root.flow and root.value:
        raise BadInput(f"{document.name} is one [...] list, so nothing can be appended. Use --dry-run, and paste.")
    edits = [TextEdit(root.start, root.end)] if root.flow else []
    # A block list ends where the next token starts: at a document marker, or the end of the file.
    end = root.end if root.value and text.startswith(("...", "---"), root.end) else len(text)
    ended = end == 0 or text[end - 1] in "\r\n"
    spaced = not root.value or (ended and not text[slice(*document.line_span(end - 1))].strip())
    edits.append(TextEdit(end, end, newline * (not ended) + newline * (not spaced) + entry))
    expected = [*map(_summary, read_entries(document)), (draft.keys, draft.description, draft.link)]
    return _apply(document, edits, expected)


def _summary(entry: ChangelogEntry) -> tuple[list[str], list[str], str]:
    return [key.value for key in entry.keys], [text.value for text in entry.description], entry.url


def _apply(document: Document, edits: list[TextEdit], expected: list[tuple[list[str], list[str], str]]) -> bytes:
    """Return the edited file. Raise BadInput unless it parses to the `expected` entries."""
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: edit.start):
        pieces += [document.text[done : edit.start], edit.text]
        done = edit.end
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
    """Write the file, following a symbolic link and keeping its permissions."""
    path = path.resolve()
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    write_atomic(path, data)
    if mode is not None:
        path.chmod(mode)


def draft_entry(check: ChangelogCheck, keys: list[str], messages: list[str]) -> Draft:
    """Draft an entry for `keys`, or else for every changed config that no new entry lists yet."""
    if check.base and not check.base.complete:
        raise BadInput(f"what changed is not known. {check.base.notes[-1]} Give another --base.")
    catalog, changed = check.catalog, check.changed()
    for key in keys:
        if not catalog.select(key):
            nearest = catalog.nearest(key)
            hint = f" Did you mean '{nearest}'?" if nearest else ""
            raise BadInput(f"--key '{key}' matches no config.{hint}")
    wanted = catalog.covered(keys).keys() if keys else catalog.configs.keys() - check.logged.keys()
    pending = [(was, now) for was, now in changed if now.name in wanted and _sentences(was, now)]
    if not pending and not keys:
        if any(now.name in check.logged for _, now in changed):
            raise BadInput("every changed config is already in a new entry. For another, name its configs with --key.")
        raise BadInput("no config differs from the base. Give an earlier --base, or name the configs with --key.")
    changes = defaultdict[str, list[str]](list)
    for was, now in pending:
        for sentence in _sentences(was, now):
            changes[sentence].append(now.name)
    everything = len(wanted if keys else pending)
    description = [message.strip() for message in messages if message.strip()] + [
        sentence if len(names) == everything else f"{sentence} for {', '.join(_shortest(catalog, names))}"
        for sentence, names in changes.items()
    ]
    if not description:
        raise BadInput("those configs do not differ from the base, so say what changed with -m TEXT.")
    keys = list(dict.fromkeys(keys)) or _shortest(catalog, [now.name for _, now in pending])
    return Draft(keys, description, _link(check))


def _sentences(was: Config | None, now: Config) -> list[str]:
    if was is None:
        return [f"Add the config, with image {now.image}" if now.image else "Add the config"]
    sentences = []
    if not was.same_image(now):
        source = f" from {was.image}" if was.image else ""
        sentences.append(f"Update image{source} to {now.image}" if now.image else f"Remove image {was.image}")
    for name in was.fields | now.fields:
        before, after = was.fields.get(name), now.fields.get(name)
        if name != "image" and before != after:
            simple = all(isinstance(value, str | int | float) for value in (before, after))
            sentences.append(f"Change {name} from {before} to {after}" if simple else f"Change {name}")
    return sentences


def _shortest(catalog: Catalog, names: list[str]) -> list[str]:
    """Return config names, with a row's name in place of its targets where all of them are included."""
    configs, chosen = [catalog.configs[name] for name in names], set(names)
    whole = {c.row for c in configs if c.row and all(target.name in chosen for target in catalog.names[c.row])}
    return list(dict.fromkeys(config.row if config.row in whole else config.name for config in configs))


def _link(check: ChangelogCheck) -> str:
    if check.links.repository:
        return f"{check.links.repository}/pull/{check.pull.number or PLACEHOLDER}"
    if check.pull.number:
        raise BadInput("no old entry or git remote shows which repository to link to. Give --repo OWNER/NAME.")
    return PLACEHOLDER
