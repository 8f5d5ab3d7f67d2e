"""Editing a row: pointing it at other model files, and giving it the built-in cases that it lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from parity.errors import BadInput
from parity.reference.capture import encode_suite
from parity.reference.cases.built_in import CaseChoice, built_in, built_in_names
from parity.reference.edges import edges_of
from parity.reference.model import Reference, WeightlessReference
from parity.run.rows.add import case_table, check_prompts
from parity.store.host.files import decode_text
from parity.store.records.changes import changed_keys
from parity.store.records.codec import plain
from parity.store.records.edges import Edge, unreached
from parity.store.records.row import DEFAULT_TOKENS, Backend, Pin
from parity.store.workspace.pins import make_pin, resolve
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_model_row, read_row, row_path
from parity.store.workspace.seeded import materialize_tiny
from parity.store.workspace.suites import read_suite, render_prompts


@contextmanager
def editing_row(workspace: Workspace, name: str) -> Iterator[tomlkit.TOMLDocument]:
    """Yield a row's file to be changed under the workspace's lock, with its comments and layout kept."""
    path = row_path(name)
    with workspace.locked():
        document = tomlkit.parse(decode_text(workspace.read(path), path))
        yield document
        workspace.write(path, tomlkit.dumps(document).encode())


def model_folder(workspace: Workspace, name: str) -> Path:
    """Return the folder that holds a row's pinned files, after downloading or generating them if need be."""
    pin = read_row(workspace, name).model
    weights = resolve(workspace, pin)
    if mismatch := weights.mismatch(pin):
        raise BadInput(mismatch)
    return weights.folder


def repin(workspace: Workspace, name: str, model: str | None, revision: str | None) -> list[str]:
    """Rewrite the row's [model] table and nothing else. Return the files whose hashes changed."""
    old, path = read_row(workspace, name).model, row_path(name)
    if source := model or old.repo or (old.path and str(workspace.root / old.path)):
        new = make_pin(workspace, source, revision, old.trust_remote_code)
    elif old.seeded and old.seeded.folder:
        generated = materialize_tiny(workspace.root / old.seeded.folder, old.seeded.seed)
        new = Pin(make_pin(workspace, str(generated), None, False).files, seeded=old.seeded)
    else:
        raise BadInput(f"{path} names no repository or folder. Pass --model.")
    if new != old:
        with editing_row(workspace, name) as document:
            document["model"] = plain(new)
    return sorted(changed_keys(old.files, new.files))


@dataclass(frozen=True, slots=True)
class Reach:
    """How far a row's prompts go."""

    lengths: dict[str, int]
    """By case, the most tokens that a judged position attends to."""
    edges: list[Edge]
    missing: list[str]
    """The built-in cases that fit the model and that the row lacks."""

    def cases_across(self, edge: Edge) -> list[str]:
        return [case for case, length in self.lengths.items() if not unreached([edge], [length])]


def reach_of(workspace: Workspace, name: str, max_length: int | None, weights: Path | None) -> Reach:
    """Compare a row's prompts with its model's config. This loads no weights."""
    row = read_model_row(workspace, name)
    lengths: dict[str, int] = {}
    with WeightlessReference(workspace, row.model, weights) as reference:
        for each in encode_suite(reference, row, read_suite(workspace, row)):
            lengths[each.case] = max(lengths.get(each.case, 0), len(each.prompt_ids) + each.tokens - 1)
        missing = [case for case in built_in_names(reference, max_length) if case not in row.cases]
        return Reach(lengths, edges_of(reference.checkpoint.config), missing)


def adopt_cases(
    workspace: Workspace, name: str, choice: CaseChoice, weights: Path | None, backend: Backend
) -> list[str]:
    """Add built-in cases after a row's own, and return their names. Its oracle must then be proposed again."""
    row = read_model_row(workspace, name)
    if present := [case for case in choice.only if case in row.cases]:
        raise BadInput(f"{name} already has a case named {present[0]}, so nothing was written.")
    with Reference(workspace, row.model, weights, backend) as reference:
        wanted = choice.only or [each for each in built_in_names(reference, choice.max_length) if each not in row.cases]
        if not wanted:
            return []
        cases = built_in(reference, DEFAULT_TOKENS, CaseChoice(wanted, choice.max_length))
    with editing_row(workspace, name) as document:
        check_prompts(workspace, name, cases)
        for case, table in case_table(name, cases).items():
            workspace.write(table.prompts, render_prompts(cases[case][1]))
            document["cases"][case] = {"prompts": table.prompts, "tokens": table.tokens}
    return list(cases)
