"""Checking a model object or a decode function against a row, from Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from parity.cli.report.result import ResultView
from parity.engines.base import Engine
from parity.errors import BadInput
from parity.reference.hf.in_process import Decode, FunctionEngine, ModelEngine, backend_of
from parity.run.measure import LoadedTarget, measure
from parity.run.pipeline import make_receipt
from parity.store.host.console import printable
from parity.store.ledger import receipts
from parity.store.records.codec import convert
from parity.store.records.job import RunOptions
from parity.store.records.judgement import PromptResult, Verdict
from parity.store.records.receipt import Receipt
from parity.store.records.row import Row, Target
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_model_row, target_of

_TARGET = "python"
_GATE_FIELDS = (
    *("backend", "dtype", "quantized", "quantize_on_load", "kv_cache", "attention_sums"),
    *("gate", "limits", "cases", "platform", "batch_size", "reprompts"),
)


@dataclass(frozen=True, slots=True, repr=False)
class Checked:
    """The result of `check`. It is true only for a pass, so that `assert parity.check(...)` works."""

    id: str
    """The receipt's ID, for `parity show` and `parity compare`."""
    receipt: Receipt

    @property
    def verdict(self) -> Verdict:
        return self.receipt.verdict

    @property
    def prompts(self) -> list[PromptResult]:
        return self.receipt.judgement.prompts

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        return printable("\n".join(ResultView(self.receipt).lines("verbose")))


def check(
    row: str,
    model: Any = None,
    *,
    decode: Decode | None = None,
    dtype: str | None = None,
    target: str | None = None,
    cases: Sequence[str] = (),
    repeat: int = 1,
    workspace: str | PathLike[str] | None = None,
) -> Checked:
    """Judge a transformers `model`, or `decode(prompt_ids, max_new_tokens)`, against a row's golden.

    `decode` gives the new IDs, or `{"ids": ..., "logprobs": ...}` as in the command engine's protocol. `dtype` selects
    the gate, and defaults to the model's own or to float32. `target` borrows that target's gate and anchor instead.
    The object is none of the row's targets, so the result changes no status and opens no finding.
    """
    if (model is None) == (decode is None) or repeat < 1:
        raise BadInput("give check() either a model or decode=FUNCTION, and a repeat of at least 1.")
    if model is not None and not all(hasattr(model, name) for name in ("config", "device", "dtype", "forward")):
        raise BadInput(f"a {type(model).__name__} is no transformers model. Pass a function as decode=FUNCTION.")
    here = Workspace.find(Path(workspace) if workspace else None)
    definition = read_model_row(here, row)
    name = target or next(name for name in (_TARGET, f"{_TARGET}.check") if name not in definition.targets)
    alone = replace(definition, targets={name: _target(definition, row, target, model, dtype)})
    job = JobSpec(here, row, alone, name, RunOptions(["parity.check", row], cases=list(cases), repeat=repeat))
    loaded = LoadedTarget.load(job)
    engine: Engine = FunctionEngine(loaded.engine_job(), decode) if decode else ModelEngine(loaded.engine_job(), model)
    receipts.store(here, stored := receipts.to_stored(make_receipt(job, lambda _: measure(loaded, engine))), aside=True)
    return Checked(stored.id, stored.receipt)


def _target(row: Row, row_name: str, borrowed: str | None, model: Any, dtype: str | None) -> Target:
    fields: dict[str, Any] = {"engine": _TARGET, "backend": "cpu", "dtype": "float32"}
    if borrowed:
        fields |= {name: getattr(target_of(row, row_name, borrowed), name) for name in _GATE_FIELDS}
    elif model is not None:
        fields |= {"backend": backend_of(model), "dtype": str(model.dtype).removeprefix("torch.")}
    if dtype:
        fields["dtype"] = str(dtype).removeprefix("torch.")
    return convert(fields, Target, "check()")
