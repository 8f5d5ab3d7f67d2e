"""Reading a `[targets.NAME]` table without importing its engine, as the guard and `status` must.

An engine declares its own keys in its own module, and they are checked when it is loaded. Here they are only carried
along, so that they count in the target's digest.
"""

from functools import cache
from typing import Annotated, Any, Literal

import msgspec

from parity.store.records.codec import Name, convert
from parity.store.records.row import Target

FORMAT_1_ENGINES = ("transformers", "command", "llama-cpp", "vllm", "sglang", "file")
"""The engines whose keys are all declared here, so that every command can refuse any other key."""


class Format1Target(Target):
    """A target with the engine keys of format 1. A new engine adds nothing here.

    Stored digests leave out these defaults, and released plug-ins read these attributes from `job.target`.
    """

    attention: Literal["sdpa", "eager"] | None = None
    tf32: bool | None = None
    graph: bool = True
    model: str | None = None
    tokenize: bool = True
    ignore_eos: bool = False


class TransformersTarget(Format1Target):
    """The transformers engine's later keys, which `status` needs without loading that engine."""

    patch: Annotated[str, msgspec.Meta(pattern=r"^[^\x00]+\Z")] | None = None
    kernel_row: Name | None = None
    """The kernel row whose candidate is given to the patch."""

    def __post_init__(self) -> None:
        if self.patch and not (".py:" in self.patch and self.patch.rpartition(".py:")[2].isidentifier()):
            raise ValueError("Write 'patch' as FILE.py:FUNCTION")
        if self.kernel_row and not self.patch:
            raise ValueError("'kernel_row' needs a 'patch', which puts the kernel into the model")

    @property
    def patch_function(self) -> str | None:
        return self.patch


def parse_target(table: Any, where: str, *, has_engine: bool = True) -> Target:
    """Return the target that a table describes. Without `has_engine`, nothing could check a key of its own later."""
    is_complete = isinstance(table, dict) and table.keys() >= {"engine", "backend", "dtype"}
    if has_engine and is_complete and table["engine"] == "transformers":
        return convert(table, TransformersTarget, where)
    if not (has_engine and is_complete) or table["engine"] in FORMAT_1_ENGINES:
        return convert(table, Format1Target, where)
    return convert(table, _with_keys(tuple(sorted(table.keys() - set(Format1Target.__struct_fields__)))), where)


def make_target(engine: str, backend: str, dtype: str, **keys: Any) -> Target:
    """Return the target that a table with these keys would describe."""
    return parse_target({"engine": engine, "backend": backend, "dtype": dtype, **keys}, f"a {engine} target")


@cache
def _with_keys(keys: tuple[str, ...]) -> type[Target]:
    """Return a target type that also stores these keys, whatever their values."""
    if not keys:
        return Format1Target
    # A key may be any text, so each is stored under a numbered attribute.
    names = {f"engine_key_{number}": key for number, key in enumerate(keys)}
    fields = [(name, Any, None) for name in names]
    return msgspec.defstruct("ExtendedTarget", fields, bases=(Format1Target,), rename=names)  # type: ignore[return-value]
