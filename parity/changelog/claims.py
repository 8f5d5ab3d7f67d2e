"""Finding, in free text, the images that an entry says its configs now use.

Most things that look like an image are not one, and many images are the old one or a helper's. So each candidate is
judged by the words around it.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from parity.changelog import wording
from parity.changelog.images import Image


class Force(IntEnum):
    HINT = 0
    """It may not be about the image at all, so a difference is only ever a warning."""
    MENTION = 1
    """It is an image, named in passing."""
    STATEMENT = 2
    """The text says that this is the image."""


@dataclass(frozen=True, slots=True)
class Claim:
    text: str
    image: Image
    force: Force


_WINDOW = 24
_LONGEST = 400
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


class Reader:
    def __init__(self, configured: Iterable[str]) -> None:
        """The images of all configs, which show what an image looks like here."""
        images = {Image.parse(text) for text in configured}
        self._owners = {image.repository.split("/")[0] for image in images if "/" in image.repository}
        self._short_names = {image.repository.rpartition("/")[2] for image in images}
        self._shapes = {_shape(image.tag) for image in images if re.search(r"[A-Za-z]", image.tag)}

    def claims(self, text: str) -> Iterator[Claim]:
        tokens = wording.tokens(text)
        images = [self._candidate(token) for token in tokens]
        words = ["§" if image else token.lower() for token, image in zip(tokens, images, strict=True)]
        for index, image in enumerate(images):
            if image is None:
                continue
            before = wording.context(words[max(index - _WINDOW, 0) : index], backwards=True)
            after = wording.context(words[index + 1 : index + _WINDOW], backwards=False)
            if wording.is_not_current(before, after) or wording.is_helper(image.repository, before, after):
                continue
            force = self._full(image, before, after) if image.repository else self._bare(image, before, after)
            if force is not None:
                yield Claim(tokens[index], image, force)

    def _candidate(self, token: str) -> Image | None:
        if len(token) > _LONGEST:
            return None
        if _DIGEST.fullmatch(token):
            return Image.parse(f"@{token}")
        if _REFERENCE.fullmatch(token):
            image = Image.parse(token)
            if _SOURCE_FILE.search(image.repository) or re.search(r"#\d+:", token):
                return None
            # A metric such as `sglang:num_running_reqs` also starts with an image's name.
            tagged = _shape(image.tag) in self._shapes or re.search(r"[-.]", image.tag) or image.digest
            short = image.repository in self._short_names and tagged
            return image if "/" in token or "#" in token or short or _VERSION.match(image.tag) else None
        tag = token.partition("@sha256")[0]
        if re.fullmatch(_TAG, tag) and (_COMPOUND.match(tag) or self._is_tag(tag)):
            return Image.parse(f":{token}")
        return None

    def _is_tag(self, text: str) -> bool:
        return bool(_VERSION.match(text) or (re.search(r"\d", text) and _shape(text) in self._shapes))

    def _full(self, image: Image, before: str, after: str) -> Force | None:
        if wording.NOT_AN_IMAGE.search(before):
            return None
        if introduced := wording.INTRODUCED.search(before):
            return _stated(introduced)
        if image.tag in _BRANCHES or after.startswith("branch "):
            return None
        owner, slash, _ = image.repository.partition("/")
        familiar = (owner in self._owners or _ENGINE.search(image.repository)) and not image.tag.isdigit()
        if (familiar or wording.NAMED_AFTER.match(after)) if slash else owner in self._short_names:
            return Force.STATEMENT if wording.ORDERED.match(before) else Force.MENTION
        if slash and (image.digest or _VERSION.match(image.tag) or _REGISTRY.fullmatch(owner)):
            # A stranger's image is more often a cache's or a store's than the engine's.
            return Force.MENTION if wording.ORDERED.match(before) and not after else Force.HINT
        return None

    def _bare(self, image: Image, before: str, after: str) -> Force | None:
        introduced = wording.INTRODUCED.search(before)
        if not image.tag:
            return Force.STATEMENT if introduced else Force.MENTION if before.endswith("digest ") else None
        if re.match(r"[1-9]", image.tag) and wording.PLATFORM_VERSION.search(before):
            return None
        if self._is_tag(image.tag):
            if introduced:
                return _stated(introduced)
            adopted = wording.ADOPTED.match(before)
            if wording.NAMED_AFTER.match(after):
                return Force.MENTION if adopted or wording.USED.search(before) else None
            if adopted and _BUILD.match(image.tag):
                return Force.MENTION if wording.OF_ENGINE.search(before) else Force.HINT
            if not wording.ENGINE_VERSION.search(before):
                return None
            # "vLLM v0.21.0" may be installed on top of the image, but "SGLang v0.5.8-cu130" is a tag.
            return Force.MENTION if wording.ORDERED.match(before) and not _RELEASE.fullmatch(image.tag) else Force.HINT
        if introduced and introduced["change"]:
            # Any hyphenated word has this shape, as in "to MI355X-specific builds". A tag ends its phrase, and is in
            # lower case or dated.
            tag_like = image.tag.islower() or re.search(r"\d{6}", image.tag)
            return Force.STATEMENT if tag_like and wording.PHRASE_ENDS.match(after) else Force.HINT
        return None


def _shape(tag: str) -> str:
    return re.sub(r"\d+", "0", tag)


def _stated(introduced: re.Match[str]) -> Force:
    """A phrase such as "the image was bumped to X" may tell of an earlier change."""
    return Force.MENTION if " was " in introduced[0] else Force.STATEMENT
