"""Finding an engine by name."""

from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name

from parity.engines.base import Engine, read_settings
from parity.engines.built_in import BUILT_IN, PATCHED
from parity.engines.code import PLUGIN_GROUP, plugin_file
from parity.errors import BadInput, CannotRun, DidNotStart, brief, unknown
from parity.store.host.console import step
from parity.store.records.codec import plain
from parity.store.records.row import SHARED_ENGINE_KEYS, Target
from parity.store.records.target_table import Format1Target
from parity.store.workspace.root import Workspace

_COMMON_KEYS = frozenset(Target.__struct_fields__) - SHARED_ENGINE_KEYS
_SHORT_DTYPES = {
    "float32": ("f32", "fp32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("f16", "fp16", "half"),
}


def engine_class(name: str, where: str = "") -> type[Engine]:
    """Return the built-in or installed engine of this name."""
    if name in BUILT_IN:
        point = EntryPoint(name, BUILT_IN[name], PLUGIN_GROUP)
    else:
        installed = entry_points(group=PLUGIN_GROUP)
        if name not in installed.names:
            raise unknown("engine", name, {*BUILT_IN, *installed.names}, where)
        point = installed[name]
    try:
        with step(f"importing the {name} engine"):
            found = point.load()
    except Exception as error:  # another package's import can raise anything
        kind = CannotRun if isinstance(error, ModuleNotFoundError) else DidNotStart
        raise kind(f"cannot load the engine '{name}' ({brief(error)}).") from None
    if not (isinstance(found, type) and issubclass(found, Engine)):
        raise BadInput(f"the entry point '{name}' ({point.value}) is not a subclass of parity.engines.Engine.")
    if missing := sorted(found.__abstractmethods__):
        raise BadInput(f"the engine '{name}' ({point.value}) does not define {' or '.join(missing)}.")
    return found


def plugin_hashes(workspace: Workspace, target: Target) -> dict[str, str]:
    """Return the hash of the module of an engine that computes in parity's process, so that an edit makes a pass stale.

    A program, a server and a dump have hashes of their own, and the transformers engine has its libraries' versions.
    """
    is_covered = target.program or target.url or target.dump or target.engine == "transformers"
    path = None if is_covered else plugin_file(target.engine)
    return {f"{target.engine} plug-in": workspace.hashes.sha256(path)} if path else {}


def hidden_plugins() -> list[str]:
    """Return the installed entry points that are ignored because a built-in engine has their name."""
    return [f"{point.name} ({point.value})" for point in entry_points(group=PLUGIN_GROUP) if point.name in BUILT_IN]


def standard_dtype(name: str) -> str:
    """Return parity's name for a dtype such as "bf16" or "torch.bfloat16". An unknown name is returned as it is."""
    short = name.lower().removeprefix("torch.")
    return next((dtype for dtype, spellings in _SHORT_DTYPES.items() if short in (dtype, *spellings)), name)


def engine_for(target: Target, where: str) -> type[Engine]:
    """Return the target's engine class, after checking the target's keys against that engine's settings."""
    kind: type[Engine] = resolve_name(PATCHED) if target.patch_function else engine_class(target.engine, where)
    if stray := sorted(plain(target).keys() - _COMMON_KEYS - kind.settings):
        if stray[0] not in Format1Target.__struct_fields__:
            raise unknown("key", stray[0], _COMMON_KEYS | kind.settings, where)
        raise BadInput(f"{where}: the {target.engine} engine has no setting '{stray[0]}'.")
    read_settings(target, kind.settings_type, where)
    if (dtype := standard_dtype(target.dtype)) != target.dtype:
        raise BadInput(f"{where}: write dtype = '{dtype}', not '{target.dtype}'.")
    return kind
