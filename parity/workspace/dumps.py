"""The hash of a dump of token IDs, which `status` needs without the NumPy that parses one."""

from pathlib import Path

from parity.host.files import read_bytes, sha256


def dump_hash(path: Path) -> str | None:
    return hash_of_dump(path.name, read_bytes(path)) if path.is_file() else None


def hash_of_dump(name: str, data: bytes) -> str:
    """Return a dump's hash, which is the same in a checkout with Windows line ends."""
    return sha256(data.replace(b"\r\n", b"\n") if name.endswith(".json") else data)
