"""Matching a changelog's entries with the base commit's, to find those that are new, changed or removed."""

import difflib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise

from parity.changelog.entries import ChangelogEntry
from parity.changelog.links import parse_link
from parity.changelog.problems import ChangelogProblem, listed, quoted
from parity.schema.changes import changed_keys


class History:
    def __init__(self, old: list[ChangelogEntry], entries: list[ChangelogEntry], unparsed: str = "") -> None:
        """Pair the entries. `unparsed` is the part of the base's changelog that is not valid YAML."""
        self.old, self._entries = old, entries
        self._base_entry: dict[ChangelogEntry, ChangelogEntry] = {}
        self._identity = {entry: entry.identity() for entry in (*old, *entries)}
        # Exact pairs go first, so that a copy of an old entry counts as new and not as a corrected link.
        self._pair(lambda entry: (self._identity[entry], entry.url))
        self._pair(lambda entry: self._identity[entry])
        self._pair(lambda entry: (link := parse_link(entry.url)) and link.number)
        self._pair(lambda entry: tuple(text.value for text in entry.description) or None)
        unpaired = [entry for entry in entries if entry not in self._base_entry]
        # Mending a broken entry can also split it in two, as when a merge had run two together.
        untouched = {entry.source.strip() for entry in entries}
        fixed = [entry.source for entry in old if entry.malformed and entry.source.strip() not in untouched]
        broken = {link for word in " ".join([unparsed, *fixed]).split() if (link := parse_link(word.strip("\"'")))}
        self._recovered = [entry for entry in unpaired if parse_link(entry.url) in broken]
        self.new = [entry for entry in unpaired if entry not in self._recovered]
        self.relinked = [entry for entry, was in self._base_entry.items() if entry.url != was.url]

    def _pair(self, key: Callable[[ChangelogEntry], Hashable]) -> None:
        """Pair the entries that are still unpaired with old ones that have the same `key`."""
        taken, waiting = set(self._base_entry.values()), defaultdict[Hashable, deque[ChangelogEntry]](deque)
        for entry in self.old:
            if entry not in taken and (value := key(entry)) is not None:
                waiting[value].append(entry)
        for entry in self._entries:
            if entry not in self._base_entry and (candidates := waiting.get(key(entry))):
                self._base_entry[entry] = candidates.popleft()

    def problems(self, file: str) -> Iterator[ChangelogProblem]:
        for entry in self._recovered:
            yield ChangelogProblem(
                "repaired-entry", file, entry.line, "this entry is broken in the base, so it is not compared."
            )
        for entry, was in self._base_entry.items():
            if not was.malformed:
                yield from (problem for problem in entry.problems if problem.code == "repeated-mapping-key")
            if self._identity[entry] != self._identity[was]:
                yield _changed(file, entry, was)
        yield from self._removed(file)
        yield from self._order(file)

    def _removed(self, file: str) -> Iterator[ChangelogProblem]:
        now, line = {was: entry for entry, was in self._base_entry.items()}, 1
        for was in self.old:
            if was in now:
                line = now[was].line
            elif not was.malformed:
                keys = listed([key.value for key in was.keys], 2)
                message = f"the entry for {keys} ({was.url}), on line {was.line} of the base, is gone. Put it back."
                yield ChangelogProblem("removed-entry", file, line, message)

    def _order(self, file: str) -> Iterator[ChangelogProblem]:
        kept = [entry for entry in self._entries if entry in self._base_entry]
        for entry in self.new:
            if kept and entry.line < kept[-1].line:
                yield ChangelogProblem(
                    "out-of-order", file, entry.line, "a new entry stands before old ones. Move it to the end."
                )
        for first, second in pairwise(kept):
            if self._base_entry[second].line < self._base_entry[first].line:
                yield ChangelogProblem(
                    "out-of-order", file, second.line, "the old entries have changed their order here."
                )


def _changed(file: str, entry: ChangelogEntry, was: ChangelogEntry) -> ChangelogProblem:
    if was.malformed and not entry.malformed:
        return ChangelogProblem(
            "repaired-entry", file, entry.line, "this entry is malformed in the base, and has been mended."
        )
    before, after = was.content(), entry.content()
    name = changed_keys(before, after)[0]
    old, new = ([str(item) for item in content.get(name, [])] for content in (before, after))
    _, first, last, start, _ = next(
        (step for step in difflib.SequenceMatcher(None, old, new).get_opcodes() if step[0] != "equal"), ("", 0, 0, 0, 0)
    )
    items = {"config-keys": entry.keys, "description": entry.description}.get(name, [])
    line = items[min(start, len(items) - 1)].line if items else entry.line
    detail = f"had {quoted(old[first], 120)}" if last > first else "has gained a value"
    message = f"an old entry may change only its link, but '{name}' {detail}. Restore it, and add a new entry."
    return ChangelogProblem("changed-entry", file, line, message)
