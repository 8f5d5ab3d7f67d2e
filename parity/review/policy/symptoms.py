"""What makes two failures the same failure.

A failure is known by its symptoms, and `is_same_failure` alone decides whether a run repeats an earlier one.
`alike_groups` gathers findings whose symptoms suggest one cause. That saves work, and never makes a failure known.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from parity.review.log.event_log import Finding
from parity.store.records.judgement import PromptResult
from parity.store.records.receipt import Receipt
from parity.store.records.review import Symptom
from parity.store.workspace.row_kind import kind_of

_CODES_WITH_A_POSITION = ("divergence", "not-argmax", "short-output", "long-output", "bad-id", "prompt-tokens")
_NUMERICAL = "numerical"
"""Stands for every check of a model's numbers. Which one fires, and where, varies with the machine and the release."""
_FITTED = ("sampler", "unfaithful", "batching", "prefix-cache", "request-state")
"""A stage words these causes by what fits that run's random replies best, so only their names tell them apart."""
_LOG_LINE = "\n  | "
_TRACEBACK_FRAME = re.compile(r'^ +File ".*(\n    .*)*', re.MULTILINE)
_NAMES_A_CAUSE = re.compile(
    r"error|exception|fatal|panic|assert|abort|\bfault|segfault|fail|out of|cannot|can't|could not|unable|invalid"
    r"|unexpected|unknown|unsupported|missing|not found|no such|denied|illegal|overflow|mismatch",
    re.IGNORECASE,
)
_VARIES = re.compile(
    r"""
      \x1b\[[0-9;]*m                                                  # a colour
    | \b(Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|AM|PM)\b
    | (?<![^\s'"(\[=])[^\s'"(\[=]*[/\\][^\s'"]*                       # a path or a URL
    | (?<![\w-])(?=[\w-]*\d)[\w-]*([0-9a-f]{8}|[^\W_]{16})[\w-]*      # a long ID
    | \b(?=[a-f]+\d)[0-9a-f]+\b                                       # a short one
    | (?<!signal\ )(\b\d\w*|(?<=[^\W\d])\d+)                          # a number, address or time
      (\ ([kKMGT]i?B|B|bytes?|[mun]?s|seconds?|minutes?)\b)?          # and its unit
    | \b\w+\.\.\.                                                     # a word that was cut short
    """,
    re.VERBOSE,
)


_MAX_GROWTH = 2
"""How many times larger than at first the error of a known failure may be."""
_CLEAR_MARGIN = 0.5
"""Rounding differs between machines, but overturns no margin of this many nats."""
FailureKind = frozenset[tuple[str, str]]


def is_same_failure(earlier: Finding | Receipt, receipt: Receipt) -> bool:
    """Return whether a run has an earlier failure's symptoms in the cases that ran, and is not much worse."""
    if isinstance(earlier, Finding):
        expected, first = set(first_symptoms(earlier)), earlier.opening_receipt()
    else:
        expected, first = set(symptoms_of(earlier)), earlier
    if receipt.partial:
        judgement = receipt.judgement
        ran = {None, *(each.case for each in judgement.prompts), *(each.case for each in judgement.problems)}
        expected = {symptom for symptom in expected if symptom.case in ran}
    return expected == set(symptoms_of(receipt)) and not (first and is_worse(first, receipt))


def is_worse(first: Receipt, later: Receipt) -> bool:
    """Return whether a run is much further from its reference than the first failure was, or in another place."""
    before, after = _prompts(first), _prompts(later)
    if not before:  # a kernel's error is known only by its checks
        was, now = (max((check.used for check in run.judgement.checks), default=0) for run in (first, later))
        return was > 1 and now > _MAX_GROWTH * was
    if not any(_is_numerical(later, problem.code) for problem in later.judgement.problems):
        return False
    # A prompt that was right has only noise, which may well double on another machine.
    least = max(each.drift or 0 for each in before.values()) / 10
    for name in before.keys() & after.keys():
        old, new = before[name], after[name]
        if old.drift is not None and (new.drift or 0) > _MAX_GROWTH * max(old.drift, least):
            return True
        wrong = {(each.position, each.actual) for each in new.divergences if (each.margin or 0) > _CLEAR_MARGIN}
        if first.abridges and old.first:  # it keeps only the first divergence
            wrong = {each for each in wrong if each[0] <= old.first.position}
        if wrong - {(each.position, each.actual) for each in old.divergences}:
            return True
    return False


def _prompts(receipt: Receipt) -> dict[tuple[str, int], PromptResult]:
    built_in = receipt.judgement.uncommitted
    results = receipt.judgement.prompts + (built_in.prompts if built_in else [])
    return {(each.case, each.index): each for each in results}


def _is_numerical(receipt: Receipt, code: str) -> bool:
    """Return whether a problem is a limit that a model's output broke. Such a problem has the name of its check."""
    judgement = receipt.judgement
    return bool(judgement.prompts) and code.removeprefix("built-in-") in {check.name for check in judgement.checks}


def first_symptoms(finding: Finding) -> list[Symptom]:
    """Return the symptoms that opened a finding, in today's form, whichever release stored them."""
    opening, stored = finding.opening_receipt(), finding.first.symptoms
    if opening is None:
        return stored
    if not opening.abridges:
        return symptoms_of(opening)
    return sorted({Symptom(_NUMERICAL) if _is_numerical(opening, each.code) else each for each in stored}, key=_order)


def symptoms_of(receipt: Receipt) -> list[Symptom]:
    """Return what identifies a run's failure, in a fixed order."""
    divergences = {(each.index, one.position): one for each in receipt.judgement.prompts for one in each.divergences}
    symptoms = set()
    for problem in receipt.judgement.problems:
        if _is_numerical(receipt, problem.code):
            symptoms.add(Symptom(_NUMERICAL))
        elif receipt.judgement.stage_causes and problem.code in _FITTED:
            symptoms.add(Symptom(problem.code, problem.case))
        elif problem.code in _CODES_WITH_A_POSITION and problem.prompt is not None:
            at = divergences.get((problem.prompt, problem.position or 0))
            tokens = (at.expected, at.actual) if at else (None, None)
            symptoms.add(Symptom(problem.code, problem.case, problem.prompt, problem.position, *tokens))
        else:
            detail = kind_of(receipt).problem_detail(receipt, problem, normalize_message)
            symptoms.add(Symptom(problem.code, problem.case, detail=detail))
    return sorted(symptoms, key=_order)


def _order(symptom: Symptom) -> tuple[str, int, str, int, str]:
    return symptom.case or "", symptom.prompt or 0, symptom.code, symptom.position or 0, symptom.detail or ""


def normalize_message(message: str) -> str:
    """Return a message without the parts that differ from run to run.

    Of a quoted log, that keeps the last line and the lines that name a cause.
    """
    headline, *quoted = message.split(_LOG_LINE)
    log = [line for line in _TRACEBACK_FRAME.sub("", "\n".join(quoted)).splitlines() if _words(line)]
    causes = [line for line in log if _NAMES_A_CAUSE.search(line) and "warn" not in line.lower()]
    lines = sorted({_words(line) for line in (*causes, *log[-1:])})
    return " | ".join([_words(headline.removesuffix(". Its log ends:")), *lines])


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", _VARIES.sub(" ", text)))


def failure_kind(symptoms: Iterable[Symptom]) -> FailureKind:
    """Return the errors among some symptoms, with their messages. It is empty if only the output was wrong.

    Which limits a wrong output breaks, and where, depends on the model, the dtype and the gate.
    """
    return frozenset((each.code, each.detail) for each in symptoms if each.detail is not None)


@dataclass(frozen=True, slots=True)
class Appearance:
    """What a failure is compared by."""

    row: str
    engine: str
    commit: str | None
    kind: FailureKind
    left_only_its_anchor: bool
    wrong_tokens: frozenset[Symptom]
    """The divergences from the oracle under the exact gate. One fault gives the same ones on all of a row's targets."""

    @classmethod
    def of(cls, receipt: Receipt, symptoms: list[Symptom]) -> "Appearance":
        anchored = receipt.judgement.against == "anchor"
        divergences = frozenset(each for each in symptoms if each.code == "divergence")
        commit = receipt.source.revision if receipt.source else None
        only_anchor = anchored and len(divergences) == len(symptoms)
        tokens = frozenset() if anchored else divergences
        return cls(receipt.row, receipt.engine, commit, failure_kind(symptoms), only_anchor, tokens)

    @classmethod
    def of_finding(cls, finding: Finding) -> "Appearance | None":
        """Return how a finding's first failure appears, or None if its receipt is missing."""
        receipt = finding.opening_receipt()
        return cls.of(receipt, first_symptoms(finding)) if receipt else None

    def resembles(self, other: "Appearance") -> bool:
        """Return whether both give the same wrong tokens, or else fail in one way with one engine at one commit."""
        if (self.kind, self.left_only_its_anchor) != (other.kind, other.left_only_its_anchor):
            return False
        if self.row == other.row and self.wrong_tokens and other.wrong_tokens:
            # A target may run only some of the row's cases.
            return self.wrong_tokens <= other.wrong_tokens or other.wrong_tokens <= self.wrong_tokens
        return self.left_only_its_anchor or (self.engine, self.commit) == (other.engine, other.commit)


def alike_groups(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Return the findings in groups whose members all resemble each other. A finding may be a group by itself."""
    by_appearance: dict[Appearance | None, list[Finding]] = {}
    for finding in findings:
        by_appearance.setdefault(Appearance.of_finding(finding), []).append(finding)
    groups: list[list[Appearance]] = []
    for new in sorted(filter(None, by_appearance), key=lambda each: -len(by_appearance[each])):
        if group := next((group for group in groups if _fits(new, group)), None):
            group.append(new)
        else:
            groups.append([new])
    found = [[finding for each in group for finding in by_appearance[each]] for group in groups]
    return found + [[finding] for finding in by_appearance.get(None, ())]


def _fits(new: Appearance, group: list[Appearance]) -> bool:
    """Only two failures of one row can differ by their tokens, so the first member speaks for the other rows."""
    return new.resembles(group[0]) and all(new.resembles(each) for each in group if each.row == new.row)
