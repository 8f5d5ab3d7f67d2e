"""Capturing an oracle from the reference."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from parity.engines.follow import free_run
from parity.errors import BadInput, brief
from parity.host.console import note, step
from parity.judge.limits import bounds_of
from parity.reference.model import Reference
from parity.schema.codec import FORMAT
from parity.schema.golden import Golden
from parity.schema.oracle import Oracle
from parity.schema.row import REFERENCE_DTYPES, Row, Suite
from parity.workspace.goldens import pin_digest
from parity.workspace.suites import suite_digest


def capture(reference: Reference, row: Row, suite: Suite, source: str | None = None) -> Oracle:
    """Decode the suite and return its oracle. `source` names the prompts' file, if that is not yet the row's."""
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
        [
            replace(prompt, output=reference.with_texts(output.ids))
            for prompt, output in zip(prompts, outputs, strict=True)
        ],
        reference.vocab_size,
        reference.job.eos_ids,
    )
    top_logprobs = np.concatenate([output.top_logprobs for output in outputs])
    oracle = calibrate(
        reference, Oracle(golden, top_ids, top_logprobs, reference.token_texts(set(top_ids.ravel().tolist())))
    )
    _warn_of_small_margins(oracle, reference)
    return oracle


def calibrate(reference: Reference, oracle: Oracle) -> Oracle:
    """Return the oracle with the reference's noise in each dtype, and with its fingerprints."""
    from parity.reference.fingerprints import take_fingerprints
    from parity.reference.noise import measure_noise

    noise, drifts, fingerprints = {}, {}, None
    try:
        for dtype in REFERENCE_DTYPES:
            note(label := f"measuring the reference's noise in {dtype}")
            with step(label):
                if measured := measure_noise(reference, oracle, dtype):
                    noise[dtype], drifts[dtype] = measured
        note(label := "taking fingerprints")
        with step(label):
            fingerprints = take_fingerprints(reference.model, oracle)
    except Exception as error:  # an unusual architecture fails in its own way, and still has a good oracle
        note(f"warning: calibration stopped early ({brief(error)}). A dtype without noise needs limits of its own.")
    golden = replace(oracle.golden, noise=drifts)
    return dataclasses.replace(oracle, golden=golden, noise=noise, fingerprints=fingerprints)


def _warn_of_small_margins(oracle: Oracle, reference: Reference) -> None:
    bounds = bounds_of(reference.job.target, oracle)
    margins = oracle.top_logprobs[:, 0] - oracle.top_logprobs[:, 1]
    for index, span in enumerate(oracle.spans):
        if bounds and (margin := margins[span].min()) < bounds.drift:
            note(
                f"warning: prompt {index} has a margin of {margin:.2g} nats at position {margins[span].argmin()}, "
                "too small to be portable: a correct engine may choose the other token. Consider another prompt."
            )
