"""The container images that targets run in, each named by digest."""

import re

from parity.host.sdk import PINNED_IMAGE
from parity.schema.codec import FORMAT, Name, Record
from parity.schema.row import Backend


class RuntimeImage(Record):
    image: str
    backend: Backend
    description: str = ""
    default: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(PINNED_IMAGE, self.image):
            raise ValueError("A tag can move, so 'image' must end in a digest: REPO[:TAG]@sha256: and 64 hex digits")


class Runtimes(Record):
    runtimes: dict[Name, RuntimeImage] = {}
    format: int = FORMAT

    def __post_init__(self) -> None:
        defaults: dict[str, str] = {}
        for name, runtime in self.runtimes.items():
            if runtime.default and (first := defaults.setdefault(runtime.backend, name)) != name:
                raise ValueError(f"Both '{first}' and '{name}' are the default for {runtime.backend}: keep one")
