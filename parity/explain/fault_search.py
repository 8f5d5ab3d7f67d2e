"""Searching for a fault that gives the reference the same error as the engine."""

from collections.abc import Callable, Iterable

from parity.explain.fault_simulator import FaultSimulator, Fit, SimulatedFault
from parity.explain.fingerprint_match import FingerprintMatch
from parity.explain.locate import places
from parity.explain.recorded_run import RecordedRun
from parity.explain.suspects import scaled, whole_model
from parity.host.console import note, progress
from parity.reference import anatomy
from parity.reference.model import Reference

_SCREEN_TOKENS, _STAGE_TOKENS = 50, 340
_REFINED = 2
_SHORTLIST = 3
_PROMISING = 0.08
_NEAR = 0.25
_SIZED = ("rope-theta", "norm-epsilon")
"""Their effect is far from linear, so a fingerprint gives only a rough size."""


def resized(scene: RecordedRun, reference: Reference, likeness: FingerprintMatch) -> Fit | None:
    """Measure the size of a matched fault whose effect is not linear. Return None for any other fault."""
    if likeness.match.name not in _SIZED:
        return None
    stage = FaultSimulator(scene, reference.model, _STAGE_TOKENS)
    return stage.refined(stage.attempt(scaled(reference.model, likeness.match.name, likeness.match.change)))


def search(scene: RecordedRun, reference: Reference, likenesses: list[FingerprintMatch]) -> list[Fit]:
    """Return the faults that were tried, best first. The search stops once one accounts for nearly all the error."""
    stage, fits = FaultSimulator(scene, reference.model, _STAGE_TOKENS), list[Fit]()
    rounds: dict[str, Callable[[], list[SimulatedFault]]] = {
        "trying the nearest fingerprints": lambda: _seeds(reference, likenesses),
        "trying faults of the whole model": lambda: _screened(scene, reference),
        "trying faults in single blocks": lambda: places(stage) if anatomy.blocks(reference.model) else [],
    }
    for label, faults in rounds.items():
        note(label)
        tried = _tried(stage, faults(), label)
        for fit in tried[:_REFINED]:
            if stage.promise(fit) >= _PROMISING and not any(each.is_convincing for each in fits):
                fits.append(stage.refined(fit))
        fits += tried
        if any(fit.is_convincing for fit in fits):
            break
    return sorted(fits, key=lambda fit: fit.after)


def _seeds(reference: Reference, likenesses: list[FingerprintMatch]) -> list[SimulatedFault]:
    """Return the faults whose fingerprints are nearest to the error."""
    sized = {*_SIZED, "attention-scale", *(block.name for block in anatomy.blocks(reference.model))}
    near = [each.match for each in likenesses[:_REFINED] if each.share >= _NEAR and each.match.name in sized]
    return [scaled(reference.model, match.name, match.change) for match in near]


def _screened(scene: RecordedRun, reference: Reference) -> list[SimulatedFault]:
    """Try each whole-model fault on a few tokens, and return the most promising ones."""
    best: dict[str, SimulatedFault] = {}
    for fit in _tried(
        FaultSimulator(scene, reference.model, _SCREEN_TOKENS), whole_model(reference), "screening faults"
    ):
        best.setdefault(fit.cause.summary if fit.fault.size is None else fit.fault.name, fit.fault)
    return list(best.values())[:_SHORTLIST]


def _tried(stage: FaultSimulator, faults: Iterable[SimulatedFault], label: str) -> list[Fit]:
    fits = []
    for fault in progress(list(faults), label):
        fits.append(fit := stage.attempt(fault))
        if fit.after < fit.before / 100:
            break
    return sorted(fits, key=lambda fit: -stage.promise(fit))
