"""How records are parsed, checked, hashed and written."""

import json
import re
import tomllib
from collections import Counter
from datetime import UTC, datetime
from itertools import chain
from typing import Annotated, Any, TypeVar, dataclass_transform

import msgspec

from parity.errors import BadInput, unknown
from parity.store.host.files import decode_text, sha256
from parity.store.records.keys import Key

T = TypeVar("T")

FORMAT = 1
MAX_DEPTH = 64
MAX_TOML_BYTES = 4 << 20
Sha256 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
Name = Annotated[str, msgspec.Meta(pattern=rf"^{NAME}\Z")]


@dataclass_transform(frozen_default=True)  # tells type checkers what msgspec does: subclasses are frozen too
class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Defaults are left out when a record is written, so a new optional field changes no stored hash."""


def check_name(name: str, what: str) -> str:
    if not re.fullmatch(NAME, name):
        raise BadInput(f"'{name}' cannot name a {what}: use up to 64 ASCII letters, digits, '.', '_' and '-'.")
    return name


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def plain(value: object) -> Any:
    """Return a record as dictionaries, lists and scalars."""
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_as_text)


def _as_text(value: object) -> str:
    """Return a `Key` as plain text, for storing."""
    if not isinstance(value, str):
        raise TypeError(f"cannot store a {type(value).__name__}")
    return str(value)


def _as_key(kind: type, value: object) -> Key:
    """Read stored text as a `Key`, which is the only type in a record that msgspec does not know."""
    if kind is not Key or not isinstance(value, str):
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
    return Key(value)


def canonical(value: object) -> bytes:
    return json.dumps(plain(value), sort_keys=True, separators=(",", ":")).encode()


def digest(value: object) -> str:
    """Return the hash of a value, which does not depend on its layout in a file."""
    return sha256(canonical(value))


def readable(value: object) -> bytes:
    """Return JSON that diffs well: a list of scalars stays on one line, and everything else gets its own line."""
    return (_layout(plain(value), "") + "\n").encode(errors="backslashreplace")


def _layout(value: Any, indent: str) -> str:
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = (f"{inner}{json.dumps(key, ensure_ascii=False)}: {_layout(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list | tuple) and any(isinstance(item, dict | list | tuple) for item in value):
        return "[\n" + ",\n".join(inner + _layout(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)


def parse_json(data: bytes | str, where: str) -> Any:
    text = decode_text(data, where) if isinstance(data, bytes) else data
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise BadInput(f"{where} is not valid JSON: {error}.") from None
    except RecursionError:
        raise _too_deep(where) from None
    return _shallow(value, where)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, since a reviewer would read its first value and Python its last."""
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key '{key}' is given twice")
    return found


def parse_toml(data: bytes, where: str) -> dict[str, Any]:
    if len(data) > MAX_TOML_BYTES:
        raise BadInput(f"{where} is larger than the limit of {MAX_TOML_BYTES >> 20} MB.")
    text = decode_text(data, where)
    # tomllib takes quadratic time over one long dotted key.
    if any(line.partition("=")[0].count(".") > 10 * MAX_DEPTH for line in text.split("\n")):
        raise _too_deep(where)
    try:
        return _shallow(tomllib.loads(text), where)
    except ValueError as error:
        raise BadInput(f"{where} is not valid TOML: {error}.") from None
    except RecursionError:
        raise _too_deep(where) from None


def _shallow(value: T, where: str) -> T:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not (level := list(chain.from_iterable(nested))):
            return value
    raise _too_deep(where)


def _too_deep(where: str) -> BadInput:
    return BadInput(f"{where} is nested too deeply: the limit is {MAX_DEPTH} levels.")


def convert(value: Any, kind: type[T], where: str) -> T:
    """Check parsed data against a record's type. A misspelt key or value gets the nearest right one."""
    if isinstance(value, dict) and isinstance(version := value.get("format"), int) and version > FORMAT:
        raise BadInput(f"{where} has format {version}, and this parity reads up to {FORMAT}. Upgrade parity.")
    try:
        return msgspec.convert(value, kind, str_keys=True, dec_hook=_as_key)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _explained(str(error), kind, where) from None


def check_tables(tables: object, kind: type, noun: str, where: str) -> None:
    """Check each named table, such as `[cases.NAME]`, by itself, so that an error is reported under that name."""
    for name, table in tables.items() if isinstance(tables, dict) else ():
        convert(table, kind, f"{where}: [{noun}s.{check_name(name, noun)}]")


def _explained(error: str, kind: Any, where: str) -> BadInput:
    message, _, path = error.partition(" - at `$")
    path = path.rstrip("`").removeprefix(".")
    place = f"{where}: {path}" if path else where
    if match := re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL):
        return unknown("key", match[1], _choices(kind, path), place)
    if match := re.fullmatch(r"Invalid enum value '(.*)'", message, re.DOTALL):
        return unknown("value", match[1], _choices(kind, path), place)
    message = message.replace("Object missing required field", "Missing the key").replace("`", "'")
    return BadInput(f"{place}: {message[0].lower()}{message[1:].rstrip('.')}.")


def _choices(kind: Any, path: str) -> list[str]:
    """Return the keys or values that are allowed at a path such as `limits` or `prompts[3]`."""
    from msgspec import inspect

    node: Any = inspect.type_info(kind)
    for step in [*re.findall(r"\[[^]]*]|[^.\[]+", path), None]:
        if isinstance(node, inspect.UnionType):
            node = node.types[0]
        if step is not None:
            fields = {field.name: field.type for field in getattr(node, "fields", ())}
            node = fields.get(step) or getattr(node, "item_type", None) or getattr(node, "value_type", None)
    return [field.name for field in getattr(node, "fields", ())] or list(getattr(node, "values", ()))
