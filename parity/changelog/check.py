"""Checking a changelog's new entries against the configs, and its old entries against the base commit."""

from collections.abc import Iterator

from parity.changelog.configs import Catalog, Config
from parity.changelog.document import Document
from parity.changelog.entries import ChangelogEntry, read_entries
from parity.changelog.history import History
from parity.changelog.image_check import ImageCheck
from parity.changelog.links import LinkCheck, PullRequest
from parity.changelog.problems import ChangelogProblem, listed, quoted
from parity.changelog.sources import Base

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
            if self.catalog.covered(names := [key.value for key in entry.keys]):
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
