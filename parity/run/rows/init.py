"""`parity init`: a workspace with its git settings, and the CI jobs, code owners and hook that guard it."""

import base64
import codecs
import hashlib
import io
import json
import os
import re
import shlex
import zipfile
from dataclasses import dataclass, field
from importlib import metadata, resources
from pathlib import Path
from string import Template
from urllib.parse import urlsplit

from parity import __version__
from parity.errors import BadInput
from parity.store.host import process
from parity.store.host.files import read_bytes, write_atomic
from parity.store.host.git import Repository
from parity.store.host.python import PACKAGE
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import row_names
from parity.store.workspace.signers import POLICY, SIGNERS, read_signers

_PLAIN = "-filter !diff !merge"
# Nearer files win over the repository's own rules, which often send weights to LFS or ignore them.
_SETTINGS = {
    "models/.gitattributes": f"/*.toml {_PLAIN} text=auto\n/.gitattributes {_PLAIN}\n",
    "goldens/.gitattributes": f"* {_PLAIN} text=auto\n*.safetensors -diff -merge -text\n",
    "goldens/.gitignore": "!*\n.*.partial\n",
    "specs/.gitattributes": f"* {_PLAIN} text=auto\n",
    "specs/.gitignore": "!*/\n!*.json\n!*.jsonl\n!*.toml\n!*.txt\n__pycache__/\n.*.partial\n",
    "findings/.gitattributes": f"* {_PLAIN} text=auto\n**/receipts/* linguist-generated\n",
    "findings/.gitignore": "!*\n.*.partial\n",
}
# An ignored folder can be brought back only from outside it. A user's weights in models/ stay ignored.
_UNIGNORE = {
    "models/row.toml": "!/models/\n/models/*\n!/models/*.toml\n!/models/.gitattributes\n",
    "goldens/row/oracle.json": "!/goldens/\n!/goldens/.git*\n",
    "specs/row.md": "!/specs/\n!/specs/*\n",
    "findings/id/event.json": "!/findings/\n!/findings/.git*\n",
}
_WORKFLOWS = ("parity.yml", "parity-nightly.yml")
WHEEL_NAME = f"parity-{__version__}-py3-none-any.whl"
_WHEEL = f".github/parity/{WHEEL_NAME}"
# Many repositories ignore wheels, or send them to LFS.
_WHEEL_SETTINGS = {".gitignore": b"!*\n", ".gitattributes": b"*.whl -filter -diff -merge -text\n"}
_PLACES = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS")
"""GitHub reads only the first of these that exists."""
_OWNER = re.compile(r"@[\w-]+(/[\w.-]+)?|[\w.+-]+@[\w-]+(\.[\w-]+)+", re.ASCII)
_HEADING = "# parity's guard cannot guard these files. A later line that matches one of them takes precedence."
_INFO = f"parity-{__version__}.dist-info"
_WHEEL_INFO = "Wheel-Version: 1.0\nGenerator: parity\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def template(name: str) -> str:
    return (resources.files("parity.run.rows") / "templates" / name).read_text(encoding="utf-8")


def scaffold(workspace: Workspace) -> list[str]:
    """Write the git settings that are missing, and a new workspace's policy. Return the paths written."""
    is_new = not (row_names(workspace) or any(map(workspace.has, (POLICY, SIGNERS, "goldens/.gitattributes"))))
    if is_new:
        workspace.write(POLICY, template("policy.toml").encode())
    written = [POLICY] * is_new + [path for path, rules in _SETTINGS.items() if _append(workspace, path, rules)]
    if workspace.repository:
        asked = "\n".join(_UNIGNORE).encode()
        ignored = process.run(["git", "check-ignore", "--no-index", "--stdin"], workspace.root, asked).stdout
        rules = "".join(_UNIGNORE[path] for path in ignored.decode().split())
        if rules and _append(workspace, ".gitignore", "# parity's files belong in git.\n" + rules):
            written.append(".gitignore")
    return written


def _append(workspace: Workspace, path: str, rules: str) -> bool:
    old = read_bytes(workspace.root / path) if workspace.has(path) else b""
    if rules.encode() in old.replace(b"\r\n", b"\n"):
        return False
    workspace.write(path, old + (b"\n" if old and not old.endswith(b"\n") else b"") + rules.encode())
    return True


def write_spec(workspace: Workspace, name: str, owner: str, model: str, cases: dict[str, tuple[int, int]]) -> None:
    """Write a row's spec unless it has one. `cases` holds each case's number of prompts and of tokens."""
    path = f"specs/{name}.md"
    if not workspace.has(path):
        table = "\n".join(f"| `{case}` | {count} | {tokens} |" for case, (count, tokens) in cases.items())
        facts = {"name": name, "owner": owner or "nobody yet", "model": model, "cases": table}
        workspace.write(path, Template(template("spec.md")).substitute(facts).encode())


@dataclass(frozen=True, slots=True)
class Initialized:
    written: list[str]
    notes: list[str] = field(default_factory=list)


def initialize(folder: Path, *, github: bool, hook: bool) -> Initialized:
    workspace = Workspace(folder.resolve())
    repository = workspace.need_repository("the hook") if hook else workspace.repository
    done = Initialized(scaffold(workspace))
    if github:
        place = repository or Repository(workspace.root, "")
        _write_workflows(place, done)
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
    path = top / _WHEEL
    if path.exists():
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


def code_owners(workspace: Workspace) -> list[str]:
    """Return the signers, or else git's user, as far as their names are addresses or GitHub handles."""
    signers = [signer.name for signer in read_signers(workspace) if signer.active and _OWNER.fullmatch(signer.name)]
    return list(dict.fromkeys(signers)) or list(filter(_OWNER.fullmatch, [workspace.git_user]))


def write_codeowners(top: Path, prefix: str, owners: list[str]) -> str | None:
    """Add the lines and return the file's path, or None if they are there. Without owners they are comments.

    They go first, so that they take no file away from an owner whom the repository already names.
    """
    place = next((place for place in _PLACES if (top / place).is_file()), _PLACES[0])
    old = read_bytes(top / place).removeprefix(codecs.BOM_UTF8) if (top / place).exists() else b""
    if _HEADING.encode() in old:
        return None
    paths = [".github/", *([place] if place != _PLACES[0] else []), prefix + SIGNERS, prefix + POLICY]
    patterns = ["/" + re.sub(r"([\s#*?\[\]\\])", r"\\\1", path) for path in paths]
    lines = [f"{pattern} {' '.join(owners)}" if owners else f"# {pattern} @OWNER" for pattern in patterns]
    newline = "\r\n" if b"\r\n" in old else "\n"
    write_atomic((top / place).resolve(), newline.join([_HEADING, *lines, "", *([""] if old else [])]).encode() + old)
    return place


def build_wheel() -> bytes:
    """Return the wheel. The same code gives the same bytes."""
    files = _package_files() | {f"{_INFO}/{name}": text.encode() for name, text in _metadata().items()}
    record = [f"{name},sha256={_record_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{_INFO}/RECORD"] = "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _package_files() -> dict[str, bytes]:
    # In a checkout, the shipped kernel tasks are behind a link.
    paths = sorted(Path(folder, name) for folder, _, names in os.walk(PACKAGE, followlinks=True) for name in names)
    own = (path for path in paths if path.parent.name != "__pycache__" and not path.name.startswith("."))
    return {path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes() for path in own}


def _metadata() -> dict[str, str]:
    for installed in metadata.distributions(name="parity"):
        # A build leaves an egg-info folder in a checkout, which has no METADATA.
        if (text := installed.read_text("METADATA")) and (entry_points := installed.read_text("entry_points.txt")):
            return {"METADATA": text, "entry_points.txt": entry_points, "WHEEL": _WHEEL_INFO}
    raise BadInput("this parity is not installed, so it cannot be packed for CI. Install it with pip first.")


def _record_hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
