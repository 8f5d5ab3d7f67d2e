"""The prompts of a check, and an oracle that holds only what judging them needs."""

import dataclasses

from parity.judge.known_faults import CONSTANTS, INT8
from parity.judge.noise import SIXTEEN_BIT
from parity.reference.builder import OracleBuilder
from parity.reference.capture import Calibration
from parity.reference.cases.built_in import short_prompts
from parity.reference.cases.texts import ENOUGH_TOKENS, varied
from parity.reference.model import Reference
from parity.run.check.request import CheckRequest
from parity.run.check.target import FoundServer
from parity.store.records.golden import Expected
from parity.store.records.oracle import Oracle
from parity.store.records.row import REFERENCE_DTYPES, Pin, Prompt, Row, Suite, Target
from parity.store.workspace.root import Workspace
from parity.store.workspace.suites import USER_CASE, with_tokens

_OF_WHOLE_MODEL = [fault.name for fault in (*CONSTANTS, INT8)]
_FINGERPRINT_POSITIONS = 224
"""In float16 and float32 a fault stands far above the noise, so a few prompts are enough to recognize it."""
_BATCH = 64
"""Each step of decoding widens all the weights, which costs a CPU as much as some dozens of tokens."""
_LEVEL_POSITIONS = 1024
"""A text that is scored gets the shape of its noise from the scores. So many positions give its level."""


def calibration_for(request: CheckRequest, target: Target) -> Calibration:
    """Return the parts of a full oracle that the verdict on this target needs. `explain` measures what else it does."""
    wanted = Calibration((), (), request.accept_incomplete)
    if target.is_quantized:
        return wanted  # such a target has a golden of its own
    if request.reference_url:
        wanted = dataclasses.replace(wanted, dtypes=REFERENCE_DTYPES if target.dtype == "float32" else SIXTEEN_BIT)
    elif target.dtype == "float16":
        wanted = dataclasses.replace(wanted, dtypes=["float16"], dtypes_if_dense=["bfloat16"])
    else:
        wanted = dataclasses.replace(wanted, dtypes=SIXTEEN_BIT if target.dtype == "bfloat16" else ["float32"])
    if request.has_only_ids:
        return dataclasses.replace(wanted, noise_positions=None if target.dtype == "float32" else _LEVEL_POSITIONS)
    if target.dtype == "bfloat16":  # only this dtype has enough noise to hide a fault in one block
        return dataclasses.replace(wanted, fingerprints=None)
    return dataclasses.replace(wanted, fingerprints=_OF_WHOLE_MODEL, fingerprint_positions=_FINGERPRINT_POSITIONS)


def builder_for(request: CheckRequest, workspace: Workspace, pin: Pin, target: Target) -> OracleBuilder:
    reference = Reference(workspace, pin, backend=request.reference_backend, batch_size=_BATCH)
    return OracleBuilder(reference, calibration_for(request, target), use_cache=True)


def suite_for(request: CheckRequest, builder: OracleBuilder, own: list[Prompt]) -> Suite:
    """Return the user's `own` prompts or else built-in ones, of which an engine that gives only IDs needs more."""
    tokens = request.tokens
    if own:
        return {USER_CASE: with_tokens(own, tokens)}
    case = "varied" if request.prompt_count or request.has_only_ids else "short"
    total = request.prompt_count * tokens if request.prompt_count else ENOUGH_TOKENS

    def choose(reference: Reference) -> Suite:
        prompts = varied(reference, total, tokens) if case == "varied" else short_prompts(reference, tokens)
        return {case: with_tokens(prompts, tokens)}

    return builder.suite([case, total, tokens], choose)


def oracle_for(
    request: CheckRequest,
    builder: OracleBuilder,
    row: Row,
    suite: Suite,
    servers: list[FoundServer],
    trusted: Target | None,
) -> tuple[Suite, Oracle]:
    """Return the oracle of the reference or else of a `trusted` server, after the prompts that it holds.

    The engine's server comes first among the `servers`, if it is one. Each may refuse the prompts.
    """
    source = str(request.prompts or "the built-in prompts")
    [target] = row.targets.values()

    def vet(prompts: list[Expected]) -> None:
        for server in servers:
            server.check_context(prompts)
        if target.url:
            servers[0].try_one_token(builder.reference.job.but(target=target), prompts[0])

    if trusted:
        return builder.from_server(row, suite, trusted, source, vet)
    oracle = builder.from_reference(row, suite, source, vet)
    for server in servers:  # an oracle from the cache has not been vetted
        server.check_context(oracle.golden.prompts)
    return suite, oracle
