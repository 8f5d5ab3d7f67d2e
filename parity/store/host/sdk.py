"""The GPU software that a job sees: the image that it runs in, one ROCm library tree, and compile caches of its own."""

import importlib.util
import os
import re
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from parity.errors import BadInput
from parity.store.host.files import sha256, user_cache

IMAGE_VARIABLE, TREE_VARIABLE = "PARITY_IMAGE", "PARITY_ROCM_TREE"
PINNED_IMAGE = r"[A-Za-z0-9][^\s@]*@sha256:[0-9a-f]{64}"
SYSTEM_TREE = Path("/opt/rocm")

_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "AITER_JIT_DIR": "aiter",
    "FLYDSL_RUNTIME_CACHE_DIR": "flydsl",
}
_BUILD_VARIABLES = ("ROCM_PATH", "ROCM_HOME", "HIP_PATH")
_COMPILERS = ("torch", "triton", "pytorch_triton", "rocm", "aiter", "amd_aiter", "flydsl", "nvidia_cuda")


def declared_image() -> str | None:
    """Return the image that PARITY_IMAGE says this process runs in. Nothing inside a container can prove it."""
    image = os.environ.get(IMAGE_VARIABLE, "").strip()
    if image and not re.fullmatch(PINNED_IMAGE, image):
        raise BadInput(f"{IMAGE_VARIABLE} is '{image}', and a tag can move. Give REPO@sha256: and 64 hex digits.")
    return image or None


def installed() -> list[str]:
    """Return `name-version` for every Python distribution. Folder names are read because imports take seconds."""
    found = (path.stem.lower() for folder in sys.path if folder for path in Path(folder).glob("*.dist-info"))
    return sorted(set(found))


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@dataclass(frozen=True, slots=True)
class Rocm:
    """The ROCm installation that jobs use, and the others on this machine."""

    tree: Path
    """The tree that libraries and rocprofv3 are loaded from."""
    build_tree: Path
    """The tree to compile against. For ROCm's Python packages that is devel, since core lacks most headers."""
    others: list[Path]
    strays: list[tuple[str, Path]]
    """Each environment variable that points into one of the other trees, with that tree."""

    def environment(self) -> dict[str, str]:
        """Return the variables that make a new process load this tree's libraries and no other's."""
        changed = dict.fromkeys(_BUILD_VARIABLES, str(self.build_tree))
        # A compiler may exist only in the devel tree. It is a process of its own, so PATH keeps the others.
        changed["PATH"] = _prepend(self.tree / "bin", _entries("PATH"))
        # With a single tree the loader is left alone, since a torch wheel may bring libraries of its own.
        if self.others:
            changed["LD_LIBRARY_PATH"] = _prepend(self.tree / "lib", self._without_others("LD_LIBRARY_PATH"))
        if self.others and "LD_PRELOAD" in os.environ:
            changed["LD_PRELOAD"] = ":".join(self._without_others("LD_PRELOAD"))
        return changed | {TREE_VARIABLE: str(self.tree)}

    def _without_others(self, variable: str) -> list[str]:
        return [entry for entry in _entries(variable) if not any(_inside(entry, other) for other in self.others)]


def find_rocm() -> Rocm | None:
    """Choose one ROCm tree, or return None if there is none.

    A process aborts if it loads the COMGR library from two trees. torch's wheels load the core package, so that is
    preferred.
    """
    packages = [Path(folder) / name for name in ("_rocm_sdk_core", "_rocm_sdk_devel") for folder in sys.path if folder]
    named = [Path(value) for name in ("ROCM_PATH", "ROCM_HOME") if (value := os.environ.get(name))]
    loaded = [Path(entry).parent for entry in _entries("LD_LIBRARY_PATH")]
    if asked := os.environ.get(TREE_VARIABLE):
        if not _is_tree(Path(asked)):
            raise BadInput(f"{TREE_VARIABLE} is {asked}, which has no lib/libamd_comgr.so. Name a ROCm tree.")
        packages.insert(0, Path(asked))
    trees = [*dict.fromkeys(path.resolve() for path in (*packages, *named, SYSTEM_TREE, *loaded) if _is_tree(path))]
    if not trees:
        return None
    devel = trees[0].with_name("_rocm_sdk_devel")
    build_tree = devel if trees[0].name == "_rocm_sdk_core" and (devel / "include").is_dir() else trees[0]
    pairs = [(name, other) for name in ("LD_LIBRARY_PATH", "LD_PRELOAD") for other in trees[1:]]
    pairs += [(name, other) for name in _BUILD_VARIABLES for other in trees[1:] if other != build_tree]
    return Rocm(trees[0], build_tree, trees[1:], [pair for pair in pairs if _points_into(*pair)])


def roctx_library() -> Path | None:
    """Return the library through which a program pauses rocprofv3, from the tree that rocprofv3 comes from."""
    rocm = find_rocm()
    return min(rocm.tree.glob("lib/librocprofiler-sdk-roctx.so*"), default=None) if rocm else None


def _is_tree(path: Path) -> bool:
    return any(path.glob("lib/libamd_comgr.so*"))


def _entries(variable: str) -> list[str]:
    return [entry for entry in re.split("[: ]" if variable == "LD_PRELOAD" else ":", os.getenv(variable, "")) if entry]


def _inside(entry: str, tree: Path) -> bool:
    # The devel tree's files may be links into core, so a file is placed by its folder.
    path = Path(entry)
    return (path.parent if path.is_file() else path).resolve().is_relative_to(tree)


def _points_into(variable: str, tree: Path) -> bool:
    return any(_inside(entry, tree) for entry in _entries(variable))


def _prepend(first: Path, entries: list[str]) -> str:
    return ":".join(dict.fromkeys([str(first), *entries]))


def cache_environment(rocm: Rocm | None = None) -> dict[str, str]:
    """Return the variables that give each compiler a cache folder for this Python, image and set of libraries.

    The caches hold extensions and device code, and their own keys do not always say what those were built for.
    """
    compilers = [name for name in installed() if name.startswith(_COMPILERS)]
    runtime = sha256(repr([declared_image(), compilers, rocm and str(rocm.tree)]).encode())[:12]
    key = f"{sysconfig.get_config_var('SOABI')}-{runtime}"
    folders = {}
    for variable, name in _CACHES.items():
        base = Path(os.environ.get(variable) or user_cache() / "compiled" / name)
        folders[variable] = str(base if base.name == key else base / key)
    return folders


def job_environment(backend: str) -> dict[str, str]:
    """Return what to add to the environment of a process that will use this backend."""
    rocm = find_rocm() if backend == "rocm" else None
    caches = cache_environment(rocm)
    if backend == "rocm":
        _link_prebuilt_aiter(Path(caches["AITER_JIT_DIR"]))
    return caches | (rocm.environment() if rocm else {})


def _link_prebuilt_aiter(cache: Path) -> None:
    """Link the kernels that came with AITER into its cache. It looks nowhere else, and would build them all again.

    AITER deletes a module before it rebuilds it, so it never writes through such a link.
    """
    spec = importlib.util.find_spec("aiter")
    packaged = [Path(folder, "jit") for folder in (spec and spec.submodule_search_locations) or ()]
    # An image that sets AITER_JIT_DIR has its kernels there, which is the folder above the cache.
    for module in (module for folder in (cache.parent, *packaged) for module in folder.glob("*.so")):
        link = cache / module.name
        if not link.exists():
            cache.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)  # It may lead into an installation that is gone.
            with suppress(FileExistsError):  # Another job was quicker.
                link.symlink_to(module.absolute())
