"""Weighing the evidence on one run, starting with what is cheapest to obtain."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from parity.engines.base import Engine
from parity.engines.hf.engine import TransformersEngine
from parity.errors import ParityError, brief
from parity.explain.causes import Cause, Explanation, counted
from parity.explain.evidence import last_pass
from parity.explain.evidence.error_positions import error_pattern
from parity.explain.evidence.fingerprint_match import FingerprintMatch, by_best_logprob, fingerprint_matches, suspected
from parity.explain.evidence.flip_direction import by_direction, flips_in_words
from parity.explain.evidence.golden_consistency import contradictions
from parity.explain.evidence.output_defects import output_defects
from parity.explain.evidence.precision import lower_precision
from parity.explain.evidence.unfaithful_files import file_faults
from parity.explain.evidence.wrong_prompts import TEXT_ENGINES, few_wrong_prompts
from parity.explain.experiments.golden_recheck import recheck
from parity.explain.experiments.repeat_requests import repeat_requests
from parity.explain.recorded_run import RecordedRun, is_enough
from parity.host.console import note, step
from parity.reference.model import Reference
from parity.schema.row import Limits
from parity.workspace.goldens import oracle_path, quantized_path

_NEAR_MISS_SHARE = 0.2
_BLOCKWISE_TOKENS = 96
_TOKEN_PROBLEMS = ("gap", "choices", "not-argmax", "missing-output")
_BETWEEN_REQUESTS = ("batching", "request-state")


@dataclass(frozen=True, slots=True)
class Runners:
    """The reference and the engine, where they may be run. Neither has been started."""

    reference: Reference | None = None
    engine: Callable[[], Engine] | None = None


class Explainer:
    def __init__(self, run: RecordedRun, runners: Runners, result: Explanation) -> None:
        self.run, self.runners, self.result = run, runners, result
        self.reference: Reference | None = None
        self.near_misses: list[str] = []

    def conclude(self) -> None:
        """Fill in the result's causes, likeliest first."""
        try:
            causes = self._causes()
        finally:
            if self.reference:
                self.reference.stop()
        seen: dict[str, Cause] = {}
        for cause in causes:
            seen.setdefault(cause.cause, cause)
        self.result.causes = list(seen.values())

    def _causes(self) -> list[Cause]:
        run, differences = self.run, self.result.differences
        shown = list(output_defects(run))
        if unfaithful := file_faults(run):
            return [*unfaithful, *shown]
        golden_faults = list(contradictions(run, self._golden_path)) or self._recheck()
        changed, rebuilt = list(last_pass.changed(differences)), list(last_pass.rebuilt(differences))
        if not shown and not golden_faults and (rounding := self._rounding()):
            return [rounding, *changed, *rebuilt]
        numeric = [each for each in run.beyond_rounding if each.code not in _TOKEN_PROBLEMS]
        # After NaN or with the wrong files, the numbers say nothing more.
        numbers_are_useless = any(each.cause in ("non-finite", "artifact") for each in shown)
        misread = few_wrong_prompts(run)
        if misread and run.target.engine in TEXT_ENGINES and not numbers_are_useless:
            return [*misread, *shown, *golden_faults, *changed, *rebuilt]
        if numeric and not numbers_are_useless:
            shown += by_best_logprob(run) + by_direction(run)
        if run.has_logprobs and not numbers_are_useless and (numeric or not shown):
            shown += self._faults(trust_reference=not golden_faults)
        named = shown + golden_faults or misread
        if swapped := [each for each in changed if each.cause == "artifact"]:
            # Other files are the likelier reason for whatever the numbers show.
            certain = [each for each in named if each.cause == "artifact"]
            return [*certain, *swapped, *named, *changed, *rebuilt]
        return [*named, *changed, *([] if named else [self._unknown()]), *rebuilt]

    @property
    def _golden_path(self) -> str:
        row, target = self.result.row, self.result.target
        return quantized_path(row, target) if self.run.oracle.golden.quantization else oracle_path(row)

    @contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        """Turn an error in one source of evidence into a note in the result, so that the others still count."""
        try:
            with step(f"trying to {what}"):
                yield
        except ParityError as error:
            self.result.notes.append(f"Could not {what}: {str(error).splitlines()[0]}")
        except Exception as error:  # an unusual architecture fails in its own way
            self.result.notes.append(f"Could not {what} ({brief(error)}).")

    def _recheck(self) -> list[Cause]:
        """Start the reference, and return a cause if it no longer gives the golden."""
        if reference := self.runners.reference:
            with self._optional("check the golden against the reference"):
                note("checking the golden against the reference")
                reference.start()
                self.reference = reference
                found = recheck(self.run, reference, self._golden_path)
                self.result.reference_reproduces = not found.cause
                self.result.notes += [found.note] if found.note else []
                return [found.cause] if found.cause else []
        return []

    def _rounding(self) -> Cause | None:
        """Return rounding as the cause, if nothing in the run goes beyond it."""
        run = self.run
        if any(problem.code != "divergence" for problem in run.problems) or run.beyond_rounding or not run.outputs:
            return None
        if suspected(run) or (run.oracle.has_floats and not run.bounds):
            return None  # no measured noise shows that the error is only rounding
        by_hand = run.target.limits != Limits()
        if run.has_logprobs and run.target.limits.drift:
            evidence = (
                f"the drift is {run.errors.drift():.2g} nats, and breaks none of the limits that were set by hand"
            )
        elif run.has_logprobs:
            evidence = f"the error is {run.ratio():.2f} times the noise of {run.target.dtype} and breaks no limit"
        elif run.own_text:
            evidence = "neither the mean gap nor the direction of its flips breaks a limit"
        else:
            evidence = "without log-probabilities a small fault would not show"
        if differing := sum(len(result.divergences) for result in run.judgement.prompts):
            evidence = f"the engine leaves the {run.judgement.against} at {counted(differing)}, but {evidence}"
        if self.result.differences:
            evidence += f". Since the last pass: {last_pass.listed(self.result.differences)}"
        within = "the target's own limits" if by_hand else "the reference's own noise"
        return Cause("rounding", f"all is within {within}", evidence, None, "anchor")

    def _faults(self, *, trust_reference: bool) -> list[Cause]:
        """Return the numerical faults that best account for the error."""
        run, matches = self.run, fingerprint_matches(self.run)
        reference = self.reference if trust_reference else None
        blockwise = self._blockwise(reference, may_spread=not (matches and matches[0].complete)) if reference else []
        if narrower := list(lower_precision(run, on_size_alone=False)):
            found = narrower
        elif matches and matches[0].complete:
            found = [self._sized(matches[0], reference)]
        else:
            found = self._searched(matches, reference) if trust_reference else []
            found = found or [each.cause for each in matches[:1] if each.is_enough]
            found = found or list(lower_precision(run, on_size_alone=trust_reference and not blockwise))
        if not found or found[0].cause in ("precision", "layer"):
            found = [self._sized(each, reference) for each in suspected(run)] + found
        # A fault of the whole model also spoils the first block, which is then not the news.
        if found and found[0].cause != "layer":
            return found + blockwise
        if found and blockwise and found[0].where == blockwise[0].where:
            return [replace(found[0], evidence=f"{found[0].evidence}; {blockwise[0].evidence}")]
        return blockwise + found

    def _sized(self, matched: FingerprintMatch, reference: Reference | None) -> Cause:
        """Return a matched fingerprint's cause, with its size measured on the reference if possible."""
        if reference:
            from parity.explain.simulation.search import measure_size

            with self._optional("measure the fault's size on the reference"):
                if (fit := measure_size(self.run, reference, matched)) and fit.after < fit.before:
                    return replace(fit.cause, evidence=f"{matched.cause.evidence}; {fit.cause.evidence}")
        return matched.cause

    def _searched(self, matches: list[FingerprintMatch], reference: Reference | None) -> list[Cause]:
        """Simulate faults on the reference, and fall back on the positions at which the error occurs."""
        seen = error_pattern(self.run)
        if reference and not (seen and seen.is_decisive):
            from parity.explain.simulation.search import search

            with self._optional("try faults on the reference"):
                fits = search(self.run, reference, matches)
                if fits and is_enough(fits[0].share):
                    return [fits[0].cause]
                self.near_misses += [
                    f"{fit.cause.summary} ({fit.share:.0%})" for fit in fits[:1] if fit.share >= _NEAR_MISS_SHARE
                ]
        return self._tested([seen.cause] if seen else [])

    def _tested(self, patterns: list[Cause]) -> list[Cause]:
        """Test the causes that the error's positions suggest on the engine, since they can be a coincidence."""
        if self.runners.engine:
            if self.reference:
                self.reference.stop()  # the engine may need its memory
            with self._optional("ask the engine again"):
                if (engine := self.runners.engine()).resumable and (trial := repeat_requests(self.run, engine)):
                    if trial.cause:
                        same = [each.evidence for each in patterns if each.cause == trial.cause.cause]
                        return [replace(trial.cause, evidence="; ".join([trial.cause.evidence, *same]))]
                    self.result.notes.append(trial.note)
                    return [each for each in patterns if not (trial.wrong_alone and each.cause in _BETWEEN_REQUESTS)]
        return patterns

    def _blockwise(self, reference: Reference, *, may_spread: bool) -> list[Cause]:
        """This needs the engine's copy of the weights beside the reference's, which is slow if it has to be spread."""
        with self._optional("compare the engine block by block"):
            if self.runners.engine and isinstance(engine := self.runners.engine(), TransformersEngine):
                from parity.explain.experiments.blockwise import compare, first_wrong

                note("comparing block by block")
                engine.may_spread = may_spread
                prompts = self.run.oracle.golden.prompts
                spans = self.run.errors.spans
                worst = prompts[max(spans, key=lambda index: self.run.ratio(spans[index]))]
                with engine, engine.numerics():
                    parts = compare(reference.model, engine.model, (worst.prompt_ids + worst.ids)[:_BLOCKWISE_TOKENS])
                if wrong := first_wrong(parts):
                    return [wrong]
                self.result.notes.append(f"Fed the reference's input, each of {len(parts)} blocks and norms is right.")
        return []

    def _unknown(self) -> Cause:
        run = self.run
        if broken := [each for each in run.problems if each.prompt is None and each not in run.beyond_rounding]:
            evidence = f"{broken[0].code}: {broken[0].message.splitlines()[0].removesuffix(' Its log ends:')}"
            if not run.has_logprobs or not run.beyond_rounding:
                return Cause("unknown", "the engine failed without a wrong number to go by", evidence)
        if not run.has_logprobs and (flips := flips_in_words(run)):
            evidence = flips
        elif not run.has_logprobs:
            side = "engine" if run.oracle.has_floats else "oracle"
            evidence = f"the {side} has no log-probabilities, and the IDs alone fit no pattern"
        else:
            evidence = f"the error is {run.ratio():.3g} times the noise, and fits no known fault or pattern"
            evidence += "".join(
                f". The nearest, by the share that it accounts for: {near_miss}" for near_miss in self.near_misses
            )
        return Cause("unknown", "the cause is not known", evidence)
