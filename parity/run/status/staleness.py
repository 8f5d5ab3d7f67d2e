"""Whether a pass still speaks for the goldens, the sources and the programs that are here now."""

from collections.abc import Iterator
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path

from parity.engines.code import code_digest, named_files, plugin_file, program_files
from parity.errors import BadInput
from parity.store.host.sdk import installed_version
from parity.store.ledger import receipts
from parity.store.ledger.index import ReceiptSummary
from parity.store.records.receipt import Identity
from parity.store.records.row import Pin, Target
from parity.store.workspace.images import pinned_image, ran_outside_image, read_runtimes
from parity.store.workspace.items import Items, changed_kinds, inputs_of
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import kind_of
from parity.store.workspace.source import SourceTree, dump_hash

_LIBRARIES = ("torch", "transformers", "triton")


class Staleness:
    """Compares runs with the workspace as it is now. Each file is read once, however many runs rest on it."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._hash = cache(lambda path: workspace.hashes.sha256(path) if path.is_file() else None)
        self._program_files = cache(program_files)
        self._code_digest = cache(partial(code_digest, workspace))
        self._plugin_file = cache(plugin_file)
        self._runtimes = cache(read_runtimes)
        self._version = cache(lambda name: (installed_version(name) or "").partition("+")[0])

    @cached_property
    def _sources(self) -> SourceTree:
        return SourceTree(self._workspace)

    @cached_property
    def _ingested(self) -> set[str]:
        return receipts.ingested(self._workspace)

    def changes(self, job: JobSpec, items: Items, run: ReceiptSummary) -> list[str]:
        """Return the kinds of thing that differ from what the run tested, such as `oracle`, `sources` or `engine`."""
        changed = changed_kinds(run.inputs, inputs_of(items, run.row, run.target, run.platform))
        origin = receipts.origin(self._workspace, run.id) if run.id in self._ingested else "here"
        if origin == "unjudged" and not changed:
            changed.append("goldens or reference (ingest its receipt again)")
        if run.lacks_shapes:
            changed.append("kernel gate (this run checked only the listed cases)")
        if ran_outside_image(pinned_image(job, self._runtimes), run.identity):
            changed.append("runtime")
        changed += self._changed_software(job, run.identity, ran_here=origin == "here")
        if (job.target.sources or kind_of(job.row).rests_on_repository) and self._sources_differ(job.target, run):
            changed.append("sources")
        return list(dict.fromkeys(changed))

    def edited_files(self, target: Target, run: ReceiptSummary) -> list[str]:
        """Return the uncommitted source files that are newer than the run."""
        try:
            return self._sources.edited_since(datetime.fromisoformat(run.created).timestamp(), target.sources)
        except BadInput:
            return []

    def _sources_differ(self, target: Target, run: ReceiptSummary) -> bool:
        try:
            now = self._sources.describe(target.sources)
        except BadInput:  # the files that `sources` names are gone
            return True
        return now is not None and now.tree != run.tree

    def _changed_software(self, job: JobSpec, ran: Identity, *, ran_here: bool) -> Iterator[str]:
        """Another machine has programs and libraries of its own, so its runs are held only to the shared files."""
        target, root = job.target, self._workspace.root
        yield from kind_of(job.row).changed_files(job, ran)
        dump = root / target.dump if target.dump and ran.dump else None
        if dump and (ran_here or dump.exists()) and dump_hash(dump) != ran.dump:
            yield "dump"
        if not ran_here:
            return
        in_image = "container" in ran.runtime
        if self._program_differs(target, ran, in_image):
            yield "engine"
        if self._weights_differ(job.row.model, target, ran):
            yield "weights"
        if not (target.program or target.url or in_image):
            used = {name: str(ran.runtime[name]).partition("+")[0] for name in _LIBRARIES if name in ran.runtime}
            yield from (name for name, version in used.items() if self._version(name) != version)

    def _program_differs(self, target: Target, ran: Identity, in_image: bool) -> bool:
        root = self._workspace.root
        if not in_image and any(self._code_digest(name) != digest for name, digest in ran.code.items()):
            return True
        if argv := target.program:
            files = self._program_files(root, tuple(argv), target.env.get("PATH"))
            if not in_image:
                return {name: self._hash(path) for name, path in files.items()} != ran.executables
            own = {name: path for name, path in files.items() if path.is_relative_to(root)}
            gone = "/" in argv[0] and not Path(argv[0]).is_absolute() and not (root / argv[0]).exists()
            return gone or any(self._hash(path) != ran.executables.get(name) for name, path in own.items())
        if (recorded := ran.executables.get(f"{target.engine} plug-in")) and not in_image:
            path = self._plugin_file(target.engine)
            return not path or self._hash(path) != recorded
        return False

    def _weights_differ(self, pin: Pin, target: Target, ran: Identity) -> bool:
        """Only files that the row names by path are looked at. A download that was cleared away changes no verdict."""
        root, paths = self._workspace.root, {}
        if pin.path and (target.engine == "transformers" or "{weights}" in " ".join(target.program or ())):
            paths = {name: root / Path(pin.path).expanduser() / name for name in pin.files}
        paths |= {path.name: path for path in named_files(root, target.program or ())}
        return any(
            self._hash(path) not in (None, ran.artifacts[name]) for name, path in paths.items() if name in ran.artifacts
        )
