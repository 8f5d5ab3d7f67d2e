"""What makes two failures the same failure."""

import re

from parity.schema.judgement import Problem
from parity.schema.receipt import Receipt
from parity.schema.review import Symptom

# Which prompt crosses a limit on a measured value varies with the machine. Which token is wrong does not.
_PLACED = ("divergence", "gap", "not-argmax", "short-output", "long-output", "bad-id", "prompt-tokens")
_MEASURED_IN_KERNELS = ("error", "inexact", "slow", "unseen-cost", "flaky")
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


def symptoms_of(receipt: Receipt) -> list[Symptom]:
    divergences = {(each.index, one.position): one for each in receipt.judgement.prompts for one in each.divergences}
    symptoms = set()
    for problem in receipt.judgement.problems:
        if problem.code in _PLACED and problem.prompt is not None:
            at = divergences.get((problem.prompt, problem.position or 0))
            tokens = (at.expected, at.actual) if at else (None, None)
            symptoms.add(Symptom(problem.code, problem.case, problem.prompt, problem.position, *tokens))
        else:
            symptoms.add(Symptom(problem.code, problem.case, detail=_detail(receipt, problem)))
    return sorted(symptoms, key=_order)


def _order(symptom: Symptom) -> tuple[str, int, str, int, str]:
    return symptom.case or "", symptom.prompt or 0, symptom.code, symptom.position or 0, symptom.detail or ""


def _detail(receipt: Receipt, problem: Problem) -> str | None:
    """Return what tells this problem from others with the same code. A broken limit is compared by its size."""
    if receipt.kernel is not None:
        role = problem.message.partition(":")[0]
        # A kernel's fault ends with the checks that happened to meet it.
        fault = re.sub(r" \([^()]*\)$", "", problem.message)
        return role if problem.code in _MEASURED_IN_KERNELS else gist(fault)
    if problem.code in {check.name for check in receipt.judgement.checks}:
        return None
    return gist(problem.message)


def gist(message: str) -> str:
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
