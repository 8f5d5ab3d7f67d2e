"""Searching for a fault that gives the reference the same error as the engine."""

from collections.abc import Callable, Iterable

from parity.explain.evidence.fingerprint_match import FingerprintMatch
from parity.explain.recorded_run import RecordedRun
from parity.explain.simulation.block_faults import block_faults
from parity.explain.simulation.model_faults import model_faults, scaled_fault
from parity.explain.simulation.simulator import FaultFit, FaultSimulator, SimulatedFault
from parity.host.console import note, progress, step
from parity.reference import architecture
from parity.reference.model import Reference

_SCREEN_TOKENS, _SIMULATED_TOKENS = 50, 340
_REFINED = 2
_SHORTLIST = 3
_PROMISING = 0.08
_NEAR = 0.25
_NON_LINEAR = ("rope-theta", "norm-epsilon")
"""Their effect is far from linear, so a fingerprint gives only a rough size."""


def measure_size(run: RecordedRun, reference: Reference, matched: FingerprintMatch) -> FaultFit | None:
    """Measure the size of a matched fault whose effect is not linear. Return None for any other fault."""
    if matched.match.name not in _NON_LINEAR:
        return None
    simulator = FaultSimulator(run, reference.model, _SIMULATED_TOKENS)
    return simulator.refined(simulator.attempt(scaled_fault(reference.model, matched.match.name, matched.match.change)))


def search(run: RecordedRun, reference: Reference, fingerprint_matches: list[FingerprintMatch]) -> list[FaultFit]:
    """Return the faults that were tried, best first. The search stops once one accounts for nearly all the error."""
    simulator, fits = FaultSimulator(run, reference.model, _SIMULATED_TOKENS), list[FaultFit]()
    rounds: dict[str, Callable[[], list[SimulatedFault]]] = {
        "trying the nearest fingerprints": lambda: _nearest_fingerprints(reference, fingerprint_matches),
        "trying faults of the whole model": lambda: _screened(run, reference),
        "trying faults in single blocks": lambda: (
            block_faults(simulator) if architecture.blocks(reference.model) else []
        ),
    }
    for label, faults in rounds.items():
        note(label)
        with step(label):
            tried = _tried(simulator, faults(), label)
        for fit in progress(tried[:_REFINED], "fitting the size of a fault"):
            if simulator.best_share(fit) >= _PROMISING and not any(each.is_convincing for each in fits):
                fits.append(simulator.refined(fit))
        fits += tried
        if any(fit.is_convincing for fit in fits):
            break
    return sorted(fits, key=lambda fit: fit.after)


def _nearest_fingerprints(reference: Reference, fingerprint_matches: list[FingerprintMatch]) -> list[SimulatedFault]:
    """Return the faults whose fingerprints are nearest to the error."""
    sized = {*_NON_LINEAR, "attention-scale", *(block.name for block in architecture.blocks(reference.model))}
    near = [each.match for each in fingerprint_matches[:_REFINED] if each.share >= _NEAR and each.match.name in sized]
    return [scaled_fault(reference.model, match.name, match.change) for match in near]


def _screened(run: RecordedRun, reference: Reference) -> list[SimulatedFault]:
    """Try each whole-model fault on a few tokens, and return the most promising ones."""
    best: dict[str, SimulatedFault] = {}
    for fit in _tried(
        FaultSimulator(run, reference.model, _SCREEN_TOKENS), model_faults(reference), "screening faults"
    ):
        best.setdefault(fit.cause.summary if fit.fault.size is None else fit.fault.name, fit.fault)
    return list(best.values())[:_SHORTLIST]


def _tried(simulator: FaultSimulator, faults: Iterable[SimulatedFault], label: str) -> list[FaultFit]:
    fits = []
    for fault in progress(list(faults), label):
        fits.append(fit := simulator.attempt(fault))
        if fit.after < fit.before / 100:
            break
    return sorted(fits, key=lambda fit: -simulator.best_share(fit))
