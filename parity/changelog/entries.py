"""A changelog's entries. What is malformed is recorded on the entry, and the rest of it is still read."""

import difflib
import json
from dataclasses import dataclass, field
from typing import Any

from parity.changelog.document import Document, Node
from parity.changelog.problems import WARNINGS, ChangelogProblem, Code, quoted

KEYS, DESCRIPTION, LINK = REQUIRED = ("config-keys", "description", "pr-link")
_FLAGS = ("evals-only", "all-evals", "append-only")
_FIELDS = (*REQUIRED, *_FLAGS, "scenario-type", "eval-min-prefill-ep")
_BOOLEANS = ("true", "false", "yes", "no", "on", "off")


@dataclass(frozen=True, slots=True)
class TextValue:
    """A string from an entry, with its place in the file."""

    value: str
    line: int
    node: Node


@dataclass(slots=True, eq=False)
class ChangelogEntry:
    node: Node
    line: int
    source: str
    keys: list[TextValue] = field(default_factory=list)
    description: list[TextValue] = field(default_factory=list)
    link: TextValue | None = None
    problems: list[ChangelogProblem] = field(default_factory=list)

    @property
    def fields(self) -> dict[str, Node]:
        return self.node.value if isinstance(self.node.value, dict) else {}

    @property
    def url(self) -> str:
        return self.link.value if self.link else ""

    @property
    def malformed(self) -> bool:
        return any(problem.code not in WARNINGS for problem in self.problems)

    def content(self) -> dict[str, Any]:
        """Return what the entry says apart from its link, however it is laid out or quoted."""
        fields = self.fields or {"entry": self.node}
        return {name: _normal(node) for name, node in fields.items() if name != LINK}

    def identity(self) -> str:
        return json.dumps(self.content(), sort_keys=True)


def _normal(node: Node) -> list[Any]:
    items = node.value if isinstance(node.value, list) else [node]
    return [item.value.strip() if isinstance(item.value, str) else item.plain() for item in items]


def read_entries(document: Document) -> list[ChangelogEntry]:
    root = document.root
    if root.value is None:
        return []
    if not isinstance(root.value, list):
        raise document.error_at(root.start, "a changelog is a list of entries, each starting with '- config-keys:'.")
    return [_EntryParser(document, node).read() for node in root.value]


class _EntryParser:
    def __init__(self, document: Document, node: Node) -> None:
        self._document = document
        self._entry = ChangelogEntry(node, document.line(node.start), document.text[node.start : node.end])

    def read(self) -> ChangelogEntry:
        entry = self._entry
        entry.problems += [
            problem for offset, problem in self._document.repeats if entry.node.start <= offset < entry.node.end
        ]
        if not entry.fields:
            self._report(entry.node.start, f"an entry is a mapping with {', '.join(REQUIRED)}.")
            return entry
        for name in REQUIRED:
            if name not in entry.fields:
                self._report(entry.node.start, f"the entry has no '{name}'. Add it.")
        for name, node in entry.fields.items():
            self._field(name, node, entry.node.keys[name])
        return entry

    def _field(self, name: str, node: Node, at: int) -> None:
        scalar = node.value.strip() if isinstance(node.value, str) else ""
        if name == KEYS:
            self._entry.keys = self._texts(name, node, at)
        elif name == DESCRIPTION:
            self._entry.description = self._texts(name, node, at)
        elif name == "scenario-type":
            self._texts(name, node, at)
        elif name == LINK:
            if isinstance(node.value, list | dict):
                self._report(at, f"'{name}' must be one link.")
            else:
                self._entry.link = TextValue(scalar, self._document.line_of(node, scalar), node)
        elif name in _FLAGS:
            if scalar.lower() not in _BOOLEANS:
                self._report(at, f"'{name}' must be true or false.")
        elif name == "eval-min-prefill-ep":
            if node.value is not None and not (scalar.isdecimal() and scalar.strip("0")):
                self._report(at, f"'{name}' must be a whole number above zero.")
        else:
            # The format gains fields over time, so a new one must not block a merge.
            hint = "".join(f" Did you mean '{near}'?" for near in difflib.get_close_matches(name, _FIELDS, n=1))
            self._report(at, f"{quoted(name)} is not a known field.{hint}", "odd-field")

    def _texts(self, name: str, node: Node, at: int) -> list[TextValue]:
        if not node.value:
            self._report(at, f"'{name}' is empty. Give it at least one item.")
            return []
        if isinstance(node.value, str) and name != DESCRIPTION:
            self._report(at, f"'{name}' should be a list. It is read as a list of one.", "odd-field")
        texts = []
        for item in node.value if isinstance(node.value, list) else [node]:
            if isinstance(item.value, str) and item.value.strip():
                texts.append(TextValue(item.value.strip(), self._document.line(item.start), item))
            elif isinstance(item.value, dict):
                self._report(item.start, f"an item of '{name}' is a mapping. Text with ': ' in it needs quotes.")
            else:
                self._report(item.start, f"an item of '{name}' is not text. Fill it in or remove it.")
        return texts

    def _report(self, offset: int, message: str, code: Code = "malformed-entry") -> None:
        self._entry.problems.append(ChangelogProblem(code, self._document.name, self._document.line(offset), message))
