"""Watching which files the user's Python loads, so that a task's answers come only from files under review."""

import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from parity.errors import BadInput
from parity.kernels.files import is_protected, shown_path
from parity.store.host.python import PACKAGE

_SYSTEM = ("/proc", "/sys", "/etc")
"""Devices need no entry, since they are not regular files. What is in /dev/shm is the user's."""
_LIBRARIES = ("torch", "triton", "numpy")
"""These count as installed even where they are built from source and installed as editable."""
_LOADERS = ("parity.", "torch.serialization", "torch._ops", "numpy.lib.")
"""Like the standard library, these modules open a file on behalf of their caller."""


def is_installed(file: Path) -> bool:
    """Return whether a file belongs to Python, to parity or to an installed library."""
    homes = [os.__file__, *(getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)]
    folders = [PACKAGE, *(Path(home).resolve().parent for home in homes if home)]
    return bool({"site-packages", "dist-packages"} & {*file.parts}) or any(map(file.is_relative_to, folders))


class FileAccess:
    """Records the files that a candidate runs, and refuses unprotected files to the task's own code.

    It uses an audit hook, which sees every import, `importlib`, `runpy` and `open` at any time.
    """

    def __init__(self) -> None:
        self.executed: set[Path] = set()
        """The Python files that the candidate ran, including those that never entered `sys.modules`."""
        self._refusal: str | None = None
        self._written: set[Path] = set()

    def watch(self, root: Path, folder: Path, role: Path) -> None:
        """Start watching, for the rest of this process's life."""
        self._root, self._folder = root.resolve(), folder.resolve()
        self._candidate = None if role == folder / "baseline.py" else role.resolve()
        for name in ("reference.py", "checks.py", "baseline.py"):
            target = (folder / name).resolve()
            if not self._is_protected(target):
                self._refuse(self._folder / name, target)
        sys.addaudithook(self._on_audit_event)

    def check(self) -> None:
        """Raise the refusal again, in case the task's own code caught it."""
        if self._refusal:
            raise BadInput(self._refusal)

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            name = getattr(arguments[0], "co_filename", None)
        elif event in ("open", "ctypes.dlopen"):
            name = arguments[0]
        elif event == "import":
            name = arguments[1]  # It is given only for an extension module.
        else:
            return
        if not isinstance(name, str | bytes | os.PathLike) or not (caller := _caller(sys._getframe(1))):
            return
        file = Path(os.path.realpath(os.fsdecode(name)))
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._written.add(file)
        elif self._is_users_file(file) and not is_installed(caller := caller.resolve()):
            if caller != self._candidate and self._is_protected(caller):
                if not self._is_protected(file):
                    self._refuse(caller, file)
            elif event == "exec":
                self.executed.add(file)

    def _is_users_file(self, file: Path) -> bool:
        """Return whether a file is the user's own. Cached bytecode is left out, since running it names its source."""
        system = any(map(file.is_relative_to, _SYSTEM)) and not file.is_relative_to(self._root)
        generated = file in self._written or _is_cached_bytecode(file)
        return not (system or generated or is_installed(file)) and os.path.isfile(file)  # noqa: PTH113 (never raises)

    def _is_protected(self, file: Path) -> bool:
        return file.is_relative_to(self._folder) and is_protected(file.relative_to(self._folder).as_posix())

    def _refuse(self, caller: Path, file: Path) -> None:
        caller_name, name, folder = (shown_path(self._root, path) for path in (caller, file, self._folder))
        self._refusal = (
            f"{caller_name} loads {name}, which can change without review. A reference, its checks and its baseline "
            f"may use only installed libraries and the task's protected files. Put what it needs in {folder}/, "
            "under a name that does not start with 'candidate'."
        )
        self.check()


def _is_cached_bytecode(file: Path) -> bool:
    if sys.pycache_prefix:
        return file.suffix == ".pyc" and file.is_relative_to(os.path.realpath(sys.pycache_prefix))
    return file.parent.name == "__pycache__"


def _caller(frame: FrameType | None) -> Path | None:
    """Return the file of the innermost code that did more than pass a request for a file on."""
    while frame:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        standard = module.partition(".")[0] in sys.stdlib_module_names or module.startswith(_LOADERS)
        if not file.startswith("<") and not (standard and is_installed(Path(file).resolve())):
            return Path(file)
        frame = frame.f_back
    return None


FILE_ACCESS = FileAccess()
