"""Finding the fault behind an error in the log-probabilities."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from parity.engines.base import Engine
from parity.explain.causes import Cause, Explanation
from parity.explain.evidence.error_positions import error_pattern
from parity.explain.evidence.fingerprint_match import fingerprint_matches, suspected
from parity.explain.evidence.onset import onset_of
from parity.explain.evidence.precision import lower_precision
from parity.explain.evidence.wrong_prompts import few_wrong_prompts
from parity.explain.experiments.repeat_requests import repeat_requests
from parity.explain.recorded_run import RecordedRun
from parity.reference.edges import edges_of
from parity.reference.hf.engine import TransformersEngine
from parity.reference.model import Reference
from parity.store.host.console import note

if TYPE_CHECKING:
    from parity.explain.simulation.search import FaultSearch

_BLOCKWISE_TOKENS = 96
_BETWEEN_REQUESTS = ("batching", "request-state", "prefix-cache")


@dataclass
class NumericalExplainer:
    run: RecordedRun
    result: Explanation
    reference: Reference | None
    """Started, if it may be run and still gives the golden."""
    new_engine: Callable[[], Engine] | None

    def __post_init__(self) -> None:
        self.matches = fingerprint_matches(self.run)
        # An error that one prompt's tokens cause also vanishes when that prompt is cut, as if its length mattered.
        self.onset = None if few_wrong_prompts(self.run) else onset_of(self.run)
        self.search: FaultSearch | None = None

    def causes(self, *, trust_golden: bool) -> list[Cause]:
        """Return the numerical faults that account for the error."""
        run = self.run
        blockwise = self._blockwise(self.reference) if self.reference else []
        found = list(lower_precision(run, on_size_alone=False)) or self._by_fingerprint()
        if not found and trust_golden:
            found = self._searched()
        found = found or [each.cause for each in self.matches[:1] if each.is_int8]
        found = found or list(lower_precision(run, on_size_alone=trust_golden and not blockwise))
        if not found or found[0].cause in ("precision", "layer"):
            found = [each.cause for each in suspected(run)] + found
        # A fault of the whole model also spoils the first block, which is then not the news.
        if found and found[0].cause != "layer":
            return found + blockwise
        if found and blockwise and found[0].where == blockwise[0].where:
            return [replace(found[0], evidence=f"{found[0].evidence}; {blockwise[0].evidence}")]
        return blockwise + found

    def unknown(self) -> Cause:
        """Return what is known of an error that no fault accounts for."""
        failed = self.run.ratio(self.run.failed_positions)
        evidence = f"the error is {failed:.3g} times the noise where it failed, and fits no known fault or pattern"
        if self.onset:
            evidence += f". Short sequences are right: {self.onset.evidence}"
        if self.search and (lead := self.search.lead):
            evidence += f". The nearest fault is that {lead}"
        return Cause("unknown", "the cause is not known", evidence, self.onset.where if self.onset else None)

    def _by_fingerprint(self) -> list[Cause]:
        """Return the nearest fingerprint's fault if it is enough, unless a simulation finds otherwise."""
        if not (self.matches and (nearest := self.matches[0]).is_close):
            return []
        if nearest.cause.cause in ("sampler", "precision") or not self.reference:
            return [nearest.cause]
        with self.result.noting_errors("try faults on the reference"):
            search = self._started_search(self.reference)
            if (found := search.cause) and (found.cause, found.where) == (nearest.cause.cause, nearest.cause.where):
                return [replace(found, evidence=f"{nearest.cause.evidence}; {found.evidence}")]
            # A fingerprint covers more positions than a simulation, so it can see a slighter fault.
            if found or not nearest.is_whole or not search.is_within_limit:
                return [found] if found else []
        return [nearest.cause]

    def _started_search(self, reference: Reference) -> "FaultSearch":
        from parity.explain.simulation.search import FaultSearch

        if not self.search:
            self.search = FaultSearch(self.run, reference, self.onset)
            self.search.try_fingerprints(self.matches)
        return self.search

    def _searched(self) -> list[Cause]:
        """Simulate faults on the reference, and fall back on the positions at which the error occurs."""
        pattern = error_pattern(self.run, self.onset)
        if not (pattern and pattern.is_decisive):
            if self.reference and (found := self._wrong_head(self.reference) or self._simulated(self.reference)):
                return [found]
            if not pattern and (found := self._by_length()):
                return [found]
        return self._tested([pattern.cause] if pattern else [])

    def _wrong_head(self, reference: Reference) -> Cause | None:
        from parity.explain.experiments.output_head import wrong_head

        with self.result.noting_errors("check the output head"):
            return wrong_head(self.run, reference.model)
        return None

    def _simulated(self, reference: Reference) -> Cause | None:
        with self.result.noting_errors("try faults on the reference"):
            search = self._started_search(reference)
            search.try_the_rest()
            if search.untried and not search.cause:
                self.result.notes.append(
                    f"The search reached its bound after {search.tried} faults, and left {search.untried} untried."
                )
            return search.cause
        return None

    def _by_length(self) -> Cause | None:
        """Bisect for the length at which the error begins, and return what begins there."""
        if self.onset and self.reference and self.new_engine:
            from parity.explain.experiments.bisection import bisect

            with self.result.noting_errors("bisect for the length at which the error begins"):
                if (engine := self.new_engine()).resumable:
                    note("bisecting for the length at which the error begins")
                    with engine:
                        self.onset = bisect(self.run, self.reference.model, engine, self.onset)
        if not self.onset:
            return None
        if self.search and self.onset.is_exact:
            with self.result.noting_errors("try faults on the reference"):
                self.search.try_length(self.onset.right)
                if found := self.search.cause:
                    return replace(found, evidence=f"{self.onset.evidence}; {found.evidence}")
        return self.onset.cause(
            edges_of(self.reference.model.config) if self.reference else self.run.oracle.golden.edges
        )

    def _tested(self, patterns: list[Cause]) -> list[Cause]:
        """Test the causes that the error's positions suggest on the engine, since they can be a coincidence."""
        if not self.new_engine:
            return patterns
        if self.reference:
            self.reference.stop()  # the engine may need its memory
        with self.result.noting_errors("ask the engine again"):
            if self.new_engine().resumable and (trial := repeat_requests(self.run, self.new_engine)):
                if not trial.cause:
                    self.result.notes.append(trial.note)
                    return [each for each in patterns if not (trial.wrong_alone and each.cause in _BETWEEN_REQUESTS)]
                for each in patterns:
                    # A prompt that is repeated, or batched with a similar one, also meets the prefix cache.
                    if each.cause == "prefix-cache":
                        return [replace(each, evidence=f"{each.evidence}; {trial.cause.evidence}")]
                    if each.cause == trial.cause.cause:
                        return [replace(trial.cause, evidence=f"{trial.cause.evidence}; {each.evidence}")]
                return [trial.cause]
        return patterns

    def _blockwise(self, reference: Reference) -> list[Cause]:
        """This needs the engine's copy of the weights beside the reference's, which is slow if it has to be spread."""
        with self.result.noting_errors("compare the engine block by block"):
            if self.new_engine and isinstance(engine := self.new_engine(), TransformersEngine):
                from parity.explain.experiments.blockwise import first_wrong_part

                note("comparing block by block")
                engine.may_spread = not (self.matches and self.matches[0].is_close)
                prompts = self.run.oracle.golden.prompts
                spans = self.run.errors.spans
                worst = prompts[max(spans, key=lambda index: self.run.ratio(spans[index]))]
                ids = (worst.prompt_ids + worst.ids)[:_BLOCKWISE_TOKENS]
                with engine, engine.numerics():
                    wrong = first_wrong_part(reference, engine.model, engine.job.target.dtype, ids)
                if wrong:
                    return [wrong]
                self.result.notes.append("Given its input, each block and norm of the engine is right.")
        return []
