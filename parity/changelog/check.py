"""Checking a changelog's new entries against the configs, and its old entries against the base commit."""

import difflib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise

from parity.changelog.claims import ImageCheck
from parity.changelog.configs import Base, Catalog, Config
from parity.changelog.document import Document
from parity.changelog.entries import ChangelogEntry, read_entries
from parity.changelog.links import LinkCheck, PullRequest, parse_link
from parity.changelog.problems import ChangelogProblem, quoted
from parity.store.host.words import listed
from parity.store.records.changes import changed_keys

_RECIPES = {
    "vllm": "vLLM's (https://recipes.vllm.ai)",
    "sglang": "SGLang's (https://docs.sglang.io/cookbook/intro)",
}


class ChangelogCheck:
    """All checks of one changelog. Without a base, every entry counts as new."""

    def __init__(self, document: Document, catalog: Catalog, base: Base | None, pull: PullRequest) -> None:
        self.document, self.catalog, self.base, self.pull = document, catalog, base, pull
        self.entries = read_entries(document)
        self.history = History(base.entries, self.entries, base.unparsed) if base else History([], self.entries)
        self.new = self.history.new
        self.links = LinkCheck(document, pull, self.history.old, self.new)
        self.logged = catalog.covered(key.value for entry in self.new for key in entry.keys)

    def problems(self) -> list[ChangelogProblem]:
        found = [*self.catalog.problems, *self.history.problems(self.document.name), *self._unlogged()]
        images = ImageCheck(self.document, self.catalog)
        for entry in self.new:
            keys = list(self._keys(entry))
            found += [*entry.problems, *keys, *self.links.check_link(entry), *self.links.check_citations(entry)]
            names = [key.value for key in entry.keys]
            if self.catalog.covered(names):
                # A misspelt key is one mistake, so the image of the config that it meant is not a second.
                meant = [problem.expected for problem in keys if problem.code == "unknown-key" and problem.expected]
                found += images.problems(entry, list(self.catalog.covered(names + meant).values()))
        for entry in self.history.relinked:
            found += self.links.check_changed_link(entry)
        return sorted(dict.fromkeys(found), key=lambda p: (p.file != self.document.name, p.file, p.line))

    def changed(self) -> list[tuple[Config | None, Config]]:
        """Return the old and new version of every config that differs from the base. A new one has no old version."""
        if self.base is None:
            return []
        pairs = ((self.base.catalog.configs.get(name), config) for name, config in self.catalog.configs.items())
        return [(was, now) for was, now in pairs if was is None or (was.image, was.fields) != (now.image, now.fields)]

    def reminder(self) -> str | None:
        """Return a reminder to compare the affected vLLM and SGLang configs with those projects' recipes."""
        touched = self.logged | {now.name: now for _, now in self.changed()}
        engines = {name: [key for key in _RECIPES if key in config.engine.lower()] for name, config in touched.items()}
        if not (names := [name for name, found in engines.items() if found]):
            return None
        whose = " and ".join(text for key, text in _RECIPES.items() if any(key in found for found in engines.values()))
        return f"Compare {listed(names)} with the project's published recipe: {whose}."

    def notes(self) -> list[str]:
        """Return what was left unchecked, so that a pass is not taken for more than it is."""
        notes = list(self.base.notes) if self.base else []
        if self.new and self.pull.number is None:
            notes.append("Links were not compared with this pull request's number. Give it with --pr.")
        if self.base is None and len({entry.url for entry in self.entries}) > 1:
            notes.append("Every entry was taken as new. To check only what this branch adds, give --base.")
        return notes

    def _keys(self, entry: ChangelogEntry) -> Iterator[ChangelogProblem]:
        lines: dict[str, int] = {}
        named_by: dict[str, str] = {}
        for key in entry.keys:
            file, shown = self.document.name, quoted(key.value)
            if key.value in lines:
                message = f"{shown} is already listed on line {lines[key.value]}. Remove it here."
                yield ChangelogProblem("duplicate-key", file, key.line, message)
                continue
            lines[key.value] = key.line
            if not (configs := self.catalog.select(key.value)):
                nearest = self.catalog.nearest(key.value)
                hint = f"The nearest name is '{nearest}'." if nearest else "Is its file among those given to --config?"
                yield ChangelogProblem("unknown-key", file, key.line, f"{shown} matches no config. {hint}", nearest)
            elif all(config.name in named_by for config in configs):
                message = f"{shown} adds nothing: {quoted(named_by[configs[0].name])} already covers it."
                yield ChangelogProblem("overlapping-keys", file, key.line, message)
            named_by = {config.name: key.value for config in configs} | named_by

    def _unlogged(self) -> Iterator[ChangelogProblem]:
        """Yield a problem for each config whose image changed without a new entry."""
        for was, now in self.changed():
            if was and not was.same_image(now) and now.name not in self.logged:
                before, after = (quoted(config.image) if config.image else "none" for config in (was, now))
                message = (
                    f"the image of {now.name} changed from {before} to {after}, and no new entry lists it. "
                    "Draft one with `parity changelog add`."
                )
                yield ChangelogProblem("unlogged-image-change", now.file, now.line, message)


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
