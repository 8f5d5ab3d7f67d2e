"""Capturing an oracle from the reference."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from parity.engines.follow import free_run
from parity.engines.hf.reference import Reference
from parity.errors import BadInput
from parity.host.console import note
from parity.judge.limits import bounds_of
from parity.schema.codec import FORMAT
from parity.schema.golden import Golden
from parity.schema.oracle import Oracle
from parity.schema.row import Backend, Row, Suite
from parity.workflows.calibrate import calibrate
from parity.workspace.goldens import oracle_path, pin_digest, write_golden
from parity.workspace.oracles import pack
from parity.workspace.root import Workspace
from parity.workspace.rows import read_row
from parity.workspace.suites import read_suite, suite_digest


def capture(reference: Reference, row: Row, suite: Suite, source: str | None = None) -> Oracle:
    """`source` names the file that the prompts came from, where it is not yet the row's."""
    prompts = [
        reference.encode(case, prompt, f"{source or row.cases[case].prompts}, prompt {number}")
        for case, lines in suite.items()
        for number, prompt in enumerate(lines, 1)
    ]
    note(f"capturing {len(prompts)} prompts in float32")
    trace = free_run(reference, prompts, range(len(prompts)), "capturing")
    if trace.problems:
        raise BadInput(f"the reference itself fails on case {trace.problems[0].case}: {trace.problems[0].message}.")
    outputs = [trace.outputs[index] for index in trace.asked]
    top_ids = np.concatenate([output.top_ids for output in outputs])
    ran = reference.identity()
    golden = Golden(
        FORMAT,
        "oracle",
        "captured",
        pin_digest(row),
        suite_digest(suite),
        {"engine": "transformers", "dtype": "float32", "platform": ran.platform, **ran.runtime},
        [replace(prompt, output=reference.spell(output.ids)) for prompt, output in zip(prompts, outputs, strict=True)],
        reference.vocab_size,
        reference.job.eos_ids,
    )
    top_logprobs = np.concatenate([output.top_logprobs for output in outputs])
    oracle = calibrate(
        reference, Oracle(golden, top_ids, top_logprobs, reference.token_texts(set(top_ids.ravel().tolist())))
    )
    _warn_of_small_margins(oracle, reference)
    return oracle


def _warn_of_small_margins(oracle: Oracle, reference: Reference) -> None:
    bounds = bounds_of(reference.job.target, oracle)
    margins = oracle.top_logprobs[:, 0] - oracle.top_logprobs[:, 1]
    for index, span in enumerate(oracle.spans):
        if bounds and (margin := margins[span].min()) < bounds.drift:
            note(
                f"warning: prompt {index} has a margin of {margin:.2g} nats at position {margins[span].argmin()}, "
                "too small to be portable: a correct engine may choose the other token. Consider another prompt."
            )


def capture_row(workspace: Workspace, row: Row, weights: Path | None, backend: Backend) -> tuple[Golden, bytes]:
    """The two files of an oracle for the row as it now stands."""
    if row.kernel:
        raise BadInput("a kernel row has a contract in place of an oracle.")
    suite = read_suite(workspace, row)
    with Reference(workspace, row.model, weights, backend) as reference:
        return pack(capture(reference, row, suite))


def capture_first(workspace: Workspace, name: str, weights: Path | None, backend: Backend) -> str:
    """Write a row's first oracle, and give its path."""
    row, path = read_row(workspace, name), oracle_path(name)
    exists = BadInput(
        f"{path} exists, and capture never overwrites. A new one needs review: `parity golden propose {name}`."
    )
    if workspace.has(path):
        raise exists
    golden, floats = capture_row(workspace, row, weights, backend)
    with workspace.locked():
        if workspace.has(path):
            raise exists
        write_golden(workspace, path, golden, floats)
    return path
