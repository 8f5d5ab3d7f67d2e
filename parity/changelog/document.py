"""YAML as a tree that knows where each value stands, so that it can be reported and edited in place.

The tree is built from the parser's events: nothing is constructed from a tag, every scalar stays text, and an alias
bomb is measured instead of expanded.
"""

import json
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from parity.changelog.problems import ChangelogProblem, quoted
from parity.errors import BadInput
from parity.store.host.files import decode_text

MAX_DEPTH = 64
MAX_ALIASED = 5_000_000
"""How many characters aliases may add to a file."""

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_NEWLINE = re.compile(r"\r\n?|\n")
_CONFLICT = re.compile(r"(?m)^<{7} ")
_LOOKALIKE = re.compile("[\u00a0\u3000\uff0c\uff1a\u201c\u201d]")


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    start: int
    end: int
    flow: bool = False
    shared: bool = False
    """Whether the node has an anchor or lies below one, so that editing it would change other places too."""
    keys: dict[str, int] = field(default_factory=dict)
    """Where each key of a mapping starts."""

    def plain(self) -> Any:
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return self.value


class Document:
    """A parsed YAML file.

    Offsets count the characters of `text`, which has the file's own line ends and no byte-order mark.
    """

    def __init__(self, data: bytes, name: str) -> None:
        decode_text(data, name)  # This refuses what is not text. Its result has other line ends.
        self.name = name
        self._encoding: str = json.detect_encoding(data)
        text = data.decode(self._encoding)
        self.text = text.lstrip("\ufeff")  # The parser would skip a second mark without counting it.
        self._marks = text.removesuffix(self.text)
        if not data.startswith("".encode(self._encoding)):
            # Python would write this big-endian file back as little-endian, changing every byte.
            self._encoding, self._marks = f"{self._encoding}-be", f"\ufeff{self._marks}"
        self._line_starts = [0, *(match.end() for match in _NEWLINE.finditer(self.text))]
        self.repeats: list[tuple[int, ChangelogProblem]] = []
        """Every repeated mapping key, with its offset. The later value is the one kept."""
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._size = self._aliased = self._deepest = 0
        self.root = self._parse()

    def encode(self, text: str) -> bytes:
        """Encode text as the file was encoded, with its byte-order mark."""
        return (self._marks + text).encode(self._encoding)

    @property
    def newline(self) -> str:
        last = self._line_starts[-1]
        return ("\r\n" if self.text.endswith("\r\n", 0, last) else self.text[last - 1]) if last else "\n"

    def line(self, offset: int) -> int:
        return bisect_right(self._line_starts, offset)

    def line_span(self, offset: int) -> tuple[int, int]:
        """Return the start and end of the line around an offset, including its line end."""
        line = self.line(offset)
        return self._line_starts[line - 1], self._line_starts[line] if line < len(self._line_starts) else len(self.text)

    def line_of(self, node: Node, words: str) -> int:
        """Return the line on which some words of a scalar are, since a scalar can span many lines."""
        return self.line(max(self.text.find(words, node.start, node.end), node.start))

    def error_at(self, offset: int, message: str) -> BadInput:
        return Unreadable(self.name, self.line(offset), message)

    def _parse(self) -> Node:
        try:
            events = yaml.parse(self.text, _LOADER)
            roots = (self._node(event, events, 0, False) for event in events if isinstance(event, yaml.NodeEvent))
            root = next(roots, Node(None, 0, 0))
            if second := next((other for other in roots if other.value is not None), None):
                raise self.error_at(second.start, "a second YAML document starts here. Remove the '---' above it.")
            return root
        except yaml.MarkedYAMLError as error:
            raise self._explain(error) from None
        except yaml.reader.ReaderError:
            found = yaml.reader.Reader.NON_PRINTABLE.search(self.text)
            offset = found.start() if found else 0
            raise self.error_at(
                offset, f"YAML forbids the character U+{ord(self.text[offset]):04X}. Remove it."
            ) from None

    def _explain(self, error: yaml.MarkedYAMLError) -> BadInput:
        if conflict := _CONFLICT.search(self.text):
            return self.error_at(conflict.start(), "a merge conflict is still marked here. Resolve it.")
        offset = min(error.problem_mark.index if error.problem_mark else 0, len(self.text))
        if self.text.startswith("```", offset):
            return self.error_at(offset, "this is a Markdown code fence, not YAML. Remove it.")
        if re.match(r" *(- *)?\t", self.text[slice(*self.line_span(offset))]):
            return self.error_at(offset, "YAML forbids indenting with a tab. Use spaces.")
        # The parser often stumbles one line after the cause.
        start, end = self.line_span(offset)
        if alike := _LOOKALIKE.search(self.text, self.line_span(max(start - 1, 0))[0], end):
            name = unicodedata.name(alike[0]).lower()
            hint = f"Is the {name} on line {self.line(alike.start())} the cause?"
            return self.error_at(offset, f"not valid YAML: {error.problem}. {hint}")
        if "Unicode character escape" in (error.problem or ""):
            return self.error_at(offset, "this escape is no character in YAML. Write the character itself.")
        if error.context == "while scanning an alias":
            return self.error_at(
                offset, "text that starts with '*' is read as an alias. If it is a wildcard, quote it."
            )
        began = f" ({error.context} from line {self.line(error.context_mark.index)})" if error.context_mark else ""
        return self.error_at(offset, f"not valid YAML: {error.problem}{began}. Check the quotes and the indentation.")

    def _node(self, event: Any, events: Iterator[Any], depth: int, shared: bool) -> Node:
        start, end = event.start_mark.index, event.end_mark.index
        if isinstance(event, yaml.AliasEvent):
            return replace(self._alias(event.anchor or "", start, depth), start=start, end=end, shared=shared)
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._check_depth(depth, start)
        node = Node(None, start, end, shared=shared or event.anchor is not None)
        self._size += 8  # So that empty values count too.
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value)
            node.value = event.value if event.style or event.value not in _NULLS else None
        else:
            items = []
            while not isinstance(inner := next(events), yaml.CollectionEndEvent):
                items.append(self._node(inner, events, depth + 1, node.shared))
            node.end, node.flow = inner.end_mark.index, bool(event.flow_style)  # type: ignore[union-attr]
            node.value = items if isinstance(event, yaml.SequenceStartEvent) else self._mapping(node, items)
        if event.anchor is not None:
            self._anchors[event.anchor] = node, self._size - size, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return node

    def _check_depth(self, depth: int, offset: int) -> None:
        if depth > MAX_DEPTH:
            raise self.error_at(offset, f"values are nested more than {MAX_DEPTH} deep. Flatten them.")
        self._deepest = max(self._deepest, depth)

    def _alias(self, name: str, offset: int, depth: int) -> Node:
        if name not in self._anchors:
            raise self.error_at(offset, f"the alias *{name} names no finished anchor. If it is a wildcard, quote it.")
        node, size, height = self._anchors[name]
        self._size += size
        self._aliased += size
        if self._aliased > MAX_ALIASED:
            message = f"aliases expand this file by more than {MAX_ALIASED // 10**6} MB (an alias bomb). Remove them."
            raise self.error_at(offset, message)
        self._check_depth(depth + height, offset)
        return node

    def _mapping(self, node: Node, items: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key, value in zip(items[::2], items[1::2], strict=True):
            if isinstance(key.value, list | dict):
                raise self.error_at(key.start, "a mapping key must be text. Quote it.")
            if (name := key.value or "") in own:
                message = (
                    f"{quoted(name)} is already set on line {self.line(node.keys[name])}, which this hides. Keep one."
                )
                self.repeats.append(
                    (key.start, ChangelogProblem("repeated-mapping-key", self.name, self.line(key.start), message))
                )
            own[name], node.keys[name] = value, key.start
        if merged := own.pop("<<", None):
            for source in merged.value if isinstance(merged.value, list) else [merged]:
                if not isinstance(source.value, dict):
                    raise self.error_at(source.start, "'<<' merges only mappings.")
                own, node.keys = source.value | own, source.keys | node.keys
        return own


class Unreadable(BadInput):
    """A file cannot be checked at all. The error keeps the file and line for an annotation."""

    def __init__(self, file: str, line: int, message: str) -> None:
        super().__init__(f"{file}, line {line}: {message}")
        self.file, self.line, self.reason = file, line, message
