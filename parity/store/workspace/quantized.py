"""Finding a target's quantized files, and reading the golden that is bound to them."""

import re
from pathlib import Path

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun, brief
from parity.store.records.golden import Golden
from parity.store.records.oracle import Oracle
from parity.store.records.row import Pin, Target
from parity.store.workspace.goldens import quantized_path, read_floats, read_golden
from parity.store.workspace.job import JobSpec
from parity.store.workspace.oracles import unpack
from parity.store.workspace.pins import make_pin, resolve
from parity.store.workspace.root import Workspace
from parity.store.workspace.tree import Tree

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?<!\.gguf)(/(?P<file>.+\.gguf)|:(?P<tag>[\w.-]+))?")
_OLLAMA_PREFIX = re.compile(r"^(hf|huggingface)\.co/")
_NOT_THE_MODEL = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-|-(?!00001)\d{5}-of-\d{5}\.gguf")
"""Files that a repository keeps beside a model, and the later parts of a split one."""
_FIRST_SHARD = re.compile(r"(?P<stem>.+)-00001-of-(?P<count>\d{5})\.gguf")


class _NoSuchTag(BadInput):
    """The hub lists the repository, and none of its files has the type that was asked for."""


def local_path(workspace: Workspace, name: str) -> Path | None:
    """Return the file or folder that a target's `quantized` names, if it is a path on this machine."""
    return path if (path := workspace.root / Path(name).expanduser()).exists() else None


def locate(workspace: Workspace, name: str) -> Path:
    """Return the file or folder that a target's `quantized` names, downloading it if it is on the hub."""
    if path := local_path(workspace, name):
        return path
    hub = _HUB_NAME.fullmatch(_OLLAMA_PREFIX.sub("", name))
    if not hub or local_path(workspace, name.partition("/")[0]):
        raise CannotRun(f"the quantized weights {name} do not exist.")
    try:
        if hub["file"] or hub["tag"]:
            from huggingface_hub import hf_hub_download

            file = hub["file"] or _file_with_tag(hub["repo"], hub["tag"])
            first, *_ = [hf_hub_download(hub["repo"], shard) for shard in shard_names(file)]
            return Path(first)
        return resolve(workspace, make_pin(workspace, name, None, False)).paths["config.json"].parent
    except _NoSuchTag:
        raise
    except Exception as error:  # the hub's errors share no base class across its HTTP clients
        raise CannotRun(
            f"the quantized weights {name} are no path here, and the hub does not give them ({brief(error)}). "
            "For a GGUF file on the hub, write OWNER/REPO:TYPE or OWNER/REPO/FILE.gguf."
        ) from None


def _file_with_tag(repo: str, tag: str) -> str:
    """Return the file that llama.cpp's `-hf` takes: the first whose path has the tag as a word, in any case."""
    from huggingface_hub import constants, list_repo_files, snapshot_download

    if constants.HF_HUB_OFFLINE:
        snapshot = Path(snapshot_download(repo, allow_patterns="*.gguf"))
        names = sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf"))
    else:
        names = list_repo_files(repo)
    models = [name for name in names if name.endswith(".gguf") and not _NOT_THE_MODEL.search(Path(name).name)]
    for name in models:
        if re.search(rf"(^|[-./]){re.escape(tag)}[-.]", name, re.IGNORECASE):
            return name
    raise _NoSuchTag(f"{repo} has no GGUF file of the type {tag}. It has {', '.join(models) or 'none at all'}.")


def shard_names(name: str) -> list[str]:
    """Return the names of all the parts of a GGUF file, given that of its first part."""
    if not (first := _FIRST_SHARD.fullmatch(name)):
        return [name]
    return [f"{first['stem']}-{number:05}-of-{first['count']}.gguf" for number in range(1, int(first["count"]) + 1)]


def hashes_of(workspace: Workspace, path: Path, *, trust_remote_code: bool = False) -> dict[str, str]:
    """Return the SHA-256 of each file that makes up a quantized model, by its name."""
    if path.is_dir():
        if not (path / "config.json").exists():
            raise BadInput(f"{path} has no config.json. For a GGUF model, `quantized` must name the file itself.")
        return make_pin(workspace, str(path), None, trust_remote_code).files
    files = {name: path.with_name(name) for name in shard_names(path.name)}
    if missing := [name for name, file in files.items() if not file.is_file()]:
        raise BadInput(f"{path} is the first part of a model whose part {missing[0]} is missing.")
    return {name: workspace.hashes.sha256(file) for name, file in files.items()}


def files_have_changed(job: JobSpec) -> bool:
    """Return whether a target's quantized files are on this machine, and are not those of its golden."""
    workspace, golden = job.engine_workspace, quantized_path(job.row_name, job.target_name)
    tree, path = job.goldens_from or job.workspace, local_path(workspace, job.target.quantized or "")
    if not (job.target.quantized and path and tree.has(golden)):
        return False
    try:
        made_for = read_golden(tree, golden).quantization
        files = hashes_of(workspace, path, trust_remote_code=job.row.model.trust_remote_code)
    except BadInput:  # a part of them is missing
        return True
    return not made_for or sorted(files.values()) != sorted(made_for.files.values())  # a renamed file is the same


def as_loaded(workspace: Workspace, pin: Pin, target: Target, files: dict[str, str]) -> tuple[Pin, Target]:
    """Return the pin and the target as the engine sees them, so that it is held to the quantized files."""
    if not (target.quantized and files):
        return pin, target
    if "config.json" not in files:
        first = min(files)  # a server names only the first part of a split file
        return pin, replace(target, artifacts={first: files[first]} | target.artifacts)
    if local_path(workspace, target.quantized) or not _HUB_NAME.fullmatch(target.quantized):
        return Pin(files, path=target.quantized, trust_remote_code=pin.trust_remote_code), target
    return Pin(files, repo=target.quantized, trust_remote_code=pin.trust_remote_code), target


def read_quantized(tree: Tree, row_name: str, target_name: str, target: Target, oracle: Golden) -> Oracle | None:
    """Return a quantized target's golden, or None if it has none yet. Refuse one that was made for other inputs."""
    if not tree.has(path := quantized_path(row_name, target_name)):
        return None
    golden = read_golden(tree, path)
    if not (made_for := golden.quantization):
        raise BadInput(f"corrupt golden: {path} names no quantized weights. Restore it from git.")
    unchanged = {
        "the row's pin": golden.pin == oracle.pin,
        "the row's prompts": golden.suite == oracle.suite,
        "the target's `dtype`": made_for.dtype == target.dtype,
        "the target's `kv_cache`": made_for.kv_cache == target.kv_cache,
        "the target's `quantize_on_load`": made_for.on_load == target.quantize_on_load,
        "the target's `quantized`": bool(made_for.files) == bool(target.quantized),
    }
    if changed := [what for what, same in unchanged.items() if not same]:
        raise BadInput(f"{changed[0]} changed after {path} was made. {how_to_replace(path)}")
    if [each.prompt_ids for each in golden.prompts] != [each.prompt_ids for each in oracle.prompts]:
        raise BadInput(f"corrupt golden: {path} does not hold the oracle's prompts. Restore it from git.")
    return unpack(golden, read_floats(tree, path, golden), path)


def how_to_replace(path: str) -> str:
    return (
        f"If that is intended, delete {path} and run the target again. If that golden was committed, "
        "then have the new one reviewed: `parity revise --reason TEXT`."
    )
