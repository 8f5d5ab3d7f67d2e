"""A receipt in a few lines that lead with the answer. `judgement.py` has the full account."""

from collections.abc import Iterator

from parity.host.words import indented, table
from parity.report.judgement import (
    caveat_lines,
    conclusion_lines,
    divergence_lines,
    headline,
    problem_text,
    ran,
    tolerated_divergence_lines,
    uncommitted_lines,
    verdict_line,
)
from parity.schema.judgement import Divergence, Judgement, Problem, PromptResult
from parity.schema.receipt import Receipt
from parity.workspace.row_kind import kind_of

_MOST_PROMPTS = 5
_MOST_CAUSES = 3
_WRONG_TOKEN = ("divergence", "gap", "not-argmax")
_LESSER_CAUSES = ("no-logprobs", "short-output")
"""Problems that are listed after a wrong token, because unlike a crash or wrong weights they do not explain it."""


def brief_lines(receipt: Receipt) -> Iterator[str]:
    if receipt.verdict == "fail":
        yield from _failure_lines(receipt)
        return
    yield verdict_line(receipt, headline(receipt))
    yield f"  ran: {ran(receipt)}"
    yield from caveat_lines(receipt)
    yield from kind_of(receipt).receipt_lines(receipt)
    yield from tolerated_divergence_lines(receipt)
    yield from uncommitted_lines(receipt)
    yield from conclusion_lines(receipt)


def _failure_lines(receipt: Receipt) -> Iterator[str]:
    judgement, kind = receipt.judgement, kind_of(receipt)
    limits = {check.name for check in judgement.checks} if kind.has_goldens else set()
    causes = _first_of_each_code([each for each in judgement.problems if each.code not in {"divergence", *limits}])
    reasons = [problem_text(cause) for cause in causes[:_MOST_CAUSES]]
    found = _first_divergence(judgement)
    chose_wrong_token = found and found[1].actual is not None and _has_wrong_tokens(judgement)
    if not causes or (chose_wrong_token and all(cause.code in _LESSER_CAUSES for cause in causes)):
        reasons.insert(0, _mismatch(judgement))
    for number, reason in enumerate(reasons):
        first, *rest = indented(reason, "    ")
        yield f"  {first.strip()}" if number else verdict_line(receipt, first.strip())
        yield from rest
    yield from caveat_lines(receipt)
    if found:
        first, *rest = divergence_lines(*found)
        yield from (f"  first divergence: {first.strip()}", *rest)
    yield from uncommitted_lines(receipt)
    if not causes and (breach := _clearest_breach(judgement)):
        yield from indented(problem_text(breach))
    yield from kind.receipt_lines(receipt)
    yield from _prompt_table(judgement)


def _first_of_each_code(problems: list[Problem]) -> list[Problem]:
    first: dict[str, Problem] = {}
    for problem in problems:
        first.setdefault(problem.code, problem)
    return list(first.values())


def _mismatch(judgement: Judgement) -> str:
    """Say what is wrong with a run whose engine answered every request."""
    diverging, prompts = sum(1 for result in judgement.prompts if result.first), len(judgement.prompts)
    if _has_wrong_tokens(judgement) and diverging:
        share = f" in {diverging} of {prompts} prompts" if prompts > 1 else ""
        return f"the tokens differ from the {judgement.against}'s{share}"
    if judgement.drift is None or all(problem.code == "choices" for problem in judgement.problems):
        return "more tokens differ from the oracle's than rounding can explain"
    tokens = "" if diverging else "the tokens match, but "
    return f"{tokens}the log-probabilities drift too far from the oracle's"


def _has_wrong_tokens(judgement: Judgement) -> bool:
    return any(problem.code in _WRONG_TOKEN for problem in judgement.problems)


def _first_divergence(judgement: Judgement) -> tuple[PromptResult, Divergence] | None:
    """Return the first divergence that failed the gate or, if the gate tolerated them all, the very first."""
    failed = {(each.prompt, each.position) for each in judgement.problems if each.code in _WRONG_TOKEN}
    every = [(result, divergence) for result in judgement.prompts for divergence in result.divergences]
    failing = [(result, divergence) for result, divergence in every if (result.index, divergence.position) in failed]
    return next(iter(failing or every), None)


def _clearest_breach(judgement: Judgement) -> Problem | None:
    """Return one broken limit: a fingerprint, since it hints at a cause, or else the one that was most exceeded."""
    used = {check.name: check.used for check in judgement.checks}
    worst_places = {(check.name, check.where) for check in judgement.checks}

    def rank(problem: Problem) -> tuple[bool, float, bool]:
        place = f"prompt {problem.prompt}" + ("" if problem.position is None else f", position {problem.position}")
        place = f"case {problem.case}" if problem.prompt is None else place
        return problem.code == "fingerprint", used[problem.code], (problem.code, place) in worst_places

    return max((problem for problem in judgement.problems if problem.code in used), key=rank, default=None)


def _prompt_table(judgement: Judgement) -> Iterator[str]:
    """Tabulate the worst prompts: those that failed, and then those that drift most."""
    results = [result for result in judgement.prompts if result.first or result.drift is not None]
    if len(judgement.prompts) < 2 or not results:
        return
    failed = {problem.prompt for problem in judgement.problems}
    worst = sorted(results, key=lambda each: (each.index not in failed, -(each.drift or 0)))[:_MOST_PROMPTS]
    has_drift = any(result.drift is not None for result in worst)
    rows = [["prompt", "case", "diverges at", *["drift (nats)"] * has_drift]]
    for result in worst:
        position = str(result.first.position) if result.first else "-"
        drift = "-" if result.drift is None else f"{result.drift:.2g}"
        rows.append([str(result.index), result.case, position, *[drift] * has_drift])
    title = f"the worst {len(worst)} of {len(judgement.prompts)} prompts" if len(worst) < len(results) else "by prompt"
    yield f"  {title}:"
    yield from table(rows, "    ")
