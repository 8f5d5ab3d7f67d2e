"""Naming the cause of one run. A detector is a function of the `Inquiry`, and a line in a list at the end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from parity.engines.base import Engine
from parity.explain.asking_again import bisect, repeat_requests
from parity.explain.causes import Explanation, changed_code, changed_setting, differences_text
from parity.explain.defects import file_faults, output_defects
from parity.explain.golden import contradictions, recheck
from parity.explain.likeness import (
    COARSER,
    FingerprintMatch,
    by_best_logprob,
    by_direction,
    fingerprint_matches,
    flips_in_words,
    lower_precision,
    suspected,
)
from parity.explain.positions import TEXT_ENGINES, ErrorPattern, Onset, error_pattern, few_wrong_prompts, onset_of
from parity.explain.recorded_run import RecordedRun
from parity.reference.capture import Calibration, calibrate
from parity.reference.edges import edges_of
from parity.reference.hf.engine import TransformersEngine
from parity.reference.model import Reference
from parity.store.host.console import note
from parity.store.host.words import count
from parity.store.records.judgement import Cause
from parity.store.records.row import Limits
from parity.store.workspace.goldens import oracle_path, quantized_path

if TYPE_CHECKING:
    from parity.explain.simulation.search import FaultSearch

_TOKEN_PROBLEMS = ("gap", "choices", "not-argmax", "missing-output")
_BETWEEN_REQUESTS = ("batching", "request-state", "prefix-cache")
_BLOCKWISE_TOKENS = 96


@dataclass(frozen=True, slots=True)
class Runners:
    """The reference and the engine, where they may be run. Neither has been started."""

    reference: Reference | None = None
    engine: Callable[[], Engine] | None = None


def find_causes(run: RecordedRun, runners: Runners, result: Explanation) -> None:
    """Fill in the result's causes, likeliest first."""
    inquiry = Inquiry(run, runners.engine, result)
    if unfaithful := list(file_faults(run)):
        result.rank(unfaithful + inquiry.defects)
        return
    try:
        inquiry.check_golden(runners.reference)
        result.rank(inquiry.first_found(DETECTORS))
    finally:
        if runners.reference:
            runners.reference.stop()


class Inquiry:
    """What the detectors know of a run. Whatever is dear to obtain is worked out when one first asks for it."""

    def __init__(self, run: RecordedRun, new_engine: Callable[[], Engine] | None, result: Explanation) -> None:
        self.run, self.new_engine, self.result = run, new_engine, result
        self.defects = list(output_defects(run))
        # After NaN or with the wrong files, the numbers say nothing more.
        self.numbers_count = not any(each.cause in ("non-finite", "artifact") for each in self.defects)
        self.changed, self.rebuilt = list(changed_setting(result.differences)), list(changed_code(result.differences))
        self.golden_faults: list[Cause] = []
        self.reference: Reference | None = None
        """Started, if it may be run and still gives the golden."""
        self.search: FaultSearch | None = None

    def first_found(self, detectors: "Sequence[Callable[[Inquiry], list[Cause]]]") -> list[Cause]:
        for detect in detectors:
            if causes := detect(self):
                return causes
        return []

    def check_golden(self, reference: Reference | None) -> None:
        """Look for a fault in the golden itself, and start the reference unless its file already shows one."""
        row, target = self.result.row, self.result.target
        path = quantized_path(row, target) if self.run.oracle.golden.quantization else oracle_path(row)
        self.golden_faults = list(contradictions(self.run, path))
        if self.golden_faults or not reference:
            return
        with self.result.noting_errors("check the golden against the reference"):
            note("checking the golden against the reference")
            reference.start()
            self.reference = reference
            self.golden_faults = recheck(self.run, reference, path, self.result.notes)
            self.result.reference_reproduces = not self.golden_faults
        self._add_coarser_noise()
        if self.golden_faults:
            self.reference = None

    def _add_coarser_noise(self) -> None:
        """Measure the noise of the dtypes below the run's own, which a check leaves out until it has failed."""
        oracle = self.run.oracle
        missing = [dtype for dtype in COARSER.get(self.run.target.dtype, ()) if dtype not in oracle.noise]
        if missing and self.reference and self.run.has_logprobs and not oracle.golden.quantization:
            more = calibrate(self.reference, oracle, Calibration(missing, (), accept_incomplete=True))
            oracle = replace(oracle, noise=oracle.noise | more.noise, ties=oracle.ties | more.ties)
            self.run = replace(self.run, oracle=oracle)

    @cached_property
    def misread(self) -> list[Cause]:
        return few_wrong_prompts(self.run) if self.numbers_count else []

    @cached_property
    def named(self) -> list[Cause]:
        """The faults that the engine's output and the golden show."""
        run, shown = self.run, list(self.defects)
        numeric = [each for each in run.beyond_rounding if each.code not in _TOKEN_PROBLEMS]
        if self.numbers_count and (numeric or run.own_text):
            shown += by_best_logprob(run) + by_direction(run)
        if self.numbers_count and run.has_logprobs and (numeric or not shown):
            shown += _numerical_faults(self)
        return shown + self.golden_faults or self.misread

    @cached_property
    def matches(self) -> list[FingerprintMatch]:
        return fingerprint_matches(self.run)

    @cached_property
    def onset(self) -> Onset | None:
        # An error that one prompt's tokens cause also vanishes when that prompt is cut, as if its length mattered.
        return None if few_wrong_prompts(self.run) else onset_of(self.run)

    @cached_property
    def pattern(self) -> ErrorPattern | None:
        return error_pattern(self.run, self.onset)

    @property
    def may_be_arithmetic(self) -> bool:
        return not (self.pattern and self.pattern.is_decisive)

    @cached_property
    def wrong_block(self) -> list[Cause]:
        """This needs the engine's copy of the weights beside the reference's, which is slow if it has to be spread."""
        if not (self.reference and self.new_engine):
            return []
        with self.result.noting_errors("compare the engine block by block"):
            engine = self.new_engine()
            if isinstance(engine, TransformersEngine):
                from parity.explain.layers.entry import first_wrong_part

                note("comparing block by block")
                engine.may_spread = not (self.matches and self.matches[0].is_close)
                spans = self.run.errors.spans
                worst = self.run.oracle.golden.prompts[max(spans, key=lambda index: self.run.ratio(spans[index]))]
                ids = (worst.prompt_ids + worst.ids)[:_BLOCKWISE_TOKENS]
                with engine, engine.numerics():
                    wrong = first_wrong_part(self.reference, engine.model, engine.job.target.dtype, ids)
                if wrong:
                    return [wrong]
                self.result.notes.append("Given its input, each block and norm of the engine is right.")
        return []

    def started_search(self, reference: Reference) -> "FaultSearch":
        from parity.explain.simulation.search import FaultSearch

        if not self.search:
            self.search = FaultSearch(self.run, reference, self.onset)
            self.search.try_fingerprints(self.matches)
        return self.search


def _only_rounding(inquiry: Inquiry) -> list[Cause]:
    run, differences = inquiry.run, inquiry.result.differences
    if inquiry.defects or inquiry.golden_faults or not run.outputs:
        return []
    if any(problem.code != "divergence" for problem in run.problems) or run.beyond_rounding:
        return []
    if suspected(run) or (run.oracle.has_floats and not run.bounds):
        return []  # no measured noise shows that the error is only rounding
    if run.has_logprobs and run.target.limits.drift:
        evidence = f"the drift is {run.errors.drift():.2g} nats, and breaks none of the limits that were set by hand"
    elif run.has_logprobs:
        evidence = f"the error is {run.ratio():.2f} times the noise of {run.target.dtype} and breaks no limit"
    elif run.own_text:
        evidence = "neither the number nor the direction of its flips breaks a limit"
    else:
        evidence = "without log-probabilities a small fault would not show"
    if differing := sum(len(result.divergences) for result in run.judgement.prompts):
        evidence = f"the engine leaves the {run.judgement.against} at {count(differing, 'position')}, but {evidence}"
    if differences:
        evidence += f". Since the last pass: {differences_text(differences)}"
    within = "the target's own limits" if run.target.limits != Limits() else "the reference's own noise"
    return [Cause("rounding", f"all is within {within}", evidence, None, "anchor"), *inquiry.changed, *inquiry.rebuilt]


def _misread_text(inquiry: Inquiry) -> list[Cause]:
    if not (inquiry.misread and inquiry.run.target.engine in TEXT_ENGINES):
        return []
    return inquiry.misread + inquiry.defects + inquiry.golden_faults + inquiry.changed + inquiry.rebuilt


def _other_files(inquiry: Inquiry) -> list[Cause]:
    """Files that changed since the last pass are the likelier reason for whatever the numbers show."""
    if not any(each.cause == "artifact" for each in inquiry.changed):
        return []
    causes = inquiry.named + inquiry.changed + inquiry.rebuilt
    return sorted(causes, key=lambda each: each.cause != "artifact")


def _named_fault(inquiry: Inquiry) -> list[Cause]:
    return inquiry.named + inquiry.changed + inquiry.rebuilt if inquiry.named else []


def _unknown(inquiry: Inquiry) -> list[Cause]:
    run, summary, where = inquiry.run, "the cause is not known", None
    broken = [each for each in run.problems if each.prompt is None and each not in run.beyond_rounding]
    if broken and not (run.has_logprobs and run.beyond_rounding):
        summary = "the engine failed without a wrong number to go by"
        evidence = f"{broken[0].code}: {broken[0].message.splitlines()[0].removesuffix(' Its log ends:')}"
    elif not run.has_logprobs:
        side = "engine" if run.oracle.has_floats else "oracle"
        evidence = flips_in_words(run) or f"the {side} has no log-probabilities, and the IDs alone fit no pattern"
    else:
        failed = run.ratio(run.failed_positions)
        evidence = f"the error is {failed:.3g} times the noise where it failed, and fits no known fault or pattern"
        if inquiry.onset:
            evidence += f". Short sequences are right: {inquiry.onset.evidence}"
            where = inquiry.onset.where
        if inquiry.search and inquiry.search.lead:
            evidence += f". The nearest fault is that {inquiry.search.lead}"
        elif not inquiry.search and inquiry.matches and (nearest := inquiry.matches[0]).share and nearest.is_evident:
            evidence += f". It looks in part as if {nearest.text} (r = {nearest.match.r:.2f})"
    return [*inquiry.changed, Cause("unknown", summary, evidence, where), *inquiry.rebuilt]


def _numerical_faults(inquiry: Inquiry) -> list[Cause]:
    """Return the fault behind an error in the log-probabilities, together with the first block that goes wrong."""
    block = inquiry.wrong_block  # first, since a detector may stop the reference
    found = inquiry.first_found(NUMERICAL_DETECTORS)
    if not found or found[0].cause in ("precision", "layer"):
        found = [each.cause for each in suspected(inquiry.run)] + found
    # A fault of the whole model also spoils the first block, which is then not the news.
    if found and found[0].cause != "layer":
        return found + block
    if found and block and found[0].where == block[0].where:
        return [replace(found[0], evidence=f"{found[0].evidence}; {block[0].evidence}")]
    return block + found


def _evident_precision(inquiry: Inquiry) -> list[Cause]:
    return list(lower_precision(inquiry.run, on_size_alone=False))


def _nearest_fingerprint(inquiry: Inquiry) -> list[Cause]:
    """Return the nearest fingerprint's fault if it is enough, unless a simulation finds otherwise."""
    if not (inquiry.matches and inquiry.matches[0].is_close):
        return []
    nearest = inquiry.matches[0]
    if nearest.cause.cause in ("sampler", "precision") or not inquiry.reference:
        return [nearest.cause]
    with inquiry.result.noting_errors("try faults on the reference"):
        search = inquiry.started_search(inquiry.reference)
        found = search.cause
        if found and (found.cause, found.where) == (nearest.cause.cause, nearest.cause.where):
            return [replace(found, evidence=f"{nearest.cause.evidence}; {found.evidence}")]
        # A fingerprint covers more positions than a simulation, so it can see a slighter fault.
        if found or not nearest.is_whole or not search.is_within_limit:
            return [found] if found else []
    return [nearest.cause]


def _output_head(inquiry: Inquiry) -> list[Cause]:
    if inquiry.reference and inquiry.may_be_arithmetic:
        from parity.explain.simulation.output_head import wrong_head

        with inquiry.result.noting_errors("check the output head"):
            if found := wrong_head(inquiry.run, inquiry.reference.model):
                return [found]
    return []


def _simulated_fault(inquiry: Inquiry) -> list[Cause]:
    if inquiry.reference and inquiry.may_be_arithmetic:
        with inquiry.result.noting_errors("try faults on the reference"):
            search = inquiry.started_search(inquiry.reference)
            search.try_the_rest()
            if search.cause:
                return [search.cause]
            if search.untried:
                inquiry.result.notes.append(
                    f"The search reached its bound after {search.tried} faults, and left {search.untried} untried."
                )
    return []


def _length(inquiry: Inquiry) -> list[Cause]:
    """Bisect for the length at which the error begins, and return what begins there."""
    if inquiry.golden_faults or inquiry.pattern:
        return []
    reference, search = inquiry.reference, inquiry.search
    if inquiry.onset and reference and inquiry.new_engine:
        with inquiry.result.noting_errors("bisect for the length at which the error begins"):
            engine = inquiry.new_engine()
            if engine.resumable:
                note("bisecting for the length at which the error begins")
                with engine:
                    inquiry.onset = bisect(inquiry.run, reference.model, engine, inquiry.onset)
    onset = inquiry.onset
    if not onset:
        return []
    if search and onset.is_exact:
        with inquiry.result.noting_errors("try faults on the reference"):
            search.try_length(onset.right)
            if found := search.cause:
                return [replace(found, evidence=f"{onset.evidence}; {found.evidence}")]
    found = onset.cause(edges_of(reference.model.config) if reference else inquiry.run.oracle.golden.edges)
    return [found] if found else []


def _positions(inquiry: Inquiry) -> list[Cause]:
    """Test on the engine what the error's positions suggest, since they can be a coincidence."""
    if inquiry.golden_faults:
        return []
    suggested, trial = [inquiry.pattern.cause] if inquiry.pattern else [], None
    if inquiry.new_engine:
        if inquiry.reference:
            inquiry.reference.stop()  # the engine may need its memory
        with inquiry.result.noting_errors("ask the engine again"):
            trial = repeat_requests(inquiry.run, inquiry.new_engine) if inquiry.new_engine().resumable else None
    if not trial:
        return suggested
    if not trial.cause:
        inquiry.result.notes.append(trial.note)
        return [each for each in suggested if not (trial.wrong_alone and each.cause in _BETWEEN_REQUESTS)]
    for each in suggested:
        # A prompt that is repeated, or batched with a similar one, also meets the prefix cache.
        if each.cause == "prefix-cache":
            return [replace(each, evidence=f"{each.evidence}; {trial.cause.evidence}")]
        if each.cause == trial.cause.cause:
            return [replace(trial.cause, evidence=f"{trial.cause.evidence}; {each.evidence}")]
    return [trial.cause]


def _int8_weights(inquiry: Inquiry) -> list[Cause]:
    return [each.cause for each in inquiry.matches[:1] if each.is_int8]


def _likely_precision(inquiry: Inquiry) -> list[Cause]:
    if inquiry.golden_faults or inquiry.wrong_block:
        return []
    return list(lower_precision(inquiry.run, on_size_alone=True))


DETECTORS = (_only_rounding, _misread_text, _other_files, _named_fault, _unknown)
"""The first of these that finds anything gives the explanation."""
NUMERICAL_DETECTORS = (
    _evident_precision,
    _nearest_fingerprint,
    _output_head,
    _simulated_fault,
    _length,
    _positions,
    _int8_weights,
    _likely_precision,
)
"""The same for an error in the log-probabilities. Clear evidence comes first, and then the experiments."""
