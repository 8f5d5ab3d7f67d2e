"""Adding a row: pin the model, capture its oracle, and only then write anything.

A tiny model is a small copy of an architecture, with seeded weights. The workspace keeps its config, its tokenizer and
the recipe of its weights, which are never committed.
"""

import tempfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from parity.engines.transcripts.images import refuse_bad_prompts
from parity.errors import BadInput
from parity.reference.builder import OracleBuilder
from parity.reference.capture import Calibration, encode_suite
from parity.reference.cases.built_in import CaseChoice, Cases, built_in, warn_of_unreached
from parity.reference.model import Reference, WeightlessReference
from parity.run.rows.init import scaffold, write_spec
from parity.store.host.console import note, step
from parity.store.host.files import read_bytes, write_atomic
from parity.store.host.python import collector_paused
from parity.store.records.codec import check_name, parse_json
from parity.store.records.golden import Golden
from parity.store.records.row import DEFAULT_TOKENS, Backend, Case, Pin, Prompt, Row, Seeded, Suite, Target
from parity.store.workspace.goldens import oracle_path, outdated, read_floats, read_golden, write_golden
from parity.store.workspace.oracles import pack
from parity.store.workspace.pins import files_but_weights, make_pin
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import render_row, row_names, row_path
from parity.store.workspace.seeded import RECIPE, materialize_tiny, recipe_file
from parity.store.workspace.suites import USER_CASE, parse_prompts, render_prompts, with_tokens

DEFAULT_TARGETS = {
    backend + suffix: Target("transformers", backend, dtype)
    for suffix, dtype in (("", "float32"), ("-bf16", "bfloat16"))
    for backend in get_args(Backend)
}
# The files are pinned by their hashes, so git must neither convert their line ends nor ignore any of them.
_GIT_SETTINGS = {".gitattributes": b"* -text\n", ".gitignore": b"!*\n.*.partial\n"}
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"}
_OF_THE_WEIGHTS = {"params.json", "hf_quant_config.json", "quant_config.json", "quantize_config.json"}


@dataclass(frozen=True, slots=True)
class NewRow:
    name: str
    owner: str = ""
    prompts: Path | None = None
    tokens: int = DEFAULT_TOKENS
    backend: Backend = "cpu"
    """Where the reference runs."""
    accept_incomplete: bool = False
    with_oracle: bool = True
    cases: CaseChoice = CaseChoice()  # noqa: RUF009 (frozen)
    description: str = ""


def add_model(workspace: Workspace, new: NewRow, model: str, revision: str | None, trust_remote_code: bool) -> Row:
    check_new(workspace, new)
    return add_pinned(workspace, new, make_pin(workspace, model, revision, trust_remote_code))


def check_new(workspace: Workspace, new: NewRow) -> None:
    """Refuse whatever can be refused without the model, before a long download."""
    check_free(workspace, new.name)
    _check_goldens(workspace, new.name, [oracle_path(new.name)])
    if own := _own_prompts(new):
        check_prompts(workspace, new.name, {USER_CASE: (new.tokens, own)})


def add_pinned(
    workspace: Workspace, new: NewRow, pin: Pin, weights: Path | None = None, files: dict[str, bytes] | None = None
) -> Row:
    """Add a row for a pin whose files are in `weights`, if that is given. `files` are written with the row."""
    own, path = _own_prompts(new), oracle_path(new.name)
    kind = Reference if new.with_oracle else WeightlessReference
    wanted = Calibration(accept_incomplete=new.accept_incomplete)
    with OracleBuilder(kind(workspace, pin, weights, new.backend), wanted) as builder:
        reference = builder.reference
        cases: Cases = {USER_CASE: (new.tokens, own)} if own else built_in(reference, new.tokens, new.cases)
        table, owner = case_table(new.name, cases), new.owner or workspace.git_user
        row = Row(pin, cases=table, targets=DEFAULT_TARGETS, owner=owner, description=new.description)
        suite = {case: with_tokens(prompts, tokens) for case, (tokens, prompts) in cases.items()}
        check_prompts(workspace, new.name, cases)
        source = str(new.prompts) if own else None
        goldens, floats = {}, None
        if new.with_oracle:
            earlier = _earlier_oracle(workspace, path, row, suite)
            goldens[path], floats = earlier or pack(builder.from_reference(row, suite, source))
        # Without an oracle, this is also where a prompt that does not fit is refused.
        warn_of_unreached(new.name, reference, encode_suite(reference, row, suite, source))
    write_row(workspace, new.name, row, cases, goldens, floats, files)
    return row


def _earlier_oracle(workspace: Workspace, path: str, row: Row, suite: Suite) -> tuple[Golden, bytes | None] | None:
    """Return the oracle that an interrupted `add` captured for this model and these prompts. Refuse any other."""
    if not workspace.has(path):
        return None
    golden = read_golden(workspace, path)
    if golden.origin != "captured" or outdated(golden, row, suite):
        raise would_overwrite(path, "the oracle of another model or other prompts")
    floats = read_floats(workspace, path, golden)
    note(f"keeping {path}, which was captured earlier for this model and these prompts")
    return golden, floats


def case_table(name: str, cases: Cases) -> dict[str, Case]:
    return {case: Case(f"specs/prompts/{name}/{case}.jsonl", tokens) for case, (tokens, _) in cases.items()}


def write_row(
    workspace: Workspace,
    name: str,
    row: Row,
    cases: Cases,
    goldens: dict[str, Golden],
    floats: bytes | None = None,
    dumps: dict[str, bytes] | None = None,
    spec: bytes | None = None,
) -> None:
    """Write a new row with its prompts, its goldens and other files (`dumps`) by path, and its oracle's `floats`.

    Nothing is overwritten. A file that already holds the right content is kept, so an interrupted command is
    finished by running it again. The row's own file comes last, so that it never names a file that is not there.
    """
    dumps = dumps or {}
    with workspace.locked():
        check_free(workspace, name)
        check_prompts(workspace, name, cases)
        _check_goldens(workspace, name, goldens)
        for path, golden in goldens.items():
            if workspace.has(path) and read_golden(workspace, path) != golden:
                raise would_overwrite(path, "another golden")
        for path, data in dumps.items():
            if workspace.has(path) and workspace.read(path) != data:
                raise would_overwrite(path, "other IDs")
        # Only the lock's holder writes in these folders, so a half-written file is that of a killed command.
        own = {str(Path(path).parent) for path in (*goldens, *dumps, *(case.prompts for case in row.cases.values()))}
        for folder in (*own, "models", "specs", "goldens", "findings"):
            for partial in (workspace.root / folder).glob(f".{'[0-9a-f]' * 12}.partial"):
                partial.unlink()
        scaffold(workspace)
        prompt_files = {row.cases[case].prompts: render_prompts(prompts) for case, (_, prompts) in cases.items()}
        for path, data in (prompt_files | dumps).items():
            if not workspace.has(path):
                workspace.write(path, data)
        for path, golden in goldens.items():
            if not workspace.has(path):
                write_golden(workspace, path, golden, floats)
        if spec and not workspace.has(f"specs/{name}.md"):
            workspace.write(f"specs/{name}.md", spec)
        sizes = {case: (len(prompts), tokens) for case, (tokens, prompts) in cases.items()}
        model = row.model.repo or row.model.path or row.description or "A model"
        write_spec(workspace, name, row.owner, model, sizes)
        workspace.write(row_path(name), render_row(row))


def check_free(workspace: Workspace, name: str) -> None:
    check_name(name, "row")
    for other in row_names(workspace):
        if other.lower() == name.lower():
            raise BadInput(f"the row '{other}' already exists, in {row_path(other)}. Choose another name.")


def check_prompts(workspace: Workspace, name: str, cases: Cases) -> None:
    for case, table in case_table(name, cases).items():
        path = table.prompts
        if workspace.has(path) and parse_prompts(workspace.read(path), path) != cases[case][1]:
            raise would_overwrite(path, "other prompts")


def _check_goldens(workspace: Workspace, name: str, own: Collection[str]) -> None:
    """Refuse an earlier row's anchors and proposals, which the new row would otherwise take for its own."""
    for path in workspace.list(f"goldens/{name}"):
        if path.endswith(".json") and path not in own:
            raise would_overwrite(path, "a golden of an earlier row")


def would_overwrite(path: str, content: str) -> BadInput:
    return BadInput(
        f"{path} exists and holds {content}, so nothing was written. Move it away, or choose another name for the "
        "row. If the row's file in models/ was deleted by mistake, restore it from git."
    )


def _own_prompts(new: NewRow) -> list[Prompt]:
    prompts = parse_prompts(read_bytes(new.prompts), str(new.prompts)) if new.prompts else []
    refuse_bad_prompts(prompts, str(new.prompts))
    return prompts


def add_tiny(workspace: Workspace, new: NewRow, model: str, revision: str | None, seed: int) -> tuple[Row, Path]:
    """Add the row, and return it with the folder from which an engine can load its model."""
    check_new(workspace, new)
    files, description = _tiny_files(model, revision)
    place = f"specs/tiny/{new.name}"
    kept = {f"{place}/{name}": data for name, data in (_GIT_SETTINGS | files).items()}
    for path in workspace.list(place):
        if workspace.read(path) != kept.get(path):
            raise would_overwrite(path, "a file of another tiny model")
    with tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        for name, data in files.items():
            write_atomic(Path(scratch, name), data)
        folder = materialize_tiny(Path(scratch), seed)
    pin = Pin(make_pin(workspace, str(folder), None, False).files, seeded=Seeded(seed, folder=place))
    return add_pinned(workspace, replace(new, description=description), pin, folder, kept), folder


def _tiny_files(model: str, revision: str | None) -> tuple[dict[str, bytes], str]:
    """Return the files that the workspace keeps of a tiny model, and a description of that model."""
    config_alone = Path(model).expanduser()
    is_file = config_alone.is_file() or model.endswith(".json")
    paths = {"config.json": config_alone} if is_file else files_but_weights(model, revision)
    if "config.json" not in paths:
        raise BadInput(f"{model} has no config.json.")
    given: Any = parse_json(read_bytes(paths["config.json"]), model if is_file else f"{model}/config.json")
    if not isinstance(given, dict):
        raise BadInput(f"the config of {model} is not a JSON object.")
    has_tokenizer = bool(paths.keys() & _VOCABULARIES)
    with step("making the tiny model"), collector_paused():
        from parity.reference.tiny.model import config_file, design

        tiny = design(given, model, keep_vocabulary=has_tokenizer)
    note(
        f"the tiny model has {tiny.layers[1]} of the {tiny.layers[0]} layers, and {tiny.weights[1]:,} weights in place "
        f"of {tiny.weights[0]:,}{'' if has_tokenizer else '. It has no tokenizer, so its prompts are token IDs'}"
    )
    files = {name: read_bytes(path) for name, path in paths.items() if has_tokenizer and name not in _OF_THE_WEIGHTS}
    files |= {"config.json": config_file(tiny.config), RECIPE: recipe_file(tiny.recipe)}
    return files, f"A tiny {tiny.config['architectures'][0]} with synthetic, seeded weights"
