"""Container image references, and how one that a person wrote differs from a configured one."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

_DOCKER_HUB = re.compile(r"\A(?:(?:index\.|registry-1\.)?docker\.io/)?(?:library/)?")
_WILDCARD = re.compile(r"\.\.\.|…|\*|\{[^{}]*\}")


@dataclass(frozen=True, slots=True)
class Image:
    """An image reference. Any part may be empty, since a description often gives only a tag."""

    repository: str = ""
    tag: str = ""
    digest: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        # Enroot writes `registry#path` for `registry/path`.
        name, _, digest = text.strip().removeprefix("docker://").replace("#", "/").partition("@")
        folder, slash, last = name.rpartition("/")
        last, _, tag = last.partition(":")
        hexadecimal = re.match(r"sha256:([0-9a-f]{6,64})", digest)
        return cls(_DOCKER_HUB.sub("", folder + slash + last), tag, hexadecimal[1] if hexadecimal else "")


@dataclass(frozen=True, slots=True)
class ImageDifference:
    parts: tuple[str, ...] = ()
    """Which of repository, tag and digest differ."""
    doubt: str = ""
    """Why the two may or may not be the same image."""

    def __bool__(self) -> bool:
        return bool(self.parts or self.doubt)


def compare(written: Image, configured: Image) -> ImageDifference:
    """Return how an image that a person wrote differs from a configured one."""
    parts, doubt = [], ""
    if configured.repository.startswith(("/", ".")) or configured.repository.endswith((".sqsh", ".sif")):
        return ImageDifference(doubt="cannot be compared with a local file")
    if not written.repository and written.tag == configured.repository and not configured.tag:
        return ImageDifference(doubt="is configured without a repository")
    # People leave out the registry, and often the owner too.
    if written.repository and not f"/{configured.repository}".endswith(f"/{written.repository}"):
        parts.append("repository")
    digests = written.digest and configured.digest
    if written.tag and configured.digest and not configured.tag:
        doubt = "" if digests else "gives a tag, which cannot be compared with a digest"
    elif written.tag and not _same_tag(written.tag, tag := configured.tag or "latest"):
        if _is_part(written, tag):
            doubt = "gives only part of the tag"
        else:
            parts.append("tag")
    if digests and not configured.digest.startswith(written.digest):
        parts.append("digest")
    return ImageDifference(tuple(parts), doubt)


def _without_v(tag: str) -> str:
    return re.sub(r"\Av(?=\d)", "", tag)


def _same_tag(written: str, configured: str) -> bool:
    return fnmatchcase(_without_v(configured), _WILDCARD.sub("*", _without_v(written)))


def _is_part(written: Image, configured: str) -> bool:
    """Return whether a written tag is a shortened form of the configured one."""
    tag, configured = (re.sub(r"\.(?=post|dev|rc)", "", text) for text in (_without_v(written.tag), configured))
    # v0.5.1 is another release than v0.5.10, whereas a commit hash may be cut anywhere.
    whole = r"(?!\d)" if re.search(r"(?:\.|\dpost|\ddev|\drc)\d{1,3}\Z", tag) else ""
    if re.match(re.escape(tag) + whole, _without_v(configured)):
        return True
    if written.repository:
        return False
    # A bare tag is often shortened anywhere, as `nightly-20270101` is for `nightly-dev-20270101-0a1b2c3d`.
    remaining = iter(re.split("[-_]", _without_v(configured)))
    shortened = all(piece in remaining for piece in re.split("[-_]", tag))
    return shortened or bool(re.search(rf"(?<![\d.]){re.escape(tag)}{whole}", configured))
