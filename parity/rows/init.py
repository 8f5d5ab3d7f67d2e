"""`parity init`: a workspace, and the CI jobs and hook that guard it."""

import json
import shlex
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from parity import __version__
from parity.host.files import write_atomic
from parity.host.git import Repository
from parity.rows.scaffold import scaffold, template
from parity.workspace.root import Workspace

_WORKFLOWS = ("parity.yml", "parity-nightly.yml")


@dataclass(frozen=True, slots=True)
class Initialized:
    written: list[str]
    notes: list[str] = field(default_factory=list)


def initialize(folder: Path, *, github: bool, hook: bool) -> Initialized:
    workspace = Workspace(folder.resolve())
    repository = workspace.need_repository("the hook") if hook else workspace.repository
    done = Initialized(scaffold(workspace))
    if github:
        _write_workflows(repository or Repository(workspace.root, ""), done)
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
    requirement = _requirement()
    for name in _WORKFLOWS:
        if (repository.top / (path := f".github/workflows/{name}")).exists():
            done.notes.append(f"kept {path}, which exists. Delete it to get a new one.")
            continue
        text = render_workflow(name, repository.prefix, requirement or "")
        write_atomic(repository.top / path, text.encode())
        done.written.append(path)
        if not requirement:
            done.notes.append(f"set PARITY_REQUIREMENT in {path} to where CI can install parity {__version__} from")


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
