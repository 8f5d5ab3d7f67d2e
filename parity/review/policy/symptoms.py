"""What makes two failures the same failure."""

import re

from parity.review.log.event_log import Finding
from parity.schema.receipt import Receipt
from parity.schema.review import Symptom
from parity.workspace.row_kind import kind_of

# Which prompt crosses a limit on a measured value varies with the machine. Which token is wrong does not.
_CODES_WITH_A_POSITION = ("divergence", "gap", "not-argmax", "short-output", "long-output", "bad-id", "prompt-tokens")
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


_MAX_DRIFT_GROWTH = 2
"""How many times further than at first a known failure may exceed a limit."""


def worst_drift(receipt: Receipt) -> float | None:
    """Return the largest multiple of its limit that any check reached, or None if no limit was exceeded."""
    return max((round(check.used, 3) for check in receipt.judgement.checks if check.used > 1), default=None)


def is_same_failure(finding: Finding, receipt: Receipt) -> bool:
    """Return whether a run has a finding's symptoms in the cases that ran, and no limit is exceeded much further."""
    expected = set(first_symptoms(finding))
    if receipt.partial:
        judgement = receipt.judgement
        ran = {None, *(each.case for each in judgement.prompts), *(each.case for each in judgement.problems)}
        expected = {symptom for symptom in expected if symptom.case in ran}
    worse = (worst_drift(receipt) or 0) > _MAX_DRIFT_GROWTH * (finding.first.drift or float("inf"))
    return expected == set(symptoms_of(receipt)) and not worse


def first_symptoms(finding: Finding) -> list[Symptom]:
    """Return the symptoms that opened a finding. A whole receipt is read again, as old events lack their details."""
    opening = finding.opening_receipt()
    return symptoms_of(opening) if opening and not opening.abridges else finding.first.symptoms


def symptoms_of(receipt: Receipt) -> list[Symptom]:
    """Return what identifies a run's failure, in a fixed order."""
    divergences = {(each.index, one.position): one for each in receipt.judgement.prompts for one in each.divergences}
    symptoms = set()
    for problem in receipt.judgement.problems:
        if problem.code in _CODES_WITH_A_POSITION and problem.prompt is not None:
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
