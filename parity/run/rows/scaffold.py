"""Making a workspace, with the git settings that keep its files committed and whole."""

from importlib.resources import files

from parity.store.host import process
from parity.store.host.files import read_bytes
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import row_names
from parity.store.workspace.signers import POLICY, SIGNERS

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


def template(name: str) -> str:
    return (files("parity.run.rows") / "templates" / name).read_text(encoding="utf-8")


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
    from string import Template

    path = f"specs/{name}.md"
    if not workspace.has(path):
        table = "\n".join(f"| `{case}` | {count} | {tokens} |" for case, (count, tokens) in cases.items())
        text = Template(template("spec.md")).substitute(
            name=name, owner=owner or "nobody yet", model=model, cases=table
        )
        workspace.write(path, text.encode())
