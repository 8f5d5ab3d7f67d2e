"""Adding a row: pin the model, capture its oracle, and only then write anything."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from parity.engines.hf.reference import Reference
from parity.errors import BadInput
from parity.host.files import read_bytes
from parity.schema.codec import check_name
from parity.schema.golden import Golden
from parity.schema.row import DEFAULT_TOKENS, Backend, Case, Pin, Prompt, Row, Target
from parity.workflows.capture import capture
from parity.workflows.cases import Cases, built_in
from parity.workflows.scaffold import scaffold, write_spec
from parity.workspace.goldens import oracle_path, write_golden
from parity.workspace.oracles import pack
from parity.workspace.pins import make_pin
from parity.workspace.root import Workspace
from parity.workspace.rows import render_row, row_names, row_path
from parity.workspace.suites import parse_prompts, render_prompts, with_tokens

USER_CASE = "prompts"
DEFAULT_TARGETS = {
    backend + suffix: Target("transformers", backend, dtype)
    for suffix, dtype in (("", "float32"), ("-bf16", "bfloat16"))
    for backend in get_args(Backend)
}


@dataclass(frozen=True, slots=True)
class NewRow:
    name: str
    owner: str = ""
    prompts: Path | None = None
    tokens: int = DEFAULT_TOKENS
    backend: Backend = "cpu"
    """Where the reference runs."""


def add_model(workspace: Workspace, new: NewRow, model: str, revision: str | None, trust_remote_code: bool) -> Row:
    check_free(workspace, new.name)
    _own_prompts(new)  # a bad file is reported before a long download
    return add_pinned(workspace, new, make_pin(workspace, model, revision, trust_remote_code))


def add_pinned(workspace: Workspace, new: NewRow, pin: Pin) -> Row:
    own = _own_prompts(new)
    with Reference(workspace, pin, backend=new.backend) as reference:
        cases: Cases = {USER_CASE: (new.tokens, own)} if own else built_in(reference, new.tokens)
        row = Row(
            pin, cases=case_table(new.name, cases), targets=DEFAULT_TARGETS, owner=new.owner or workspace.git_user
        )
        suite = {case: with_tokens(prompts, tokens) for case, (tokens, prompts) in cases.items()}
        golden, floats = pack(capture(reference, row, suite, str(new.prompts) if own else None))
    write_row(workspace, new.name, row, cases, golden, floats)
    return row


def case_table(name: str, cases: Cases) -> dict[str, Case]:
    return {case: Case(f"specs/prompts/{name}/{case}.jsonl", tokens) for case, (tokens, _) in cases.items()}


def write_row(workspace: Workspace, name: str, row: Row, cases: Cases, golden: Golden, floats: bytes | None) -> None:
    """The row's own file comes last, so that it never names a file that is not there."""
    with workspace.locked():
        check_free(workspace, name)
        scaffold(workspace)
        for case, (_, prompts) in cases.items():
            workspace.write(row.cases[case].prompts, render_prompts(prompts))
        write_golden(workspace, oracle_path(name), golden, floats)
        sizes = {case: (len(prompts), tokens) for case, (tokens, prompts) in cases.items()}
        write_spec(workspace, name, row.owner, row.model.repo or row.model.path or "A model", sizes)
        workspace.write(row_path(name), render_row(row))


def check_free(workspace: Workspace, name: str) -> None:
    check_name(name, "row")
    for other in row_names(workspace):
        if other.lower() == name.lower():
            raise BadInput(f"the row '{other}' already exists, in {row_path(other)}. Choose another name.")


def _own_prompts(new: NewRow) -> list[Prompt]:
    return parse_prompts(read_bytes(new.prompts), str(new.prompts)) if new.prompts else []
