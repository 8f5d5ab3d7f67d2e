"""The steps by which `OracleBuilder` captures an oracle from the reference."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace

from parity.engines.follow import free_run
from parity.errors import BadInput, CannotRun, brief
from parity.judge.limits import bounds_of
from parity.judge.ties import extended
from parity.reference.edges import edges_of
from parity.reference.model import Reference
from parity.store.host.console import note, step
from parity.store.host.words import count
from parity.store.records.codec import FORMAT, digest
from parity.store.records.golden import Expected, Golden
from parity.store.records.oracle import Oracle
from parity.store.records.receipt import Identity
from parity.store.records.row import REFERENCE_DTYPES, Row, Suite
from parity.store.records.trace import Trace
from parity.store.workspace.goldens import pin_digest

_ACCEPT = "Nothing was written. To keep such a golden all the same, pass --accept-incomplete."


@dataclasses.dataclass(frozen=True, slots=True)
class Calibration:
    """What to measure beside the oracle itself."""

    dtypes: Collection[str] = REFERENCE_DTYPES
    """The dtypes whose noise is measured."""
    fingerprints: Collection[str] | None = None
    """The fingerprints to take, by name or by a pattern such as `layers.*`. None takes them all."""
    accept_incomplete: bool = False
    """Whether a part that fails is recorded in the golden's `lacks`, in place of stopping the capture."""
    dtypes_if_dense: Collection[str] = ()
    """More dtypes, which steady the shape of the noise. In a mixture of experts each would take six more passes."""
    noise_positions: int | None = None
    """With this, noise is measured only on the first prompts, until they have so many positions."""
    fingerprint_positions: int | None = None
    """The same for the fingerprints."""

    def lacking(self, oracle: Oracle, lacks: dict[str, str]) -> Oracle:
        """Refuse an oracle that lacks some parts, each given with its reason, or record that it does."""
        if not lacks:
            return oracle
        listed = "".join(f"\n  {part}: {reason}" for part, reason in lacks.items())
        if not self.accept_incomplete:
            raise CannotRun(f"the golden would lack:{listed}\n{_ACCEPT}")
        note(f"warning: the golden lacks:{listed}")
        return dataclasses.replace(oracle, golden=replace(oracle.golden, lacks=[*oracle.golden.lacks, *lacks]))


EVERYTHING = Calibration()


def capture(
    reference: Reference, row: Row, suite: Suite, source: str | None = None, wanted: Calibration = EVERYTHING
) -> Oracle:
    """Decode the suite and return its oracle. `source` names the prompts' file, if that is not yet the row's."""
    lacks = {}
    if unused := reference.checkpoint.unexplained:
        names = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if unused[3:] else "")
        lacks[f"the effect of the tensors {names}"] = "the model that config.json describes has no place for them"
        if not wanted.accept_incomplete:
            raise BadInput(f"the model that config.json describes would ignore the tensors {names}. {_ACCEPT}")
    oracle = decode_oracle(reference, row, suite, encode_suite(reference, row, suite, source))
    oracle = calibrate(reference, wanted.lacking(oracle, lacks), wanted)
    if "float32" in oracle.noise:
        _warn_of_small_margins(oracle, reference)
    return oracle


def decode_oracle(reference: Reference, row: Row, suite: Suite, prompts: list[Expected]) -> Oracle:
    """Return the reference's own greedy output, with no noise or fingerprints yet."""
    note(f"capturing {len(prompts)} prompts in float32")
    with reference.sharing_prefixes(prompts):
        trace = free_run(reference, prompts, range(len(prompts)), "capturing")
    if trace.problems:
        kind = CannotRun if "OutOfMemoryError" in trace.problems[0].message else BadInput
        raise kind(f"the reference itself fails on case {trace.problems[0].case}: {trace.problems[0].message}.")
    return oracle_of(reference, row, suite, prompts, trace, reference.identity())


def encode_suite(reference: Reference, row: Row, suite: Suite, source: str | None = None) -> list[Expected]:
    return [
        reference.encode(case, prompt, f"{source or row.cases[case].prompts}, prompt {number}")
        for case, lines in suite.items()
        for number, prompt in enumerate(lines, 1)
    ]


def oracle_of(
    reference: Reference, row: Row, suite: Suite, prompts: list[Expected], trace: Trace, ran: Identity
) -> Oracle:
    """Return the oracle that holds a trace's outputs, with no noise or fingerprints yet."""
    outputs = [trace.outputs[index] for index in trace.asked]
    top_ids = np.concatenate([output.top_ids for output in outputs])
    golden = Golden(
        FORMAT,
        "oracle",
        "captured",
        pin_digest(row),
        digest(suite),
        {"engine": "transformers", "dtype": "float32", "platform": ran.platform, **ran.runtime},
        [
            replace(prompt, output=reference.with_texts(output.ids))
            for prompt, output in zip(prompts, outputs, strict=True)
        ],
        reference.vocab_size,
        reference.job.eos_ids,
        edges=edges_of(reference.checkpoint.config),
    )
    top_logprobs = np.concatenate([output.top_logprobs for output in outputs])
    return Oracle(golden, top_ids, top_logprobs, reference.token_texts(set(top_ids.ravel().tolist())))


def calibrate(reference: Reference, oracle: Oracle, wanted: Calibration = EVERYTHING) -> Oracle:
    """Return the oracle with the reference's noise in each dtype, and with its fingerprints."""
    from parity.reference.architecture import blocks
    from parity.reference.fingerprints import take_fingerprints
    from parity.reference.noise import measure_noise, warn_of_large_noise
    from parity.reference.routing import find_ties

    noise, drifts, fingerprints, lacks = {}, {}, None, dict[str, str]()

    @contextmanager
    def measuring(part: str, label: str) -> Iterator[None]:
        note(label)
        try:
            with step(label), reference.numerics():
                yield
        except Exception as error:  # an unusual architecture fails in its own way, and the other parts may not
            lacks[part] = brief(error)

    is_mixture = bool(blocks(reference.model, "experts"))
    sample, positions = _first_prompts(oracle, wanted.noise_positions), len(oracle.top_ids)
    for dtype in wanted.dtypes if is_mixture else [*wanted.dtypes_if_dense, *wanted.dtypes]:
        with measuring(f"noise in {dtype}", f"measuring the reference's noise in {dtype}"):
            runs, drifts[dtype] = measure_noise(reference, sample, dtype)
            noise[dtype] = np.pad(runs, [(0, 0), (0, positions - runs.shape[1]), (0, 0)], constant_values=np.nan)
    ties = {}
    if noise and is_mixture:
        with measuring("the near ties of its routing", "finding where routing is near a tie"):
            ties = {dtype: extended(found, positions) for dtype, found in find_ties(reference, sample, noise).items()}
    if wanted.fingerprints is None or wanted.fingerprints:
        with measuring("fingerprints", "taking fingerprints"):
            sample = _first_prompts(oracle, wanted.fingerprint_positions)
            fingerprints = take_fingerprints(reference.model, sample, wanted.fingerprints)
            if wanted.fingerprints is None and not fingerprints:
                lacks["fingerprints"] = "no known fault moves this model by more than rounding does"
            elif wanted.fingerprints is None and not blocks(reference.model):
                lacks["fingerprints of single blocks"] = "parity cannot find this architecture's attention and MLP"
    golden = replace(oracle.golden, noise=drifts)
    calibrated = dataclasses.replace(oracle, golden=golden, noise=noise, fingerprints=fingerprints, ties=ties)
    warn_of_large_noise(calibrated)
    return wanted.lacking(calibrated, lacks)


def _first_prompts(oracle: Oracle, positions: int | None) -> Oracle:
    """Return the oracle of as many prompts as have so many positions, or else of all."""
    if positions is None:
        return oracle
    count = 1 + sum(span.stop < positions for span in oracle.spans[:-1])
    golden, lines = replace(oracle.golden, prompts=oracle.golden.prompts[:count]), oracle.spans[count - 1].stop
    return Oracle(golden, oracle.top_ids[:lines], oracle.top_logprobs[:lines])


def _warn_of_small_margins(oracle: Oracle, reference: Reference) -> None:
    bounds = bounds_of(reference.job.target, oracle)
    margins = oracle.top_logprobs[:, 0] - oracle.top_logprobs[:, 1]
    small = [at for at, span in enumerate(oracle.spans) if bounds and margins[span].min() < (bounds.limits.drift or 0)]
    if not small:
        return
    index = min(small, key=lambda at: margins[oracle.spans[at]].min())
    own = margins[oracle.spans[index]]
    others = f" The same holds for {count(len(small) - 1, 'other prompt')}." if small[1:] else ""
    note(
        f"warning: prompt {index} has a margin of {own.min():.2g} nats at position {own.argmin()}, too small to be "
        f"portable: a correct engine may choose the other token. Consider another prompt.{others}"
    )
