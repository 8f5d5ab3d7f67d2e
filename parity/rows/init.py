"""`parity init`: a workspace, and the CI jobs and hook that guard it."""

import json
import shlex
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from parity.host.files import read_bytes, write_atomic
from parity.host.git import Repository
from parity.rows.codeowners import code_owners, write_codeowners
from parity.rows.scaffold import scaffold, template
from parity.rows.wheel import WHEEL_NAME, build_wheel
from parity.workspace.root import Workspace

_WORKFLOWS = ("parity.yml", "parity-nightly.yml")
_WHEEL = f".github/parity/{WHEEL_NAME}"
# Many repositories ignore wheels, or send them to LFS.
_WHEEL_SETTINGS = {".gitignore": b"!*\n", ".gitattributes": b"*.whl -filter -diff -merge -text\n"}


@dataclass(frozen=True, slots=True)
class Initialized:
    written: list[str]
    notes: list[str] = field(default_factory=list)


def initialize(folder: Path, *, github: bool, hook: bool) -> Initialized:
    workspace = Workspace(folder.resolve())
    repository = workspace.need_repository("the hook") if hook else workspace.repository
    done = Initialized(scaffold(workspace))
    if github:
        _write_workflows(place := repository or Repository(workspace.root, ""), done)
        _write_codeowners(workspace, place, done)
    if hook and repository:
        _write_hook(repository, done)
    return done


def render_workflow(name: str, prefix: str, requirement: str) -> str:
    """Fill in a workflow's template. Values are quoted as JSON, which is valid YAML whatever they hold."""
    values = {"@WORKSPACE@": prefix.removesuffix("/") or ".", "@REQUIREMENT@": requirement}
    text = template(name)
    for mark, value in values.items():
        text = text.replace(mark, json.dumps(value, ensure_ascii=False))
    return text


def _write_workflows(repository: Repository, done: Initialized) -> None:
    top, paths = repository.top, {name: f".github/workflows/{name}" for name in _WORKFLOWS}
    kept = [path for path in paths.values() if (top / path).exists()]
    done.notes.extend(f"kept {path}, which exists. Delete it to get a new one." for path in kept)
    requirement = _requirement()
    if (not requirement and len(kept) < len(paths)) or any(_WHEEL.encode() in read_bytes(top / path) for path in kept):
        _write_wheel(top, done)
    for name, path in paths.items():
        if path not in kept:
            write_atomic(top / path, render_workflow(name, repository.prefix, requirement or f"./{_WHEEL}").encode())
            done.written.append(path)


def _write_wheel(top: Path, done: Initialized) -> None:
    if (path := top / _WHEEL).exists():
        done.notes.append(f"kept {_WHEEL}, which exists. Delete it to give CI the parity that is installed here.")
        return
    write_atomic(path, build_wheel())
    for name, rules in _WHEEL_SETTINGS.items():
        write_atomic(path.with_name(name), rules)
    done.written.append(_WHEEL)
    done.notes.append("commit .github/parity/ too: CI cannot reach the folder that parity was installed from")


def _write_codeowners(workspace: Workspace, repository: Repository, done: Initialized) -> None:
    owners = code_owners(workspace)
    if not (path := write_codeowners(repository.top, repository.prefix, owners)):
        return
    done.written.append(path)
    if owners:
        done.notes.append(f"{path} names {', '.join(owners)}. Each must be a GitHub account with write access.")
    else:
        done.notes.append(f"name an owner in {path}, and uncomment its lines: no signer or git user has an address")


def _requirement() -> str | None:
    """Return where this parity was installed from, if CI can reach it. The bare name could be another package."""
    try:
        origin = json.loads(metadata.distribution("parity").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    address = urlsplit(origin.get("url", ""))
    if address.scheme != "https" or address.username:
        return None
    if vcs := origin.get("vcs_info"):
        return f"parity @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"parity @ {origin['url']}"


def _write_hook(repository: Repository, done: Initialized) -> None:
    path = repository.top / str(repository.ask("rev-parse", "--git-path", "hooks/pre-commit"))
    command = f"parity -C {shlex.quote('./' + repository.prefix)} guard --base HEAD"
    if path.exists():
        done.notes.append(f"kept the pre-commit hook that exists. Add this line to it: {command}")
        return
    write_atomic(path, template("pre-commit").replace("@GUARD@", command).encode())
    path.chmod(0o755)
    done.written.append("the pre-commit hook")
