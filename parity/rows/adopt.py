"""Which of its model's edges a row reaches, and giving it the built-in cases that it lacks."""

from dataclasses import dataclass
from pathlib import Path

import tomlkit

from parity.errors import BadInput
from parity.host.files import decode_text
from parity.reference.capture import encode_suite
from parity.reference.edges import edges_of
from parity.reference.model import Reference, WeightlessReference
from parity.rows.add import case_table, check_prompts
from parity.rows.cases import CaseChoice, built_in, built_in_names
from parity.schema.edges import Edge, unreached
from parity.schema.row import DEFAULT_TOKENS, Backend, Row
from parity.workspace.root import Workspace
from parity.workspace.row_kind import kind_of
from parity.workspace.rows import read_row, row_path
from parity.workspace.suites import read_suite, render_prompts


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
    row = _model_row(workspace, name)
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
    row = _model_row(workspace, name)
    if present := [case for case in choice.only if case in row.cases]:
        raise BadInput(f"{name} already has a case named {present[0]}, so nothing was written.")
    with Reference(workspace, row.model, weights, backend) as reference:
        wanted = choice.only or [each for each in built_in_names(reference, choice.max_length) if each not in row.cases]
        if not wanted:
            return []
        cases = built_in(reference, DEFAULT_TOKENS, CaseChoice(wanted, choice.max_length))
    with workspace.locked():
        check_prompts(workspace, name, cases)
        document = tomlkit.parse(decode_text(workspace.read(path := row_path(name)), path))
        for case, table in case_table(name, cases).items():
            workspace.write(table.prompts, render_prompts(cases[case][1]))
            document["cases"][case] = {"prompts": table.prompts, "tokens": table.tokens}
        workspace.write(path, tomlkit.dumps(document).encode())
    return list(cases)


def _model_row(workspace: Workspace, name: str) -> Row:
    row = read_row(workspace, name)
    if not kind_of(row).has_goldens:
        raise BadInput("only a model row has prompts. A kernel row's cases are in its contract.")
    return row
