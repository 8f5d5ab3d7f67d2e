"""The words around a possible image, and the phrases that show what is said about it.

A phrase is matched against the rest of the clause on one side: lower-case words, each ending in a space, in which
every other possible image reads as `§`.
"""

import re

_URL = re.compile(r"\bdocker://|\b(?:https?|ftp|s3|gs|hf|file|ssh|git)://[!#-'*-;=?-~]*")
_ARROW = re.compile(r"(?<![-=])[-=]+>|(?<= )>>?(?= )|[→⇒⟶⟹➜➔➡⇨]")
# Chinese descriptions are common. Their few words that matter here are read as the English ones.
_READ_AS = {
    "镜像": "image", "容器": "container", "从": "from", "由": "from", "原": "was", "旧": "old", "之前": "was",
    "此前": "was", "原为": "was", "之前为": "was", "此前为": "was", "替代": "replaces", "取代": "replaces",
    "替换": "replaces", "替换为": "to", "替换成": "to", "而非": "not", "不再": "not", "基于": "based on",
    "到": "to", "至": "to", "为": "to", "成": "to", "使用": "use", "采用": "use", "改用": "use", "路由": "router",
    "客户端": "client", "（": "(", "）": ")", "，": ",", "：": ":", "；": ";", "。": ";",
    "<-": "from", "←": "from", ">=": "at least", "≥": "at least",
}  # fmt: skip
_TOKEN = re.compile(
    r"(?i:(?:image|container)(?=:))|[A-Za-z0-9_/$~](?:[A-Za-z0-9_./#:@*…+$-]|\{[\w,.-]{1,60}\})*|[();,:→—.]|"
    + "|".join(sorted(_READ_AS, key=len, reverse=True))
)

_IMAGE = r"(?:images?|containers?)"
_PRODUCT = r"(?:vllm|sglang|trt|trtllm|trt-llm|tensorrt-llm|atom)"
_FILLER = (
    rf"(?:(?:the|a|an|latest|new|newer|upstream|official|mainline|stable|pinned|digest-pinned|immutable|unified|"
    rf"nightly|release|version|tag|digest|use|rocm|cuda|docker|{_PRODUCT}) )*"
)
_CHANGE = (
    r"(?:updat|upgrad|bump|switch|mov|chang|pin|re-?pin|set|revert|downgrad|rais|lower|increas|reduc|refresh|migrat)\w*"
)
_USE = r"us(?:e|es|ing)"
_OTHER_WORDS = rf"(?:(?!(?:to|{_CHANGE}) )[^ ()→]+ )"
_ASIDE = (
    r"(?:,|that|which|when|while|because|since|so|until|\S*(?:fix|patch|workaround|bug|crash|fail|regress|hang)\S*)"
)
_HELPER = r"(?:router|client|sidecar|proxy|gateway|nginx|etcd|nats|redis|envoy|exporter|prometheus|aiperf|epp)"

INTRODUCED = re.compile(
    rf"(?<!\bin )(?<!\bin the )(?<!\binside the )\b{_IMAGE} "
    rf"(?:(?:tags?|versions?|digest|is|was|are|now|back|unchanged|{_CHANGE}) )*"
    rf"(?:(?:for|on|of|in|across) {_OTHER_WORDS}{{1,10}}?)?"
    rf"(?:(?P<change>(?:: )?(?:from {_OTHER_WORDS}{{1,10}}|\S+ (?=→)|§ )?(?:to|→) )"
    r"|: |(?<=image )|(?<=tag )|(?<=is )|(?<=now ))"
    rf"{_FILLER}\Z"
)
"""Matches `Image: X` and `bump the image from § to X`."""
USED = re.compile(rf"\b(?:{_USE}|to|{_CHANGE}) {_FILLER}\Z")
"""Matches `... using the new X`."""
ORDERED = re.compile(rf"\A(?:{_USE} |{_CHANGE} (?:{_OTHER_WORDS}*to )?){_FILLER}\Z")
"""Matches a clause that is no more than `use X` or `move the configs to X`."""
ADOPTED = re.compile(
    rf"\A(?:add|{_USE}|run|re-?run|re-?sweep|serve|{_CHANGE}) (?:(?!{_ASIDE} )[^ ()]+ )*?"
    rf"(?:(?:on|with|via|using|to) {_FILLER}|(?:{_IMAGE}|nightly) \( )\Z"
)
"""Matches `Add a sweep on X`, but not `add a patch for the crash on X`."""
OF_ENGINE = re.compile(rf"\b(?:{_PRODUCT}|{_IMAGE})\b")
ENGINE_VERSION = re.compile(r"\b(?:vllm|sglang) (?:rocm )?(?:version )?(?:(?:from § )?to )?\Z")
"""Matches `vLLM X` and `SGLang from § to X`."""
PLATFORM_VERSION = re.compile(r"\b(?:rocm|cuda) (?:§ (?:to|→) )?\Z")
"""Matches `ROCm X` and `from CUDA § to X`."""
NAMED_AFTER = re.compile(rf"{_FILLER}{_IMAGE} ")
"""Matches `X image`."""
PHRASE_ENDS = re.compile(r"\Z|(?:,|for|and|to|on|with|which) ")
NOT_AN_IMAGE = re.compile(r"\b(?:model|checkpoint|weights|branch|dataset|commit|fork) (?:: )?\Z")

_EARLIER = r"(?:previous|former|prior|old(?:er)?|legacy|earlier|original|baseline)"
_REFUSED = r"(?:not|never|no longer|instead of|rather than|without|stop)"
# The last of these before an image says whether it is the present one.
_MARKER = re.compile(
    rf"(?<![^ ])(?:(?P<old>{_EARLIER} (?:\S+ )?(?:{_IMAGE}|tags?) :|{_EARLIER}(?:ly)?|before :|"
    rf"{_REFUSED} (?:{_USE}|{_CHANGE})(?: to)?|{_REFUSED}|from|was|were|in place of|"
    r"replac\w+|supersed\w+|unlike|than|vs|versus|(?:based|built) on|on top of|compared (?:to|with)|relative to|"
    r"(?:off|over|since|until|at least)(?= \Z)|drop\w*|remov\w+|retir\w+|revert\w*|deprecat\w+)"
    rf"|to|onto|→|with|by|{_USE}|now|on|runs?|adopt\w*|favou?r of|{_CHANGE}|{_IMAGE} :|,(?! (?:and )?§)(?= .)) "
)
_LEFT_BEHIND = re.compile(
    rf"(?:(?:/|,|and) § |\) |{_IMAGE} |tag )*"
    rf"(?:→|(?:(?:up |back |over )?to|onto|in favou?r of) {_FILLER}§|(?:or|and) (?:later|newer|higher|above) |"
    r"(?:is|was|does) not |(?:(?:is|was|has|been) )*"
    r"(?:replaced|superseded|removed|deleted|deprecated|retired|garbage-collected|no longer|gone) )"
)
_HELPER_NAME = re.compile(rf"(?<![a-z]){_HELPER}(?![a-z])")
_HELPER_BEFORE = re.compile(
    rf"(?<![a-z])(?:{_HELPER}|frontend|eval|builder|base)(?:(?:'s| s)?[ _-]{_IMAGE}\b[^§,]*(?:from § [^§,]*)?"
    rf"|(?<!base) (?:(?:from §|to|on|in|uses?|runs?|is|now|:|\() )*{_FILLER})\Z"
)
_HELPER_AFTER = re.compile(rf"(?:(?:for|as|in) (?:the )?(?:\S+ )?)?\S*{_HELPER} ")


def tokens(text: str) -> list[str]:
    """Split a description into words and punctuation, leaving out URLs."""
    found: list[str] = []
    for token in _TOKEN.findall(_ARROW.sub(" → ", _URL.sub(" ", text))):
        if token in _READ_AS:
            found += _READ_AS[token].split()
            continue
        word = token.rstrip(".:#@*…+-/")
        tail = token[len(word) :]
        found += [word] if word else []
        if tail.startswith("+"):
            found += ["or", "later"]
        if tail.endswith(":"):
            found.append(":")
        elif tail.lstrip("+") == "." and word not in ("vs", "e.g", "i.e"):
            found.append(";")
        elif not word and tail == "/":
            found.append("/")
    return found


def context(words: list[str], *, backwards: bool) -> str:
    """Return the rest of the clause on one side of an image, without what it has in brackets."""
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


def is_not_current(before: str, after: str) -> bool:
    """Return whether the words around an image make it an old one, a rejected one or only a minimum."""
    markers = list(_MARKER.finditer(before))
    return bool((markers and markers[-1]["old"]) or _LEFT_BEHIND.match(after))


def is_helper(repository: str, before: str, after: str) -> bool:
    """Return whether an image belongs to a supporting service, such as a router or a client."""
    return bool(_HELPER_NAME.search(repository) or _HELPER_BEFORE.search(before) or _HELPER_AFTER.match(after))
