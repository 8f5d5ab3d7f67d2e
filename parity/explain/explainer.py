"""Weighing the evidence on one run, starting with what is cheapest to obtain."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from parity.engines.base import Engine
from parity.explain.causes import Cause, Explanation, counted
from parity.explain.evidence import last_pass
from parity.explain.evidence.fingerprint_match import by_best_logprob, suspected
from parity.explain.evidence.flip_direction import by_direction, flips_in_words
from parity.explain.evidence.golden_consistency import contradictions
from parity.explain.evidence.output_defects import output_defects
from parity.explain.evidence.precision import COARSER
from parity.explain.evidence.unfaithful_files import file_faults
from parity.explain.evidence.wrong_prompts import TEXT_ENGINES, few_wrong_prompts
from parity.explain.experiments.golden_recheck import recheck
from parity.explain.numerical import NumericalExplainer
from parity.explain.recorded_run import RecordedRun
from parity.reference.capture import Calibration, calibrate
from parity.reference.model import Reference
from parity.store.host.console import note
from parity.store.records.row import Limits
from parity.store.workspace.goldens import oracle_path, quantized_path

_TOKEN_PROBLEMS = ("gap", "choices", "not-argmax", "missing-output")


@dataclass(frozen=True, slots=True)
class Runners:
    """The reference and the engine, where they may be run. Neither has been started."""

    reference: Reference | None = None
    engine: Callable[[], Engine] | None = None


class Explainer:
    def __init__(self, run: RecordedRun, runners: Runners, result: Explanation) -> None:
        self.run, self.runners, self.result = run, runners, result
        self.reference: Reference | None = None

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
        run = self.run = self._with_coarser_noise()
        changed, rebuilt = list(last_pass.changed(differences)), list(last_pass.rebuilt(differences))
        if not shown and not golden_faults and (rounding := self._rounding()):
            return [rounding, *changed, *rebuilt]
        numeric = [each for each in run.beyond_rounding if each.code not in _TOKEN_PROBLEMS]
        # After NaN or with the wrong files, the numbers say nothing more.
        numbers_are_useless = any(each.cause in ("non-finite", "artifact") for each in shown)
        misread = [] if numbers_are_useless else few_wrong_prompts(run)
        if misread and run.target.engine in TEXT_ENGINES:
            return [*misread, *shown, *golden_faults, *changed, *rebuilt]
        if (numeric or run.own_text) and not numbers_are_useless:
            shown += by_best_logprob(run) + by_direction(run)
        numerical = NumericalExplainer(run, self.result, None if golden_faults else self.reference, self.runners.engine)
        if run.has_logprobs and not numbers_are_useless and (numeric or not shown):
            shown += numerical.causes(trust_golden=not golden_faults)
        named = shown + golden_faults or misread
        if swapped := [each for each in changed if each.cause == "artifact"]:
            # Other files are the likelier reason for whatever the numbers show.
            certain = [each for each in named if each.cause == "artifact"]
            return [*certain, *swapped, *named, *changed, *rebuilt]
        return [*named, *changed, *([] if named else [self._unknown(numerical)]), *rebuilt]

    @property
    def _golden_path(self) -> str:
        row, target = self.result.row, self.result.target
        return quantized_path(row, target) if self.run.oracle.golden.quantization else oracle_path(row)

    def _recheck(self) -> list[Cause]:
        """Start the reference, and return a cause if it no longer gives the golden."""
        if reference := self.runners.reference:
            with self.result.noting_errors("check the golden against the reference"):
                note("checking the golden against the reference")
                reference.start()
                self.reference = reference
                found = recheck(self.run, reference, self._golden_path)
                self.result.reference_reproduces = not found.cause
                self.result.notes += [found.note] if found.note else []
                return [found.cause] if found.cause else []
        return []

    def _with_coarser_noise(self) -> RecordedRun:
        """Return the run with the noise of the dtypes below its own, which a check leaves out until it has failed."""
        oracle = self.run.oracle
        missing = [dtype for dtype in COARSER.get(self.run.target.dtype, ()) if dtype not in oracle.noise]
        if not (missing and self.reference and self.run.has_logprobs) or oracle.golden.quantization:
            return self.run
        more = calibrate(self.reference, oracle, Calibration(missing, (), accept_incomplete=True))
        return replace(self.run, oracle=replace(oracle, noise=oracle.noise | more.noise, ties=oracle.ties | more.ties))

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
            evidence = "neither the number nor the direction of its flips breaks a limit"
        else:
            evidence = "without log-probabilities a small fault would not show"
        if differing := sum(len(result.divergences) for result in run.judgement.prompts):
            evidence = f"the engine leaves the {run.judgement.against} at {counted(differing)}, but {evidence}"
        if self.result.differences:
            evidence += f". Since the last pass: {last_pass.listed(self.result.differences)}"
        within = "the target's own limits" if by_hand else "the reference's own noise"
        return Cause("rounding", f"all is within {within}", evidence, None, "anchor")

    def _unknown(self, numerical: NumericalExplainer) -> Cause:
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
            return numerical.unknown()
        return Cause("unknown", "the cause is not known", evidence)
