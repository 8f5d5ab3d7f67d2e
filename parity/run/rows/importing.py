"""Making a row of one of vllm.cpp's golden folders. It needs no weights and no network."""

import io
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import get_args

import numpy as np
from msgspec.structs import replace

from parity.engines.file import PADDING, parse_dump, parse_i32, parse_npy, without_padding
from parity.errors import BadInput
from parity.judge.sanity import badly_ended, end_of, malformed
from parity.run.rows.add import case_table, check_free, write_row
from parity.run.rows.init import template
from parity.store.host.console import note
from parity.store.host.files import read_bytes
from parity.store.host.machine import slug
from parity.store.records.codec import FORMAT, check_name, digest, plain
from parity.store.records.golden import Expected, Golden, ImportedGaps
from parity.store.records.oracle import Ints
from parity.store.records.row import Backend, Pin, Prompt, Row, Target
from parity.store.records.target_table import make_target
from parity.store.records.trace import Output
from parity.store.workspace.goldens import anchor_path, oracle_path, pin_digest
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import parse_row
from parity.store.workspace.suites import USER_CASE, with_tokens

Rows = list[list[int]]

ORACLE = "greedy_ids.npy"
_REPEATS = "greedy_dist.npy"
_PROMPT = re.compile(r"p(0|[1-9]\d*)_prompt\.i32", re.ASCII)
_DUMP = re.compile(r"our_ids(.*)\.(npy|i32)")


@dataclass(frozen=True, slots=True)
class Dump:
    """One `our_ids` file."""

    name: str
    lane: str
    """Such as "metal". The default lane has no name."""
    path: Path
    ids: Rows
    readable: bool
    """Whether the file engine reads these IDs from the file as it is."""
    gaps: Rows | None
    """In millinats, for the tokens in `ids`."""


@dataclass(frozen=True, slots=True)
class GoldenFolder:
    prompts: Rows
    outputs: Rows
    tokens: int
    """How many were asked for."""
    eos_ids: list[int]
    repeats: int
    unstable: list[int]
    """The prompts on which vLLM's own repeats disagree."""
    dumps: list[Dump]


def read_folder(folder: Path, eos_ids: Collection[int]) -> GoldenFolder:
    """Read a golden folder. It names no end token, so without `eos_ids` that is taken from outputs that end early."""
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder.")
    if not (folder / ORACLE).is_file():
        inner = sorted(path.parent.name for path in folder.glob(f"*/{ORACLE}"))
        hint = f" Name one of the folders in it, such as {inner[0]}." if inner else ""
        raise BadInput(f"{folder} has no {ORACLE}, so it is no golden folder of vllm.cpp.{hint}")
    padded = _array(folder / ORACLE)
    if padded.ndim != 2 or not padded.size:
        raise BadInput(f"{folder / ORACLE} has shape {list(padded.shape)}, not [prompts, tokens].")
    count, tokens = padded.shape
    prompts = _prompts(folder, count)
    if (folder / _REPEATS).is_file():
        runs = _runs(folder / _REPEATS, padded.shape)
        outputs = [_as_in_runs(row, own, folder) for row, own in zip(padded.tolist(), runs, strict=True)]
    else:
        outputs = [_cut_at_end(_checked(row, folder / ORACLE), eos_ids) for row in padded.tolist()]
        runs = [[output] for output in outputs]
        if any(output[-1] == 0 and 0 not in eos_ids for output in outputs):
            note(f"warning: without {_REPEATS}, trailing zeros count as tokens. If they are padding, pass --eos ID.")
    ends = _end_tokens(outputs, tokens, eos_ids)
    unstable = [index for index, own in enumerate(runs) if any(run != outputs[index] for run in own)]
    return GoldenFolder(prompts, outputs, tokens, ends, len(runs[0]), unstable, _dumps(folder, outputs, tokens, ends))


def _array(path: Path) -> Ints:
    return parse_npy(read_bytes(path), str(path))


def _checked(row: list[int], path: Path) -> list[int]:
    """Return a row of IDs without its padding of -1, refusing one that is empty or holds a bad ID."""
    if not (row := without_padding(row)):
        raise BadInput(f"{path} holds an empty sequence.")
    if bad := [token for token in row if not 0 <= token < 2**31]:
        raise BadInput(f"{path} holds {bad[0]}, which is no token ID.")
    return row


def _prompts(folder: Path, count: int) -> Rows:
    matches = (_PROMPT.fullmatch(path.name) for path in folder.iterdir())
    numbers = {int(match[1]) for match in matches if match}
    if odd := sorted(numbers ^ set(range(count))):
        problem = "lacks" if odd[0] < count else "also has"
        raise BadInput(f"{ORACLE} has {count} outputs, but {folder} {problem} p{odd[0]}_prompt.i32.")
    paths = (folder / f"p{number}_prompt.i32" for number in range(count))
    return [_checked(parse_i32(read_bytes(path), str(path)).tolist(), path) for path in paths]


def _runs(path: Path, shape: tuple[int, ...]) -> list[Rows]:
    """Return, for each prompt, the output of each repeat."""
    array = _array(path)
    if array.ndim != 3 or array.shape[:2] != shape or not array.size:
        raise BadInput(
            f"{path} has shape {list(array.shape)}, not [{shape[0]}, {shape[1]}, repeats] as {ORACLE} needs."
        )
    return [[_checked(run, path) for run in runs] for runs in np.swapaxes(array, 1, 2).tolist()]


def _as_in_runs(padded: list[int], runs: Rows, folder: Path) -> list[int]:
    """Return an output without its padding. That is 0, also a token, so the length comes from the repeats."""
    for run in runs:
        if padded[: len(run)] == run and set(padded[len(run) :]) <= {0, PADDING}:
            return run
    if padded[-1] != 0:
        return _checked(padded, folder / ORACLE)
    raise BadInput(f"{folder}: an output in {ORACLE} ends in zeros and is not in {_REPEATS}, so its length is unknown.")


def _cut_at_end(row: list[int], eos_ids: Collection[int]) -> list[int]:
    """Drop what follows an end token, if that is all zeros. Anything else is the engine's own output."""
    end = end_of(row, eos_ids) or len(row)
    return row if any(row[end:]) else row[:end]


def _end_tokens(outputs: Rows, tokens: int, given: Collection[int]) -> list[int]:
    inner = {token for output in outputs for token in output[:-1]}
    if wrong := sorted(inner & set(given)):
        raise BadInput(f"ID {wrong[0]} cannot be an end token: vLLM's output in {ORACLE} goes on after it.")
    return sorted({*given} | {output[-1] for output in outputs if len(output) < tokens} - inner)


def _dumps(folder: Path, outputs: Rows, tokens: int, eos_ids: list[int]) -> list[Dump]:
    dumps: dict[str, Dump] = {}
    # An .npy file is the committed anchor, and comes before the raw dump that it was made from.
    for path in sorted(folder.iterdir(), key=lambda path: (path.suffix != ".npy", path.name)):
        if not (found := _DUMP.fullmatch(path.name)) or not path.is_file():
            continue
        rows = parse_dump(read_bytes(path), str(path), len(outputs))
        if len(rows) != len(outputs):
            raise BadInput(f"{path} has {len(rows)} outputs, and {ORACLE} has {len(outputs)}.")
        ids = [_unpadded(row, output, tokens, eos_ids) for row, output in zip(rows, outputs, strict=True)]
        if path.stem in dumps and dumps[path.stem].ids == ids:
            continue
        name = path.name if path.stem in dumps else path.stem
        # The gaps are written together with the .npy file. A raw dump may be newer than both.
        gaps = _gaps(folder / f"neartie_gap_mnats{found[1]}.npy", ids) if path.suffix == ".npy" else None
        dumps[name] = Dump(name, found[1].lstrip("_"), path, ids, ids == rows, gaps)
    return list(dumps.values())


def _unpadded(row: list[int], output: list[int], tokens: int, eos_ids: list[int]) -> list[int]:
    padded_alike = row == output + [0] * (tokens - len(output))
    return output if padded_alike else _cut_at_end(row, eos_ids)


def _gaps(path: Path, ids: Rows) -> Rows | None:
    if not path.is_file():
        return None
    array = _array(path)
    if array.ndim != 2 or len(array) != len(ids) or array.shape[1] < max(map(len, ids)):
        raise BadInput(f"{path} has shape {list(array.shape)}, which does not fit the IDs that it is for.")
    gaps = [line[: len(row)] for line, row in zip(array.tolist(), ids, strict=True)]
    if any(gap < 0 for line in gaps for gap in line):
        raise BadInput(f"{path} holds a negative gap.")
    return gaps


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
    suite = digest({USER_CASE: prompts})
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
