"""Reading `specs/runtimes.toml`."""

from parity.errors import BadInput, unknown
from parity.schema.codec import check_name, convert, parse_toml
from parity.schema.runtime import RuntimeImage, Runtimes
from parity.workspace.tree import Tree

RUNTIMES_PATH = "specs/runtimes.toml"


def read_runtimes(tree: Tree) -> dict[str, RuntimeImage]:
    """Return the workspace's runtimes by name. It need not have any."""
    if not tree.has(RUNTIMES_PATH):
        return {}
    where = tree.label(RUNTIMES_PATH)
    data = parse_toml(tree.read(RUNTIMES_PATH), where)
    # One table at a time first, so that an error names it. A newer format is refused as a whole.
    convert({**data, "runtimes": {}}, Runtimes, where)
    if isinstance(tables := data.get("runtimes"), dict):
        for name, table in tables.items():
            convert(table, RuntimeImage, f"{where}: [runtimes.{check_name(name, 'runtime')}]")
    return convert(data, Runtimes, where).runtimes


def runtime_for(runtimes: dict[str, RuntimeImage], backend: str, name: str | None, where: str) -> RuntimeImage | None:
    """Return the runtime called `name`, or else the backend's default. `where` names the asker in errors."""
    if name is None:
        return next((found for found in runtimes.values() if found.default and found.backend == backend), None)
    if name not in runtimes:
        raise unknown("runtime", name, runtimes, where)
    if runtimes[name].backend != backend:
        raise BadInput(f"{where}: the runtime '{name}' is for {runtimes[name].backend}, not {backend}. Name another.")
    return runtimes[name]
