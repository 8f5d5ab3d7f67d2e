"""The protected values that differ between a commit and the working tree."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from parity.errors import BadInput
from parity.host.git import Repository
from parity.schema.golden import Golden
from parity.schema.review import Change
from parity.workspace.goldens import read_golden
from parity.workspace.items import GOLDEN_KINDS, Item, Items, split_key
from parity.workspace.protected import row_items, workspace_items
from parity.workspace.root import Workspace
from parity.workspace.rows import read_row, row_names, row_path
from parity.workspace.tree import FOLDERS, CommitTree, Tree


def tree_at(workspace: Workspace, repository: Repository, commit: str) -> CommitTree:
    """The workspace in a commit, even if it has since been moved to another folder."""
    tree = CommitTree(repository, commit)
    if row_names(tree):
        return tree
    paths = repository.fields("ls-tree", "-r", "-z", "--name-only", commit)
    rows = [match for path in paths if (match := re.fullmatch(r"(.*/|)models/[^/]+\.toml", path))]
    for prefix in dict.fromkeys(match[1] for match in rows):
        was_workspace = any(path.startswith((f"{prefix}goldens/", f"{prefix}specs/")) for path in paths)
        if was_workspace and not any((repository.top / match[0]).exists() for match in rows if match[1] == prefix):
            return CommitTree(repository, commit, prefix)
    return tree


def differing_paths(workspace: Workspace, repository: Repository, base: CommitTree) -> set[str]:
    """The files that need a closer look. git narrows them down, which keeps a large workspace quick."""
    if base.prefix != repository.prefix:
        on_disk = (path for folder in FOLDERS[1:] for path in workspace.list(folder))
        return {*base.blobs, *on_disk, *map(row_path, row_names(workspace))}
    found = repository.differing(base.commit, [repository.prefix + folder for folder in FOLDERS])
    return {path.removeprefix(repository.prefix) for path in found}


def touched_rows(workspace: Workspace, paths: Iterable[str]) -> list[str]:
    rows, specs = set(), set()
    for path in paths:
        if match := re.fullmatch(r"models/([^/.][^/]*)\.toml|goldens/([^/.][^/]*)/(?!proposed/).+", path):
            rows.add(match[1] or match[2])
        elif path.startswith("specs/"):
            specs.add(path)
    # Parsing a thousand rows takes a second, so only those that may name one of the files, perhaps escaped, are parsed.
    clues = {b"\\", b"kernel", *map(os.fsencode, specs)}
    for name in set(row_names(workspace)) - rows if specs else ():
        text = workspace.read(row_path(name))
        if b"\0" not in text and not any(clue in text for clue in clues):
            continue
        row = read_row(workspace, name)
        task = (f"specs/kernels/{row.kernel}/", "specs/kernels/tools.toml")
        if specs & {case.prompts for case in row.cases.values()} or any(path.startswith(task) for path in specs):
            rows.add(name)
    return sorted(rows)


def items_of(tree: Tree, rows: list[str], prefix: str) -> Items:
    if isinstance(tree, CommitTree):
        folders = (folder for row in rows for folder in (f"goldens/{row}", f"specs/prompts/{row}"))
        texts = (path for folder in folders for path in tree.list(folder) if not path.endswith(".safetensors"))
        tree.prefetch([*map(row_path, rows), *texts])
    items = workspace_items(tree, prefix)
    for row in rows:
        items |= row_items(tree, row)
    return items


def digest_at(items: Items, key: str) -> str | None:
    return items[key].digest if key in items else None


def is_free(key: str, old: Items) -> bool:
    """Whether adding this value needs no review."""
    kind, row, _ = split_key(key)
    if key in old or kind == "anchor":
        return False
    if kind in ("signers", "policy"):
        return "signers" not in old
    return kind in ("runtimes", "target", "oracle") or f"row:{row}" not in old


def change_of(key: str, old: Item | None, new: Item | None) -> Change:
    path = next(each.path for each in (new, old) if each)
    was, before = (old.digest, old.value) if old else (None, None)
    now, after = (new.digest, new.value) if new else (None, None)
    return Change(key, path, was, now, before, after)


def golden_at(tree: Tree, items: Items, key: str) -> Golden | None:
    if key in items and split_key(key)[0] in GOLDEN_KINDS:
        with suppress(BadInput):
            return read_golden(tree, re.sub(r"-[0-9a-f]{12}\.safetensors$", ".json", items[key].path))
    return None


def same_files(key: str, old: Items, new: Items) -> bool:
    """Whether the pin of this key's row has the same hashes on both sides."""
    pin = f"pin:{split_key(key)[1]}"
    return pin in old and pin in new and old[pin].value.get("files") == new[pin].value.get("files")


def is_refresh(old: Golden | None, new: Golden | None, same_prompts: bool) -> bool:
    """Prompt by prompt, so that adding one prompt does not excuse new IDs for the others."""
    if old is None or new is None:
        return False
    if same_prompts:
        return [(each.prompt_ids, each.ids) for each in old.prompts] != [
            (each.prompt_ids, each.ids) for each in new.prompts
        ]
    before: dict[tuple[int, ...], list[list[int]]] = {}
    for each in old.prompts:
        before.setdefault(tuple(each.prompt_ids), []).append(each.ids)
    return any(
        all(ids[: len(each.ids)] != each.ids[: len(ids)] for ids in before[tuple(each.prompt_ids)])
        for each in new.prompts
        if tuple(each.prompt_ids) in before
    )


def refreshes(key: str, old: Items, new: Items, before: Golden | None, after: Golden | None) -> bool:
    """Whether a golden's IDs changed while its prompts and the pinned files did not."""
    prompts = f"prompts:{split_key(key)[1]}/"
    lines = [[each.value["lines"] for name, each in items.items() if name.startswith(prompts)] for items in (old, new)]
    return same_files(key, old, new) and is_refresh(before, after, lines[0] == lines[1])
