"""Finding, in free text, the images that an entry says its configs now use.

Most things that look like an image are not one, and many images are the old one or a helper's. So each candidate is
judged by the words around it, in which every other candidate reads as `§`.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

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
_URL = re.compile(r"\bdocker://|\b(?:https?|ftp|s3|gs|hf|file|ssh|git)://[!#-'*-;=?-~]*")
_ARROW = re.compile(r"(?<![-=])[-=]+>|[→⇒⟶➜➔]")
# Chinese descriptions are common. Their few words that matter here are read as the English ones.
_CHINESE = {
    "镜像": "image", "容器": "container", "从": "from", "由": "from", "原": "was", "旧": "old", "之前": "was",
    "此前": "was", "替代": "replaces", "取代": "replaces", "而非": "not", "不再": "not", "基于": "based on",
    "到": "to", "至": "to", "为": "to", "成": "to", "使用": "use", "采用": "use", "改用": "use", "路由": "router",
    "客户端": "client", "（": "(", "）": ")", "，": ",", "：": ":", "；": ";", "。": ";",
}  # fmt: skip
_TOKEN = re.compile(
    r"(?i:(?:image|container)(?=:))|[A-Za-z0-9_/$~](?:[A-Za-z0-9_./#:@*…+$-]|\{[\w,.-]{1,60}\})*|[();,:→—.]|"
    + "|".join(_CHINESE)
)

_TAG = r"[A-Za-z0-9_][A-Za-z0-9_.*…{},-]*"
_REFERENCE = re.compile(
    rf"(?:[a-z0-9.-]+:\d+/)?[a-z0-9][a-z0-9._/#-]*(?::{_TAG}(?:@sha256\S*)?|@sha256:[0-9a-f]{{6}}\S*)"
)
_DIGEST = re.compile(r"sha256:[0-9a-f]{6,64}")
_VERSION = re.compile(r"(?:v\d+\.\d|\d+\.\d+\.\d|nightly[-_]\S*\d|rocm\d[\d.]*[-_])")
_COMPOUND = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9.]+[-_]")
_SOURCE_FILE = re.compile(r"\.(?:py|pyi|sh|slurm|ya?ml|jsonl?|toml|md|txt|log|cuh?|cc|c|hpp|h|hip|rs|go|[jt]s)\Z")
_ENGINE = re.compile(r"vllm|sgl|rocm|tensorrt|trtllm|dynamo|pytorch|llama\.cpp")

_IMAGE = r"(?:images?|containers?)"
_PRODUCT = r"(?:vllm|sglang|trt|trtllm|trt-llm|tensorrt-llm|atom)"
_FILLER = (
    rf"(?:(?:the|a|an|latest|new|newer|upstream|official|mainline|stable|pinned|digest-pinned|immutable|unified|"
    rf"nightly|release|version|tag|digest|use|rocm|cuda|docker|{_PRODUCT}) )*"
)
_CHANGE = r"(?:updat|upgrad|bump|switch|mov|chang|pin|re-?pin|set|revert|downgrad|rais|lower|increas|reduc)\w*"
_OTHER_WORDS = rf"(?:(?!(?:to|{_CHANGE}) )[^ ()→]+ )"
_INTRODUCED = re.compile(
    rf"(?<!in )\b{_IMAGE} (?:(?:tags?|versions?|digest|is|was|are|now|back|unchanged|{_CHANGE}) )*"
    rf"(?:(?:for|on|of|in|across) {_OTHER_WORDS}{{1,10}}?)?"
    rf"(?:(?P<change>(?:: )?(?:from {_OTHER_WORDS}{{1,10}}|\S+ (?=→)|§ )?(?:to|→) )"
    r"|: |(?<=image )|(?<=tag )|(?<=is )|(?<=now ))"
    rf"{_FILLER}\Z"
)
_USED = re.compile(rf"\b(?:us(?:e|es|ing)|to|{_CHANGE}) {_FILLER}\Z")
_ORDERED = re.compile(rf"\A(?:us(?:e|es|ing) |{_CHANGE} (?:{_OTHER_WORDS}*to )?){_FILLER}\Z")
_ENGINE_VERSION = re.compile(r"\b(?:vllm|sglang) (?:rocm )?(?:version )?(?:(?:from § )?to )?\Z")
_RELEASE = re.compile(r"v?\d[\w.]*")
_NAMED_AFTER = re.compile(rf"{_FILLER}{_IMAGE} ")
_MARKER = re.compile(
    r"(?<![^ ])(?:(?P<old>from|was|were|previous(?:ly)?|formerly|prior|old(?:er)?|legacy|earlier|"
    r"instead of|rather than|in place of|"
    r"replac\w+|supersed\w+|not|no longer|unlike|than|vs|versus|(?:based|built) on|on top of|"
    r"compared (?:to|with)|relative to|drop\w*|remov\w+|retir\w+|revert\w*|deprecated)"
    rf"|to|→|with|by|us(?:e|es|ing)|now|on|{_CHANGE}|{_IMAGE} :|,(?! (?:and )?§)(?= .)) "
)
_LEFT_BEHIND = re.compile(
    rf"(?:(?:/|,|and) § |\) |{_IMAGE} |tag )*(?:→|to {_FILLER}§|"
    r"(?:is|was|does) not |(?:(?:is|was|has|been) )*"
    r"(?:replaced|superseded|removed|deleted|deprecated|retired|garbage-collected|no longer|gone) )"
)
_HELPER = r"(?:router|client|sidecar|proxy|gateway|nginx|etcd|nats|redis|envoy|exporter|prometheus|aiperf|epp)"
_HELPER_NAME = re.compile(rf"(?<![a-z]){_HELPER}(?![a-z])")
_HELPER_BEFORE = re.compile(
    rf"(?<![a-z])(?:{_HELPER}|frontend|eval|builder|base)(?:(?:'s| s)?[ _-]{_IMAGE}\b[^§,]*(?:from § [^§,]*)?"
    rf"|(?<!base) (?:(?:from §|to|on|uses?|runs?|is|now|:|\() )*{_FILLER})\Z"
)
_HELPER_AFTER = re.compile(rf"(?:(?:for|as|in) (?:the )?(?:\S+ )?)?\S*{_HELPER} ")
_NOT_IMAGE_BEFORE = re.compile(r"\b(?:model|checkpoint|weights|branch|dataset|commit|fork) (?:: )?\Z")


class Reader:
    def __init__(self, configured: Iterable[str]) -> None:
        """The images of all configs, which show what an image looks like here."""
        images = {Image.parse(text) for text in configured}
        self._owners = {image.repository.split("/")[0] for image in images if "/" in image.repository}
        self._short_names = {image.repository.rpartition("/")[2] for image in images}
        self._tags = {image.tag for image in images}

    def claims(self, text: str) -> Iterator[Claim]:
        tokens = _tokens(text)
        images = [self._candidate(token) for token in tokens]
        words = ["§" if image else token.lower() for token, image in zip(tokens, images, strict=True)]
        for index, image in enumerate(images):
            if image is None:
                continue
            before = _context(words[max(index - _WINDOW, 0) : index], backwards=True)
            after = _context(words[index + 1 : index + _WINDOW], backwards=False)
            if _is_old(before, after) or _is_helper(image, before, after):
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
            tagged = image.tag in self._tags or re.search(r"[-.]", image.tag) or image.digest
            short = image.repository in self._short_names and tagged
            return image if "/" in token or "#" in token or short or _VERSION.match(image.tag) else None
        tag = token.partition("@sha256")[0]
        if re.fullmatch(_TAG, tag) and (_VERSION.match(tag) or _COMPOUND.match(tag)):
            return Image.parse(f":{token}")
        return None

    def _full(self, image: Image, before: str, after: str) -> Force | None:
        if _NOT_IMAGE_BEFORE.search(before):
            return None
        if introduced := _INTRODUCED.search(before):
            return _stated(introduced)
        owner, slash, _ = image.repository.partition("/")
        familiar = (owner in self._owners or _ENGINE.search(image.repository)) and not image.tag.isdigit()
        shaped = image.digest or _VERSION.match(image.tag) or _NAMED_AFTER.match(after)
        if (familiar or shaped) if slash else owner in self._short_names:
            return Force.STATEMENT if _ORDERED.match(before) else Force.MENTION
        return None

    def _bare(self, image: Image, before: str, after: str) -> Force | None:
        introduced = _INTRODUCED.search(before)
        if not image.tag:
            return Force.STATEMENT if introduced else Force.MENTION if before.endswith("digest ") else None
        if _VERSION.match(image.tag) or image.tag in self._tags:
            if introduced:
                return _stated(introduced)
            if _NAMED_AFTER.match(after):
                return Force.MENTION if _USED.search(before) else None
            if not _ENGINE_VERSION.search(before):
                return None
            # "vLLM v0.21.0" may be installed on top of the image, but "SGLang v0.5.8-cu130" is a tag.
            return Force.MENTION if _ORDERED.match(before) and not _RELEASE.fullmatch(image.tag) else Force.HINT
        if introduced and introduced["change"]:
            # Any hyphenated word has this shape, as in "to MI355X-specific builds". A tag ends its phrase.
            return Force.STATEMENT if re.match(r"\Z|(?:,|for|and|to|on|with|which) ", after) else Force.HINT
        return None


def _tokens(text: str) -> list[str]:
    tokens: list[str] = []
    for found in _TOKEN.findall(_ARROW.sub(" → ", _URL.sub(" ", text))):
        if found in _CHINESE:
            tokens += _CHINESE[found].split()
            continue
        word = found.rstrip(".:#@*…+-/")
        tail = found[len(word) :]
        tokens += [word] if word else []
        if tail.endswith(":"):
            tokens.append(":")
        elif tail == "." and word not in ("vs", "e.g", "i.e"):
            tokens.append(";")
        elif not word and tail == "/":
            tokens.append("/")
    return tokens


def _context(words: list[str], *, backwards: bool) -> str:
    """The rest of the clause on one side, without what it holds in brackets. Every word ends in a space."""
    enter, leave = ")(" if backwards else "()"
    kept, depth = [], 0
    for word in reversed(words) if backwards else words:
        if word == enter:
            depth += 1
        elif depth:
            depth -= word == leave
        elif word in (";", "—"):
            break
        else:
            kept.append(word[:60] + " ")
    return "".join(reversed(kept) if backwards else kept)


def _stated(introduced: re.Match[str]) -> Force:
    """A phrase such as "the image was bumped to X" may tell of an earlier change."""
    return Force.MENTION if " was " in introduced[0] else Force.STATEMENT


def _is_old(before: str, after: str) -> bool:
    markers = list(_MARKER.finditer(before))
    return bool((markers and markers[-1]["old"]) or _LEFT_BEHIND.match(after))


def _is_helper(image: Image, before: str, after: str) -> bool:
    return bool(_HELPER_NAME.search(image.repository) or _HELPER_BEFORE.search(before) or _HELPER_AFTER.match(after))
