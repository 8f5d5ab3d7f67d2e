"""An oracle from a trusted server, for comparing two servers or two builds.

The server gives the tokens and their log-probabilities. The reference only says how far rounding may move them.
"""

import dataclasses
import math
import socket
from typing import get_args
from urllib.parse import urlsplit

import numpy as np
from msgspec.structs import replace

from parity.engines.follow import free_run
from parity.engines.registry import engine_class
from parity.errors import BadInput, CannotRun, EngineFailure
from parity.reference.capture import oracle_of
from parity.reference.model import Reference
from parity.run.check.request import CheckRequest
from parity.run.check.server import FoundServer
from parity.store.host.console import note
from parity.store.records.golden import Expected
from parity.store.records.oracle import Oracle
from parity.store.records.receipt import Identity
from parity.store.records.row import Backend, Row, Suite, Target
from parity.store.records.target_table import make_target
from parity.store.records.trace import NO_TOKEN, Output, Trace

_BY_PRECISION = ("bfloat16", "float16", "float32")
_TWO_ENGINES = math.sqrt(2)
"""Two engines that round independently differ by this multiple of the error of one."""
_LEAST_SHARE = 0.5


def trusted_target(request: CheckRequest, trusted: FoundServer, target: Target) -> Target:
    """Return the target that reaches the trusted server, unless a comparison with it could give no sound verdict."""
    if target.server_url and _places(trusted.url) & _places(target.server_url):
        raise BadInput("--url and --reference-url are the same server, so the comparison would show nothing.")
    if target.is_quantized or trusted.facts.quantization:
        raise BadInput(
            "--reference-url cannot compare quantized weights or caches. Leave it out, and check each server alone."
        )
    if request.has_only_ids and target.dtype != "float32":
        raise BadInput(f"--reference-url needs log-probabilities to compare in {target.dtype}. Leave it out.")
    dtype = target.dtype if request.dtype else trusted.facts.dtype or target.dtype
    if _BY_PRECISION.index(dtype) < _BY_PRECISION.index(target.dtype):
        raise BadInput(
            f"the reference server computes in {dtype}, which is coarser than the engine's {target.dtype}. "
            f"Swap the two, or pass --dtype {dtype}."
        )
    backend = next((each for each in get_args(Backend) if each == trusted.facts.device), "cpu")
    return make_target(backend=backend, dtype=dtype, **trusted.target_keys())


def _places(url: str) -> set[tuple[str, int, str]]:
    """Return each address, port and path that a URL leads to. All of this machine's addresses count as one."""
    parts = urlsplit(url)
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    try:
        addresses = [(family, str(address[0])) for family, *_, address in socket.getaddrinfo(host, port)]
    except socket.gaierror:  # only a proxy knows this name
        return {(host, port, parts.path)}
    return {("here" if _is_own(family, address) else address, port, parts.path) for family, address in addresses}


def _is_own(family: socket.AddressFamily, address: str) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def decode_trusted(
    reference: Reference, trusted: Target, row: Row, suite: Suite, prompts: list[Expected]
) -> tuple[Suite, Oracle]:
    """Return the server's output as an oracle with no noise yet, and the suite of the prompts that it holds.

    An output is kept up to the first position at which the server lists fewer candidates than an oracle has.
    """
    trace, ran = _ask(reference, trusted, prompts)
    outputs = {index: complete for index, output in trace.outputs.items() if (complete := _complete(output)).ids}
    given, kept = (sum(len(output.ids) for output in each.values()) for each in (trace.outputs, outputs))
    if kept < _LEAST_SHARE * given:
        raise CannotRun(
            f"the reference server gave {reference.job.top_k} log-probabilities for only {kept} of {given} tokens."
        )
    if kept < given:
        note(f"leaving out {given - kept} of {given} tokens, for want of the reference server's log-probabilities")
    [(case, lines)] = suite.items()
    asked, shortened = sorted(outputs), []
    for index in asked:
        is_cut = len(outputs[index].ids) < len(trace.outputs[index].ids)
        shortened.append(replace(prompts[index], tokens=len(outputs[index].ids)) if is_cut else prompts[index])
    suite = {case: [lines[index] for index in asked]}
    oracle = oracle_of(reference, row, suite, shortened, Trace(asked, outputs), ran)
    made_with = ran.runtime | {"target": "at --reference-url", "engine": trusted.engine, "dtype": trusted.dtype}
    return suite, dataclasses.replace(oracle, golden=replace(oracle.golden, origin="trusted", made_with=made_with))


def as_reference_gives(reference: Reference, served: Oracle) -> Oracle:
    """Return the server's tokens with the reference's own log-probabilities, from which its noise is measured."""
    from parity.reference.noise import errors_along

    with reference.numerics():
        errors = errors_along(reference.model, served, range(len(served.spans)))
    return dataclasses.replace(served, top_logprobs=served.top_logprobs + errors)


def with_noise_of_two(served: Oracle, calibrated: Oracle) -> Oracle:
    """Return the server's oracle with the reference's fingerprints, and the noise between two engines."""
    noise = {dtype: _TWO_ENGINES * errors for dtype, errors in calibrated.noise.items()}
    drifts = {dtype: _TWO_ENGINES * drift for dtype, drift in calibrated.golden.noise.items()}
    golden = replace(calibrated.golden, noise=drifts)
    return dataclasses.replace(calibrated, golden=golden, top_logprobs=served.top_logprobs, noise=noise)


def _ask(reference: Reference, trusted: Target, prompts: list[Expected]) -> tuple[Trace, Identity]:
    """Decode on the trusted server. Its faults say nothing of the engine under test, so they end the check."""
    note(f"asking the reference server for {len(prompts)} prompts")
    try:
        with engine_class(trusted.engine)(reference.job.but(target=trusted, prompt_count=len(prompts))) as engine:
            problems = engine.check_prompts(dict(enumerate(prompts)))
            trace = free_run(engine, prompts, range(len(prompts)), "asking the reference server")
        if problem := next(iter(problems + trace.problems), None):
            raise EngineFailure(problem.code, problem.message)
    except (EngineFailure, CannotRun) as error:
        raise CannotRun(f"the reference server at {trusted.server_url} cannot be used: {error}") from None
    return trace, engine.identity()


def _complete(output: Output) -> Output:
    is_whole = ((output.top_ids != NO_TOKEN) & np.isfinite(output.top_logprobs)).all(axis=1)
    is_whole &= (output.top_ids == np.array(output.ids)[:, None]).any(axis=1)
    return output.head(int(is_whole.cumprod().sum()))
