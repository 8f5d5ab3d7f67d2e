"""Making a pin, and finding and checking the files that it names."""

import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from parity.errors import BadInput, CannotRun, brief
from parity.store.host.console import note, step
from parity.store.host.files import read_bytes
from parity.store.records.codec import parse_json
from parity.store.records.row import Pin
from parity.store.workspace.root import Workspace

_INDEX = "model.safetensors.index.json"
_OPTIONAL = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tekken.json",
    "tiktoken.model",
    "params.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
)
_TEMPLATES = "additional_chat_templates"
# Loaded only where there is no tokenizer.json.
_VOCABULARIES = ("vocab.json", "merges.txt", "tokenizer.model", "vocab.txt")

_HASHED_AT_ONCE = 8

Fetch = Callable[[str], Path | None]


class _Absent(CannotRun):
    """The hub answered that it does not serve this file."""


class _Gated(CannotRun):
    """The hub serves this repository only to those who have accepted its licence."""


@dataclass(frozen=True, slots=True)
class Weights:
    """A pin's files as found on this machine, with the hashes that they really have."""

    paths: dict[str, Path]
    hashes: dict[str, str]

    @property
    def folder(self) -> Path:
        return min(self.paths.values(), key=lambda path: len(path.parts)).parent.absolute()

    def mismatch(self, pin: Pin) -> str | None:
        wrong = [
            f"{name} has SHA-256 {found[:12]}, but the pin says {pin.files[name][:12]}"
            for name, found in self.hashes.items()
            if found != pin.files[name]
        ]
        return f"wrong weights: {'; '.join(wrong)}." if wrong else None


def make_pin(workspace: Workspace, model: str, revision: str | None, trust_remote_code: bool) -> Pin:
    """Pin a folder or a hub repository as it is now."""
    fetch, templates, commit = _source(model, revision)
    files = _hash(workspace, _model_files(fetch, model, trust_remote_code, templates))
    if commit:
        return Pin(files, repo=model, revision=commit, trust_remote_code=trust_remote_code)
    folder = Path(os.path.abspath(Path(model).expanduser()))  # noqa: PTH100 (a link in the workspace stays relative)
    place = folder.relative_to(workspace.root) if folder.is_relative_to(workspace.root) else folder
    return Pin(files, path=place.as_posix(), trust_remote_code=trust_remote_code)


def files_but_weights(model: str, revision: str | None) -> dict[str, Path]:
    """Return the config and the tokenizer's files of a folder or a hub repository. No weights are downloaded."""
    fetch, templates, _ = _source(model, revision)
    return {name: path for name in ("config.json", *_OPTIONAL, *_VOCABULARIES, *templates) if (path := fetch(name))}


def config_file(model: str, revision: str | None) -> Path:
    """Return the config.json of a folder or a hub repository, or say why there is none."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise _lacks(model, "config.json", is_mistrals=(folder / "params.json").is_file())
        return folder / "config.json"
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise BadInput(f"'{model}' is neither a model's folder nor a hub name such as EleutherAI/pythia-14m.")
    try:
        return _download(model, "config.json", revision)
    except _Gated:
        raise
    except CannotRun as error:
        with suppress(CannotRun):
            if isinstance(error, _Absent) and _download(model, "params.json", revision):
                raise _lacks(model, "config.json", is_mistrals=True) from None
        raise CannotRun(f"{error} Check the name and the network, or give --model a folder.") from None


def _lacks(model: str, name: str, *, is_mistrals: bool) -> BadInput:
    advice = (
        " It is in Mistral's own format, which transformers does not load. Use the model's repository in "
        "transformers' format, or convert it with transformers' convert_mistral_weights_to_hf.py."
    )
    return BadInput(f"{model} has no {name}.{advice if is_mistrals else ''}")


def _source(model: str, revision: str | None) -> tuple[Fetch, list[str], str | None]:
    """Return how to get a model's files, the names of its further chat templates, and its commit on the hub."""
    folder = config_file(model, revision).parent
    if Path(model).expanduser().is_dir():
        templates = [path.relative_to(folder).as_posix() for path in folder.glob(f"{_TEMPLATES}/*.jinja")]
        return lambda name: path if (path := folder / name).is_file() else None, templates, None
    commit = folder.name

    def fetch(name: str) -> Path | None:
        try:
            return _download(model, name, commit)
        except _Absent:
            return None
        except _Gated:
            if name == "model.safetensors" and fetch(_INDEX):
                return None
            raise
        except CannotRun as error:
            # To take it for absent would pin the model without, say, its end tokens.
            raise CannotRun(f"{error} Try again, or set HF_HUB_OFFLINE=1 to pin what is already cached.") from None

    return fetch, _hub_templates(model, folder), commit


def _hub_templates(repo: str, snapshot: Path) -> list[str]:
    """Return the names of a repository's further chat templates. Only a listing can tell them."""
    from huggingface_hub import HfApi, constants

    names = [path.relative_to(snapshot).as_posix() for path in snapshot.glob(f"{_TEMPLATES}/*")]
    try:
        if not constants.HF_HUB_OFFLINE:
            names = [entry.path for entry in HfApi().list_repo_tree(repo, _TEMPLATES, revision=snapshot.name)]
    except Exception as error:  # the hub's errors share no base class across its HTTP clients
        if _status(error) != 404:
            note(f"warning: the hub does not list {repo}, so of {_TEMPLATES}/ only cached files are pinned.")
    return [name for name in names if name.endswith(".jinja")]


def _model_files(fetch: Fetch, model: str, trust_remote_code: bool, templates: list[str]) -> dict[str, Path]:
    """Return the files that make up a model. Each is asked for by name, since a mirror may list none."""

    def present(names: Iterable[str]) -> dict[str, Path]:
        return {name: path for name in names if (path := fetch(name))}

    def required(names: Iterable[str]) -> dict[str, Path]:
        wanted = sorted(set(names))
        paths = present(wanted)
        if missing := [name for name in wanted if name not in paths]:
            raise BadInput(f"{model} has no {missing[0]}.")
        return paths

    found = required(["config.json", *templates]) | present(_OPTIONAL)
    if "tokenizer.json" not in found:
        found |= present(_VOCABULARIES)
    if weights := present(["model.safetensors"]):
        found |= weights
    elif index := fetch(_INDEX):
        shards = _json_object(index).get("weight_map")
        if not isinstance(shards, dict) or not all(str(name).endswith(".safetensors") for name in shards.values()):
            raise BadInput(f"{index} has no weight_map of safetensors files.")
        found |= {_INDEX: index} | required(shards.values())
    elif "params.json" in found:
        raise _lacks(model, "model.safetensors", is_mistrals=True)
    else:
        raise BadInput(f"{model} has no model.safetensors. parity loads no pickles (.bin, .pt): convert them first.")
    if trust_remote_code:
        configs = "".join(path.read_text() for name, path in found.items() if name.endswith("config.json"))
        if re.search(r'"[\w./-]+--\w+\.\w+"', configs):
            raise BadInput(f"{model} takes its code from another repository, which cannot be pinned. Copy it in.")
        modules = {f"{name}.py" for name in re.findall(r'"(\w+)\.[A-Z]\w+"', configs)}
        while code := present(modules - found.keys()):
            found |= code
            sources = "\n".join(path.read_text() for path in code.values())
            modules = {f"{name}.py" for name in re.findall(r"from \.(?: import )?(\w+)", sources)}
    return dict(sorted(found.items()))


def _json_object(path: Path) -> dict[str, object]:
    value = parse_json(read_bytes(path), str(path))
    if not isinstance(value, dict):
        raise BadInput(f"{path} is not a JSON object.")
    return value


def _hash(workspace: Workspace, paths: dict[str, Path]) -> dict[str, str]:
    with step("hashing the model's files"), ThreadPoolExecutor(_HASHED_AT_ONCE) as pool:
        return dict(zip(paths, pool.map(workspace.hashes.sha256, paths.values()), strict=True))


def resolve(workspace: Workspace, pin: Pin, override: Path | None = None) -> Weights:
    """Find the pinned files, downloading or generating them if need be, and hash them."""
    if not pin.files:
        raise CannotRun("this row pins no weights, so only dumps and external engines can run it.")
    if override:
        folder = override
    elif pin.path:
        folder = workspace.root / Path(pin.path).expanduser()
    elif pin.seeded:
        from parity.store.workspace.seeded import materialize, materialize_tiny

        source = pin.seeded.folder
        folder = materialize_tiny(workspace.root / source, pin.seeded.seed) if source else materialize(pin.seeded)
    elif pin.repo:
        return _from_hub(workspace, pin, pin.repo)
    else:
        raise CannotRun("the pin does not say where its files are. Pass --weights DIR.")
    paths = {name: folder / name for name in pin.files}
    if missing := [name for name, path in paths.items() if not path.is_file()]:
        raise CannotRun(f"no weights: {folder} lacks {', '.join(missing)}. Pass --weights DIR with the pinned files.")
    return Weights(paths, _hash(workspace, paths))


def _from_hub(workspace: Workspace, pin: Pin, repo: str) -> Weights:
    paths = {}
    for name, wanted in pin.files.items():
        try:
            paths[name] = _cached(repo, name, pin.revision) or _download(repo, name, pin.revision)
        except CannotRun as error:
            # A mirror may know the same bytes under another revision. The hash decides.
            try:
                paths[name] = _download(repo, name, None)
            except CannotRun:
                paths.pop(name, None)
            if name not in paths or workspace.hashes.sha256(paths[name]) != wanted:
                raise CannotRun(
                    f"no weights: {error} Run where the hub is reachable, or pass --weights DIR with "
                    f"{', '.join(pin.files)}."
                ) from None
    return Weights(paths, _hash(workspace, paths))


def local_file(workspace: Workspace, pin: Pin, name: str, override: Path | None = None) -> Path | None:
    """Return the path of one pinned file, if it is already on this machine and has the right hash."""
    if name not in pin.files:
        return None
    place = pin.path or (pin.seeded and pin.seeded.folder)
    if folder := override or (place and workspace.root / Path(place).expanduser()):
        path: Path | None = folder / name
    else:
        path = _cached(pin.repo, name, pin.revision) if pin.repo else None
    return path if path and path.is_file() and workspace.hashes.sha256(path) == pin.files[name] else None


def _cached(repo: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(repo, name, revision=revision)
    except ValueError as error:
        raise BadInput(f"'{repo}' is not a hub name ({brief(error)}).") from None
    return Path(path) if isinstance(path, str) else None


def _download(repo: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import constants, errors, hf_hub_download

    if name.endswith(".safetensors") and not _cached(repo, name, revision):
        note(f"downloading {name} from {repo}")
    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except Exception as error:  # the hub's errors share no base class across its HTTP clients
        status = _status(error)
        # Some mirrors answer 403 for any file that they lack, so it is a refusal only where a file must exist.
        is_needed = name == "config.json" or name.endswith(".safetensors")
        if isinstance(error, errors.GatedRepoError) or status == 401 or (status == 403 and is_needed):
            other = " A private or misspelt name gives the same answer."
            if isinstance(error, errors.GatedRepoError):
                other = ""
            elif name != "config.json":
                other = " A proxy or a mirror may also refuse large files. Then download them, and give their folder."
            raise _Gated(
                f"the hub refuses {name} from {repo} (HTTP {status}). For a gated model, accept its licence at "
                f"https://huggingface.co/{repo}, and set HF_TOKEN to a token of that account.{other}"
            ) from None
        why = f"HTTP {status}" if status else "offline mode" if constants.HF_HUB_OFFLINE else "no answer from the hub"
        kind = _Absent if status in (403, 404) or constants.HF_HUB_OFFLINE else CannotRun
        raise kind(f"cannot download {name} from {repo} ({why}).") from None


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)
