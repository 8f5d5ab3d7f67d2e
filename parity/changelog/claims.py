"""Checking that the images which an entry describes are those of its configs.

Most things that look like an image are not one, and many images are the old one or a helper's. So each candidate is
judged by the words around it.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from parity.changelog import phrases
from parity.changelog.configs import Catalog, Config
from parity.changelog.document import Document
from parity.changelog.entries import ChangelogEntry
from parity.changelog.images import Image, ImageDifference, compare
from parity.changelog.problems import ChangelogProblem, Code, quoted
from parity.store.host.words import listed


class Certainty(IntEnum):
    """How sure it is that some text names the image that the entry's configs now use."""

    HINT = 0
    """It may not be about the image at all, so a difference is only ever a warning."""
    MENTION = 1
    """It is an image, named in passing."""
    STATEMENT = 2
    """The text says that this is the image."""


@dataclass(frozen=True, slots=True)
class Claim:
    """A piece of a description that seems to name the configs' image."""

    text: str
    image: Image
    certainty: Certainty


_WINDOW = 24
_MAX_TOKEN_LENGTH = 400
_TAG = r"[A-Za-z0-9_][A-Za-z0-9_.*…{},-]*"
_REFERENCE = re.compile(
    rf"(?:[a-z0-9.-]+:\d+/)?[a-z0-9][a-z0-9._/#-]*(?::{_TAG}(?:@sha256\S*)?|@sha256:[0-9a-f]{{6}}\S*)"
)
_DIGEST = re.compile(r"sha256:[0-9a-f]{6,64}")
_VERSION = re.compile(r"(?:v\d+\.\d|\d+\.\d+\.\d|nightly[-_]\S*\d|rocm\d[\d.]*[-_])")
# Unlike a version, which any package has, such a tag names one build of an image.
_BUILD = re.compile(r"nightly[-_]\S*\d|v?\d+\.\d\S*-(?:cu|cuda|rocm|ubuntu)\d|rocm\d[\d.]*[-_]")
_COMPOUND = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9.]+[-_]")
_SOURCE_FILE = re.compile(r"\.(?:py|pyi|sh|slurm|ya?ml|jsonl?|toml|md|txt|log|cuh?|cc|c|hpp|h|hip|rs|go|[jt]s)\Z")
_ENGINE = re.compile(r"vllm|sgl|rocm|tensorrt|trtllm|dynamo|pytorch|llama\.cpp")
_REGISTRY = re.compile(r"[a-z0-9.-]+(?:\.io|\.com|\.aws|\.dev|:\d+)")
_RELEASE = re.compile(r"v?\d[\w.]*")
_BRANCHES = ("main", "master")


class ClaimFinder:
    def __init__(self, configured: Iterable[str]) -> None:
        """Learn what an image looks like in this project from the images of all its configs."""
        images = {Image.parse(text) for text in configured}
        self._owners = {image.repository.split("/")[0] for image in images if "/" in image.repository}
        self._short_names = {image.repository.rpartition("/")[2] for image in images}
        self._tag_patterns = {_tag_pattern(image.tag) for image in images if re.search(r"[A-Za-z]", image.tag)}

    def claims(self, text: str) -> Iterator[Claim]:
        tokens = phrases.tokens(text)
        images = [self._candidate(token) for token in tokens]
        words = ["§" if image else token.lower() for token, image in zip(tokens, images, strict=True)]
        for index, image in enumerate(images):
            if image is None:
                continue
            before = phrases.context(words[max(index - _WINDOW, 0) : index], backwards=True)
            after = phrases.context(words[index + 1 : index + _WINDOW], backwards=False)
            if phrases.is_not_current(before, after) or phrases.is_helper(image.repository, before, after):
                continue
            certainty = (
                self._certainty_with_repository(image, before, after)
                if image.repository
                else self._certainty_without_repository(image, before, after)
            )
            if certainty is not None:
                yield Claim(tokens[index], image, certainty)

    def _candidate(self, token: str) -> Image | None:
        """Return the image that a token could be, judging by its form alone."""
        if len(token) > _MAX_TOKEN_LENGTH:
            return None
        if _DIGEST.fullmatch(token):
            return Image.parse(f"@{token}")
        if _REFERENCE.fullmatch(token):
            image = Image.parse(token)
            if _SOURCE_FILE.search(image.repository) or re.search(r"#\d+:", token):
                return None
            # A metric such as `sglang:num_running_reqs` also starts with an image's name.
            tagged = _tag_pattern(image.tag) in self._tag_patterns or re.search(r"[-.]", image.tag) or image.digest
            short = image.repository in self._short_names and tagged
            return image if "/" in token or "#" in token or short or _VERSION.match(image.tag) else None
        tag = token.partition("@sha256")[0]
        if re.fullmatch(_TAG, tag) and (_COMPOUND.match(tag) or self._is_tag(tag)):
            return Image.parse(f":{token}")
        return None

    def _is_tag(self, text: str) -> bool:
        return bool(_VERSION.match(text) or (re.search(r"\d", text) and _tag_pattern(text) in self._tag_patterns))

    def _certainty_with_repository(self, image: Image, before: str, after: str) -> Certainty | None:
        if phrases.NOT_AN_IMAGE.search(before):
            return None
        if introduced := phrases.INTRODUCED.search(before):
            return _certainty_of(introduced)
        if image.tag in _BRANCHES or after.startswith("branch "):
            return None
        owner, slash, _ = image.repository.partition("/")
        familiar = (owner in self._owners or _ENGINE.search(image.repository)) and not image.tag.isdigit()
        if (familiar or phrases.NAMED_AFTER.match(after)) if slash else owner in self._short_names:
            return Certainty.STATEMENT if phrases.ORDERED.match(before) else Certainty.MENTION
        if slash and (image.digest or _VERSION.match(image.tag) or _REGISTRY.fullmatch(owner)):
            # An unknown owner's image is more often a supporting service, such as a cache, than the engine.
            return Certainty.MENTION if phrases.ORDERED.match(before) and not after else Certainty.HINT
        return None

    def _certainty_without_repository(self, image: Image, before: str, after: str) -> Certainty | None:
        introduced = phrases.INTRODUCED.search(before)
        if not image.tag:
            return Certainty.STATEMENT if introduced else Certainty.MENTION if before.endswith("digest ") else None
        if re.match(r"[1-9]", image.tag) and phrases.PLATFORM_VERSION.search(before):
            return None
        if self._is_tag(image.tag):
            if introduced:
                return _certainty_of(introduced)
            adopted = phrases.ADOPTED.match(before)
            if phrases.NAMED_AFTER.match(after):
                return Certainty.MENTION if adopted or phrases.USED.search(before) else None
            if adopted and _BUILD.match(image.tag):
                return Certainty.MENTION if phrases.OF_ENGINE.search(before) else Certainty.HINT
            if not phrases.ENGINE_VERSION.search(before):
                return None
            # "vLLM v0.21.0" may be installed on top of the image, but "SGLang v0.5.8-cu130" is a tag.
            return (
                Certainty.MENTION
                if phrases.ORDERED.match(before) and not _RELEASE.fullmatch(image.tag)
                else Certainty.HINT
            )
        if introduced and introduced["change"]:
            # Any hyphenated word has this shape, as in "to MI355X-specific builds". A tag ends its phrase, and is in
            # lower case or dated.
            tag_like = image.tag.islower() or re.search(r"\d{6}", image.tag)
            return Certainty.STATEMENT if tag_like and phrases.PHRASE_ENDS.match(after) else Certainty.HINT
        return None


def _tag_pattern(tag: str) -> str:
    """Return a tag with every number replaced by 0, so that tags of the same form compare equal."""
    return re.sub(r"\d+", "0", tag)


def _certainty_of(introduced: re.Match[str]) -> Certainty:
    """Return the certainty of an introducing phrase. "The image was bumped to X" may be about an earlier change."""
    return Certainty.MENTION if " was " in introduced[0] else Certainty.STATEMENT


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
