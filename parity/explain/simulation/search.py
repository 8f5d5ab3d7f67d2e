"""Searching for a fault that gives the reference the same error as the engine, on a sample of the failed prompts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from parity.explain.likeness import FingerprintMatch
from parity.explain.positions import Onset
from parity.explain.recorded_run import RecordedRun, ratio_limit
from parity.explain.simulation import families
from parity.explain.simulation.block_faults import BlockRanking, scaled_block
from parity.explain.simulation.families import constants, weights
from parity.explain.simulation.fault import SimulatedFault
from parity.explain.simulation.simulator import FAR_BELOW_NOISE, FaultFit, FaultSimulator, sequence_to_simulate
from parity.reference import architecture
from parity.reference.model import Reference
from parity.reference.replay import select_sequences
from parity.store.host.console import note, progress, step
from parity.store.records.judgement import Cause

_CPU_WORK, _GPU_WORK = 1.2e12, 1e15
"""Parameters times tokens: the most that is spent on screening faults, between the next two bounds."""
_FEWEST_PASSES, _MOST_TOKENS = 16, 250_000
_SHORTLIST, _REFINED = 3, 2
_PROMISING = 0.08
_NEAR = 0.25
_LEAD = 0.2
_CONVINCING, _AT_NOISE = 0.9, 1.15
_SIZE_GAIN = 0.05
"""The share of the remaining squared error by which a fault with a fitted size must beat one without."""
_SHORT, _SLIGHTLY_LONGER = 340, 1.25
_SCREEN_WORK, _FIT_WORK = 6e9, 4e10
"""Parameters times tokens, for one pass that screens a fault and for one that fits it."""
_FEWEST_SCREENED, _MOST_FITTED = 50, 1000
_WEAK, _CONCLUSIVE = 3, 30
"""An error in short prompts, as a multiple of the noise: too weak to screen faults on, and enough by itself."""


class FaultSearch:
    """Screens each round's faults on a few tokens, and fits the best of them on more."""

    def __init__(self, run: RecordedRun, reference: Reference, onset: Onset | None) -> None:
        self._run, self._reference, self._model = run, reference, reference.model
        self._onset = onset
        parameters = self._model.num_parameters(exclude_embeddings=True)
        self._samples = choose_samples(run, parameters)
        self._work = (_CPU_WORK if self._model.device.type == "cpu" else _GPU_WORK) / parameters
        self.fits: list[FaultFit] = []
        self.tried = self.untried = 0

    @cached_property
    def _screen(self) -> FaultSimulator:
        return FaultSimulator(self._run, self._reference, self._samples.screening, requests=1)

    @cached_property
    def _fitter(self) -> FaultSimulator:
        return FaultSimulator(self._run, self._reference, self._samples.fitting, requests=3)

    @cached_property
    def _blocks(self) -> BlockRanking:
        return BlockRanking(self._fitter)

    @property
    def cause(self) -> Cause | None:
        """The fault that accounts for the error, if one does."""
        best = self._best()
        return best.cause if best else None

    @property
    def is_within_limit(self) -> bool:
        """Whether some fault that was tried leaves no more error than rounding may make, however little it removes."""
        return any(fit.after <= ratio_limit(self._run.noise, fit.positions) for fit in self.fits)

    @property
    def lead(self) -> str | None:
        """The fault that comes nearest, if it accounts for a good part of the error."""
        best = max(self.fits, key=lambda fit: fit.share, default=None)
        if best is None or best.share < _LEAD:
            return None
        return f"{best.cause.summary}, which leaves {best.after:.3g} of {best.before:.3g} times {best.noise}"

    def try_fingerprints(self, matches: list[FingerprintMatch]) -> None:
        """Try the faults whose fingerprints are nearest, against those that only this kind of model can have."""
        faults = [fault for family in families.SPECIFIC for fault in family(self._model)]
        growing = [fault for fault in self._general if fault.beyond is not None] if self._samples.is_long else []
        if nearest := self._nearest(matches):
            self._round("trying the likeliest faults", faults, nearest)
            self._round("trying faults that show in long prompts", growing)
        else:
            self._round("trying the likeliest faults", faults + growing)

    def try_the_rest(self) -> None:
        """Go through the other rounds, until one fault accounts for nearly all of the error."""
        model = self._model
        if not self._is_settled():
            rest = [fault for fault in self._general if fault.beyond is None or not self._samples.is_long]
            self._round("trying faults of the whole model", rest)
        # A wrong block or tensor would show in short prompts as well.
        if self._samples.is_long or not architecture.blocks(model) or self._is_settled():
            return
        self._round("trying faults in single blocks", (), self._blocks.likeliest())
        near = max(self.fits, key=lambda fit: fit.share, default=None)
        if near and near.share:
            self._round(f"trying more faults in {near.fault.where}", (), self._blocks.within(near.fault.where))
        self._round("trying wrong tensors in every layer", weights.in_every_layer(model))
        single = (fault for layer in self._blocks.layers() for fault in weights.in_layer(model, layer))
        self._round("trying single wrong tensors", single)

    def try_length(self, length: int) -> None:
        """Try the faults that begin after exactly so many tokens."""
        self._round(f"trying faults that begin after {length} tokens", self._from([length]), is_bounded=False)

    def _from(self, lengths: list[int]) -> list[SimulatedFault]:
        return [fault for length in lengths for family in families.FROM_LENGTH for fault in family(self._model, length)]

    @cached_property
    def _general(self) -> list[SimulatedFault]:
        faults = [fault for family in families.GENERAL for fault in family(self._model)]
        faults = [fault for fault in faults if fault.usual_in != self._run.target.dtype]
        lengths = self._onset.usual_lengths() if self._onset else []
        return [*self._from(lengths), *faults, *_prompt_faults(self._reference)]

    def _nearest(self, matches: list[FingerprintMatch]) -> list[SimulatedFault]:
        blocks, faults = {block.name: block for block in architecture.blocks(self._model)}, []
        for near in (each for each in matches[:_REFINED] if each.share >= _NEAR or each.is_evident):
            match = near.match
            if match.fault in constants.SIMULATED:
                faults.append(constants.wrong_constant(self._model, match.fault, near.change))
            elif match.name in blocks:
                faults.append(scaled_block(blocks[match.name], near.change))
        return faults

    def _round(
        self,
        label: str,
        to_screen: Iterable[SimulatedFault],
        chosen: Iterable[SimulatedFault] = (),
        *,
        is_bounded: bool = True,
    ) -> None:
        if self._is_settled():
            return
        to_screen, chosen = list(to_screen), list(chosen)
        if not (to_screen or chosen):
            return
        note(label)
        with step(label):
            self.tried += len(chosen)
            faults = [*self._shortlist(to_screen, is_bounded=is_bounded), *chosen]
            fits = self._attempts(self._fitter, faults, "fitting faults")
            for place, fit in enumerate(progress(fits, "fitting the size of a fault")):
                if place < _REFINED and self._fitter.best_share(fit) >= _PROMISING and not self._is_exact(fits):
                    fit = self._fitter.refined(fit)
                self.fits.append(self._fitter.with_own_noise(fit) if place < _REFINED else fit)

    def _shortlist(self, faults: list[SimulatedFault], *, is_bounded: bool) -> list[SimulatedFault]:
        """Try each fault on a few tokens, and return the most promising ones."""
        if not faults:
            return []
        screen = self._screen
        faults = [fault for fault in faults if (fault.beyond or 0) < screen.longest]
        if self._samples.is_long:
            faults.sort(key=self._lateness)
        allowed = max(min(self._work, _MOST_TOKENS), _FEWEST_PASSES * screen.tokens)
        best: dict[str, SimulatedFault] = {}
        for fit in self._attempts(screen, faults, "screening faults", allowed if is_bounded else None):
            if screen.best_share(fit) > (_PROMISING if self._samples.is_long else 0):
                # One fault comes at several sizes, which all have the same words at one size.
                best.setdefault(fit.fault.words(1), fit.fault)
        return list(best.values())[:_SHORTLIST]

    def _lateness(self, fault: SimulatedFault) -> tuple[bool, float]:
        """Order faults that begin where the error does first, then those that grow, then those that begin earlier."""
        right = self._onset.right if self._onset else 0
        return bool(fault.beyond and fault.beyond < right / 2), -(fault.beyond or 0)

    def _attempts(
        self, simulator: FaultSimulator, faults: list[SimulatedFault], label: str, tokens: float | None = None
    ) -> list[FaultFit]:
        """Return the faults' fits, best first. No more are tried once the simulator has replayed so many `tokens`."""
        fits: list[FaultFit] = []
        for fault in progress(faults, label):
            if tokens and simulator.tokens_replayed >= tokens:
                self.untried += len(faults) - len(fits)
                break
            fits.append(simulator.attempt(fault))
            if self._is_exact(fits[-1:]):
                break
        self.tried += len(fits) if tokens else 0
        return sorted(fits, key=lambda fit: (not self._is_exact([fit]), -simulator.best_share(fit)))

    def _is_exact(self, fits: list[FaultFit]) -> bool:
        """Return whether a fault without a size leaves so little that no other could do better."""
        whole = (fit for fit in fits if fit.is_whole and fit.fault.size is None and fit.positions > 1)
        return any(fit.after < min(max(fit.before / 10, _AT_NOISE), fit.before / 3) for fit in whole)

    def _is_settled(self) -> bool:
        best = self._best()
        return bool(best and best.share >= _CONVINCING and best.after <= max(_AT_NOISE, best.before / 5))

    def _best(self) -> FaultFit | None:
        def remainder(fit: FaultFit) -> float:
            handicap = 1 if fit.fault.size is None else 1 + _SIZE_GAIN
            return handicap * (max(fit.after, FAR_BELOW_NOISE) / fit.before) ** 2

        return min((fit for fit in self.fits if fit.is_whole), key=remainder, default=None)


@dataclass(frozen=True, slots=True)
class PromptSamples:
    screening: list[int]
    fitting: list[int]
    is_long: bool
    """Only long prompts show the error clearly, so each pass is dear."""


def choose_samples(run: RecordedRun, parameters: int) -> PromptSamples:
    """Prefer short prompts, and add a long one if its error is much larger than theirs."""
    spans = run.errors.spans
    sequences = {index: sequence_to_simulate(run, index) for index in spans}
    short = [index for index in spans if len(sequences[index].ids) <= _SHORT]
    error_by_line = np.zeros(len(run.oracle.top_ids))
    error_by_line[run.errors.lines] = np.nan_to_num(run.ratios)

    def best(indices: list[int], tokens: float) -> list[int]:
        chosen = select_sequences([sequences[index] for index in indices], int(tokens), error_by_line)
        return [index for index in indices if any(sequences[index] is each for each in chosen)]

    failed_short = [index for index in short if index in run.failed]
    in_short = run.ratio(np.isin(run.errors.prompts, failed_short))
    worse = [index for index in run.failed if index not in short and run.ratio(spans[index]) > 2 * in_short]
    worst = max((run.ratio(spans[index]) for index in worse), default=0)
    clear = [index for index in worse if run.ratio(spans[index]) >= min(worst / 2, _CONCLUSIVE)]
    long = sorted(clear, key=lambda index: len(sequences[index].ids))
    if long and in_short < _WEAK:
        # The shortest may reach the fault only in decoding. A slightly longer prompt shows what prefill does there too.
        reach, prompts = len(sequences[long[0]].ids), run.oracle.golden.prompts
        long.sort(key=lambda index: not reach <= len(prompts[index].prompt_ids) <= _SLIGHTLY_LONGER * reach)
        room = max(_FIT_WORK / parameters / len(sequences[long[0]].ids), 1)
        return PromptSamples(long[:1], long[: int(min(room, 2))] + best(short, _FEWEST_SCREENED), is_long=True)
    # A slight fault takes more positions to see than the prompts that it happened to fail.
    fitting = best(failed_short if in_short >= _WEAK else short, np.clip(_FIT_WORK / parameters, _SHORT, _MOST_FITTED))
    screening = best(failed_short, np.clip(_SCREEN_WORK / parameters, _FEWEST_SCREENED, _SHORT))
    more = long[:1] if in_short < _CONCLUSIVE else []
    return PromptSamples(screening, sorted({*fitting, *screening, *more}), is_long=False)


def _prompt_faults(reference: Reference) -> Iterator[SimulatedFault]:
    """A token is added to the prompt or dropped from it. Unlike the families, this needs the tokenizer."""

    def altered(words: str, alter: Callable[[list[int]], list[int]]) -> SimulatedFault:
        return SimulatedFault("prompt-tokens", lambda _: words, prompt=alter)

    sources = (reference.model.config.get_text_config(), reference.tokenizer)
    named = [getattr(source, name, None) for name in ("bos_token_id", "pad_token_id") for source in sources]
    ends = reference.job.eos_ids[:1]
    for token in dict.fromkeys([*(each for each in named if isinstance(each, int)), *ends, 0]):
        if 0 <= token < reference.vocab_size:
            yield altered(f"an extra token, ID {token}, is put before the prompt", partial(list.__add__, [token]))
    if ends:
        yield altered(f"the end token, ID {ends[0]}, is put after the prompt", lambda ids: ids + ends)
    yield altered("the prompt's first token is dropped", lambda ids: ids[1:])
    yield altered("the prompt's first token is doubled", lambda ids: ids[:1] + ids)
