"""Checking that the images which an entry describes are those of its configs."""

import difflib
import re
from collections.abc import Iterator

from parity.changelog.claims import Certainty, Claim, ClaimFinder
from parity.changelog.configs import Catalog, Config
from parity.changelog.document import Document
from parity.changelog.entries import ChangelogEntry
from parity.changelog.images import Image, ImageDifference, compare
from parity.changelog.problems import ChangelogProblem, Code, listed, quoted


class ImageCheck:
    def __init__(self, document: Document, catalog: Catalog) -> None:
        self._document = document
        self._catalog = catalog
        self._images = {
            text: Image.parse(text)
            for config in catalog.configs.values()
            for text in (config.image, *config.other_images)
            if text
        }
        self._finder = ClaimFinder(self._images)

    def problems(self, entry: ChangelogEntry, configs: list[Config]) -> Iterator[ChangelogProblem]:
        found = {
            (self._document.line_of(text.node, claim.text), claim): None
            for text in entry.description
            for claim in self._finder.claims(text.value)
        }
        serving = list(dict.fromkeys(config.image for config in configs if config.image))
        others = [text for config in configs for text in config.other_images]
        all_named = all(any(not self._compare(claim, text).parts for _, claim in found) for text in serving)
        for line, claim in found:
            if any(not self._compare(claim, text) for text in (*serving, *others)):
                continue
            if not serving:
                message = f"{quoted(claim.text)} cannot be checked: no image is set for {_names(configs)}."
                yield ChangelogProblem("doubtful-image", self._document.name, line, message)
                continue
            nearest = min(serving, key=lambda text: self._distance(claim, text))
            if claim.certainty is Certainty.HINT and not self._contradicts(claim, nearest):
                continue
            code, message = self._verdict(claim, nearest, all_named, configs)
            yield ChangelogProblem(code, self._document.name, line, message, nearest)

    def _compare(self, claim: Claim, configured: str) -> ImageDifference:
        return compare(claim.image, self._images[configured])

    def _contradicts(self, claim: Claim, configured: str) -> bool:
        """Return whether a weak claim really differs from a configured image.

        A version does not contradict a nightly build, or an image with version numbers of its own, since those can hold
        any release of an engine.
        """
        comparable = not re.match(r"v?\d", claim.image.tag) or re.match(r"v\d", self._images[configured].tag)
        return bool(comparable and self._compare(claim, configured).parts)

    def _distance(self, claim: Claim, configured: str) -> tuple[int, float]:
        return len(self._compare(claim, configured).parts), -difflib.SequenceMatcher(
            None, claim.text, configured
        ).ratio()

    def _verdict(self, claim: Claim, nearest: str, all_named: bool, configs: list[Config]) -> tuple[Code, str]:
        difference, shown = self._compare(claim, nearest), quoted(claim.text)
        configured = f"{quoted(nearest)} is configured for {_names([c for c in configs if c.image == nearest])}"
        if not difference.parts:
            return "doubtful-image", f"{shown} {difference.doubt}: {configured}."
        *first, last = difference.parts
        verb = f"{', '.join(first)} and {last} differ" if first else f"{last} differs"
        message = f"the description says {shown}, but {configured}: the {verb}."
        if claim.certainty is Certainty.HINT:
            return "doubtful-image", f"{message} Ignore this if it does not mean the image."
        if claim.certainty is Certainty.MENTION and all_named:
            return "doubtful-image", f"{message} The entry also names the right image."
        alike = {text for text in self._images if claim.image.repository and not self._compare(claim, text)}
        if owners := [config for config in self._catalog.configs.values() if config.image in alike]:
            message += f" The described image is that of {_names(owners)}."
        return "image-mismatch", message


def _names(configs: list[Config]) -> str:
    return listed([config.name for config in configs], 2)
