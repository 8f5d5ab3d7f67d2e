"""Explaining a failure of a row whose golden is only published IDs, from a reference that is computed here."""

from dataclasses import replace

from parity.errors import CannotRun
from parity.explain.causes import Cause, Explanation, changed_code, changed_setting
from parity.explain.explainer import Runners, find_causes
from parity.explain.recorded_run import RecordedRun
from parity.run.measure import LoadedTarget
from parity.run.uncommitted import has_only_reported_ids, reference_margins, uncommitted_target
from parity.store.host.words import token
from parity.store.records.judgement import ReferenceMargin
from parity.store.records.receipt import Receipt
from parity.store.records.scores import Scores
from parity.store.records.trace import Output


def explain_reported(loaded: LoadedTarget, run: Receipt, runners: Runners, result: Explanation) -> bool:
    """Fill in the result's causes, and return whether that could be done from the margins and the built-in cases."""
    judgement = run.judgement
    codes = {problem.code for problem in judgement.problems if not problem.code.startswith("built-in-")}
    if not has_only_reported_ids(loaded) or run.verdict != "fail" or codes - {"divergence"}:
        return False
    try:
        margins = [each for each in judgement.margins if each.target == run.target]
        if runners.reference and not margins:
            margins = reference_margins(loaded, judgement, with_reports=False)
        causes = _built_in_causes(loaded, run, runners, result)
    except CannotRun as error:
        result.note_unchecked(f"Could not tell whether this is rounding, which takes the weights: {error}")
        return False
    if margins:
        causes.append(_by_margin(max(margins, key=lambda each: each.gap / each.limit)))
    if judgement.uncommitted and not (judgement.uncommitted.problems or judgement.uncommitted.inconclusive):
        result.notes.append("The same run passed the built-in cases, against a reference that is not committed.")
    if causes:
        result.rank([*causes, *changed_setting(result.differences), *changed_code(result.differences)])
    return bool(causes)


def _built_in_causes(loaded: LoadedTarget, run: Receipt, runners: Runners, result: Explanation) -> list[Cause]:
    stored, judgement = run.uncommitted, run.judgement.uncommitted
    if not (stored and judgement and judgement.problems and runners.reference):
        return []
    built_in = uncommitted_target(loaded, stored.suite)
    outputs = {each.index: Output.restored(each) for each in stored.outputs}
    scores = Scores.restored(stored.scores) if stored.scores else None
    recorded = RecordedRun(built_in.oracle, built_in.target, outputs, judgement, scores)
    find_causes(recorded, replace(runners, engine=runners.engine and built_in.engine), result)
    return result.causes


def _by_margin(found: ReferenceMargin) -> Cause:
    """Return the cause that the widest margin shows."""
    expected, actual = token(found.expected, found.expected_text), token(found.actual, found.actual_text)
    where, is_ahead = f"prompt {found.prompt}, position {found.position}", found.margin >= 0
    side = "above" if is_ahead else "below"
    evidence = f"in float32 the golden's {expected} is {abs(found.margin):.3g} nats {side} {actual}"
    if found.gap > abs(found.margin):
        evidence += f", and a third token is {found.gap:.3g} nats above the lower of them"
    evidence += f". Rounding in {found.dtype} can overturn up to {found.limit:.2g} nats there"
    if found.is_rounding:
        evidence += ". A small fault could flip the same tie, and IDs alone would not show it"
        return Cause("rounding", "the failure is a near-tie, which rounding can flip", evidence, where, "anchor")
    if is_ahead:
        return Cause("unknown", "the failure is not rounding, and the IDs do not show its cause", evidence, where)
    summary = "the failure is not rounding: the golden is not what the pinned model gives in float32"
    return Cause("artifact", summary, evidence, where, "anchor")
