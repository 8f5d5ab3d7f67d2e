"""Making a row of one of vllm.cpp's golden folders. It needs no weights and no network."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import get_args

import numpy as np
from msgspec.structs import replace

from parity.engines.dumps import PADDING
from parity.errors import BadInput
from parity.host.console import note
from parity.host.files import read_bytes
from parity.host.machine import slug
from parity.judge.sanity import badly_ended, malformed
from parity.rows.add import USER_CASE, case_table, check_free, write_row
from parity.rows.scaffold import template
from parity.rows.vllm_cpp import Dump, GoldenFolder, read_folder
from parity.schema.codec import FORMAT, check_name, plain
from parity.schema.golden import Expected, Golden, ImportedGaps
from parity.schema.row import Backend, Pin, Prompt, Row, Target
from parity.schema.target_table import make_target
from parity.schema.trace import Output
from parity.workspace.goldens import anchor_path, oracle_path, pin_digest
from parity.workspace.root import Workspace
from parity.workspace.rows import parse_row
from parity.workspace.suites import suite_digest, with_tokens


@dataclass(frozen=True, slots=True)
class Import:
    folder: Path
    row: str
    owner: str = ""
    anchor: bool = False
    backend: Backend = "cuda"
    """Where the dumps were made, for those whose lane does not say."""
    dtype: str = "bfloat16"
    eos_ids: list[int] = field(default_factory=list)


def import_vllm_cpp(workspace: Workspace, asked: Import) -> tuple[Row, GoldenFolder]:
    """Everything is read and checked before anything is written."""
    check_free(workspace, asked.row)
    found = read_folder(asked.folder, asked.eos_ids)
    if asked.anchor and not found.dumps:
        note(f"warning: {asked.folder} has no our_ids file, so the row gets no anchor.")
    targets: dict[str, Target] = {}
    copies: dict[str, bytes] = {}
    for dump in found.dumps:
        path, copy = _place(workspace, asked.row, dump)
        targets[check_name(dump.name, "target")] = _target(asked, dump, path)
        copies |= {path: copy} if copy else {}
    prompts = [Prompt(ids=ids, tokens=_own_limit(found, at)) for at, ids in enumerate(found.prompts)]
    cases = {USER_CASE: (found.tokens, prompts)}
    row = Row(
        Pin(),
        cases=case_table(asked.row, cases),
        targets=targets,
        owner=asked.owner or workspace.git_user,
        description=f"vLLM's greedy IDs, imported from vllm.cpp's {asked.folder.resolve().name}",
    )
    row = parse_row(plain(row), f"the row for {asked.folder}")
    oracle = _oracle(row, found, with_tokens(prompts, found.tokens))
    goldens = {oracle_path(asked.row): oracle}
    for dump in found.dumps if asked.anchor else ():
        target = targets[dump.name]
        goldens[anchor_path(asked.row, dump.name, target.platform or target.backend)] = _anchor(oracle, dump)
    write_row(workspace, asked.row, row, cases, goldens, dumps=copies, spec=_spec(asked, row, found))
    return row, found


def _spec(asked: Import, row: Row, found: GoldenFolder) -> bytes:
    facts = {"name": asked.row, "owner": row.owner or "nobody yet", "folder": asked.folder.resolve().name}
    text = Template(template("imported.md")).substitute(facts, count=len(found.prompts), tokens=found.tokens)
    return text.encode(errors="replace")


def _own_limit(found: GoldenFolder, index: int) -> int | None:
    """An output that stops early with no known end token can be asked for only by its length."""
    output = found.outputs[index]
    return len(output) if len(output) < found.tokens and output[-1] not in found.eos_ids else None


def _place(workspace: Workspace, row: str, dump: Dump) -> tuple[str, bytes | None]:
    """The target's path, and what to write there. A dump inside the workspace is judged where the engine writes it."""
    source = dump.path.parent.resolve() / dump.path.name
    if dump.readable and source.is_relative_to(workspace.root):
        return source.relative_to(workspace.root).as_posix(), None
    return f"dumps/{row}/{dump.path.name}", read_bytes(dump.path) if dump.readable else _repadded(dump)


def _repadded(dump: Dump) -> bytes:
    width = max(map(len, dump.ids))
    array, file = np.array([row + [PADDING] * (width - len(row)) for row in dump.ids], "<i4"), io.BytesIO()
    if dump.path.suffix == ".i32":
        return array.tobytes()
    np.save(file, array)
    return file.getvalue()


def _target(asked: Import, dump: Dump, path: str) -> Target:
    """A lane is a platform: an anchor made on it holds for no other."""
    backend = next((each for each in get_args(Backend) if each in dump.lane.split("_")), asked.backend)
    platform = slug(dump.lane).lstrip("_.-") if dump.lane else None
    return make_target("file", backend, asked.dtype, path=path, platform=platform or None)


def _oracle(row: Row, found: GoldenFolder, prompts: list[Prompt]) -> Golden:
    expected = [
        Expected(USER_CASE, ids, prompt.tokens or found.tokens, [(token, None) for token in output])
        for prompt, ids, output in zip(prompts, found.prompts, found.outputs, strict=True)
    ]
    made_with = {"engine": "vllm", "imported_from": "vllm.cpp", "repeats": found.repeats, "unstable": found.unstable}
    gaps = {dump.name: ImportedGaps(dump.ids, dump.gaps) for dump in found.dumps if dump.gaps}
    suite = suite_digest({USER_CASE: prompts})
    return Golden(
        FORMAT, "oracle", "imported", pin_digest(row), suite, made_with, expected, eos_ids=found.eos_ids, gaps=gaps
    )


def _anchor(oracle: Golden, dump: Dump) -> Golden:
    for index, (prompt, ids) in enumerate(zip(oracle.prompts, dump.ids, strict=True)):
        defects = [*malformed(Output.of(ids), None), *badly_ended(ids, prompt.tokens, oracle.eos_ids)]
        if defects:
            hint = " If it ends with an end token, name that with --eos ID." if defects[0][0] == "short-output" else ""
            raise BadInput(f"{dump.path} cannot be an anchor: in prompt {index}, {defects[0][1]}.{hint}")
    prompts = [
        replace(prompt, output=[(token, None) for token in ids])
        for prompt, ids in zip(oracle.prompts, dump.ids, strict=True)
    ]
    made_with = {"engine": "vllm.cpp", "imported_from": dump.path.name}
    return replace(oracle, kind="anchor", made_with=made_with, prompts=prompts, gaps={})
