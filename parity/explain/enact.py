"""The search for a fault that makes the reference err as the engine does."""

from collections.abc import Iterable

from parity.engines.hf import anatomy
from parity.engines.hf.reference import Reference
from parity.explain.likeness import Likeness
from parity.explain.locate import places
from parity.explain.scene import Scene
from parity.explain.stage import Fault, Fit, Stage
from parity.explain.suspects import scaled, whole_model
from parity.host.console import note, progress

_SCREEN_TOKENS, _STAGE_TOKENS = 50, 340
_SEEDS = 2
_SHORTLIST = 3
_PROMISING = 0.08
_CONVINCING = 0.9
_SIZED = ("rope-theta", "norm-epsilon")
"""Their effect is far from linear, so a fingerprint gives only a rough size."""


def resized(scene: Scene, reference: Reference, likeness: Likeness) -> Fit | None:
    if likeness.match.name not in _SIZED:
        return None
    stage = Stage(scene, reference.model, _STAGE_TOKENS)
    return stage.refined(stage.attempt(scaled(reference.model, likeness.match.name, likeness.match.change)))


def search(scene: Scene, reference: Reference, likenesses: list[Likeness]) -> list[Fit]:
    """Best first. It stops as soon as a fault leaves next to nothing to explain."""
    model = reference.model
    stage = Stage(scene, model, _STAGE_TOKENS)
    note("trying known faults on the reference")
    screen = Stage(scene, model, _SCREEN_TOKENS)
    screened = _tried(screen, whole_model(reference), "trying faults")
    # Of a fault with a size, only the best start goes on.
    starts: dict[str, Fault] = {}
    for fit in screened:
        starts.setdefault(fit.cause.summary if fit.fault.size is None else fit.fault.name, fit.fault)
    shortlist = list(starts.values())[:_SHORTLIST]
    sized = {*_SIZED, "attention-scale", *(block.name for block in anatomy.blocks(model))}
    seeds = [
        scaled(model, each.match.name, each.match.change) for each in likenesses[:_SEEDS] if each.match.name in sized
    ]
    fits = _refined(stage, _tried(stage, [*shortlist, *seeds], "trying faults"))
    if not any(fit.share >= _CONVINCING for fit in fits) and anatomy.blocks(model):
        note("scoring every block")
        fits += _refined(stage, _tried(stage, places(stage), "trying faults in single blocks"))
    return sorted(fits, key=lambda fit: fit.after)


def _tried(stage: Stage, faults: Iterable[Fault], label: str) -> list[Fit]:
    fits = []
    for fault in progress(list(faults), label):
        fits.append(fit := stage.attempt(fault))
        if fit.after < fit.before / 10:
            break
    return sorted(fits, key=lambda fit: -stage.promise(fit))


def _refined(stage: Stage, fits: list[Fit]) -> list[Fit]:
    done: list[Fit] = []
    for fit in fits[:_SEEDS]:
        if stage.promise(fit) >= _PROMISING and not any(each.share >= _CONVINCING for each in done):
            done.append(stage.refined(fit))
    return done + fits[len(done) :]
