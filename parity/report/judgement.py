"""A receipt's verdict with all its reasons, as `--verbose`, `show` and the reports print it."""

from collections.abc import Iterator

from parity.host.words import count, indented, quoted, token
from parity.schema.judgement import Check, Divergence, Judgement, Problem, PromptResult
from parity.schema.labels import Label
from parity.schema.receipt import Receipt
from parity.workspace.row_kind import kind_of

_MARGIN_SOURCES = {
    "oracle": "in the oracle",
    "engine": "in the engine's own log-probabilities",
    "bound": "or more",
    "imported": "as imported",
}
_MOST_PROMPTS = 24


def receipt_lines(receipt: Receipt, *, everything: bool = False) -> Iterator[str]:
    """Describe a run. Without `everything`, long lists of similar problems are cut short."""
    judgement = receipt.judgement
    yield verdict_line(receipt, headline(receipt))
    yield f"  ran: {ran(receipt)}"
    yield from caveat_lines(receipt)
    if len(judgement.cases) > 1:
        yield "  cases: " + ", ".join(f"{case} {verdict}" for case, verdict in judgement.cases.items())
    yield from kind_of(receipt).receipt_lines(receipt)
    yield from _divergence_lines(receipt, everything)
    yield from uncommitted_lines(receipt)
    others = [problem for problem in judgement.problems if problem.code != "divergence"]
    shown = others if everything else _first_of_each(others)
    for problem in shown:
        yield from indented(problem_text(problem))
    if len(shown) < len(others):
        yield f"  and {len(others) - len(shown)} more like these: `parity show` lists them all"
    if judgement.checks:
        yield "  limits used: " + "; ".join(map(check_text, judgement.checks))
    yield from conclusion_lines(receipt)


def verdict_line(receipt: Receipt, text: str) -> str:
    return f"{receipt.verdict.upper():<7} {receipt.row} {receipt.target}: {text}"


def caveat_lines(receipt: Receipt) -> Iterator[str]:
    if notes := caveats(receipt):
        yield f"  note: {'; '.join(notes)}"


def uncommitted_lines(receipt: Receipt) -> Iterator[str]:
    """Say what a reference that was computed for this run adds to a reported golden."""
    for each in receipt.judgement.margins:
        tokens = f"{token(each.expected, each.expected_text)} over {token(each.actual, each.actual_text)}"
        place = f"prompt {each.prompt}, position {each.position} of {each.target}"
        verdict = f"{'within' if each.is_rounding else 'beyond'} the rounding of {each.dtype}"
        yield f"  float32 margin of {tokens} ({place}): {each.margin:.3g} nats, {verdict}"
    if built_in := receipt.judgement.uncommitted:
        cases = ", ".join(f"{case} {verdict}" for case, verdict in built_in.cases.items())
        yield f"  built-in cases, {built_in.gate} gate: {'inconclusive' if built_in.inconclusive else cases}"
        if built_in.would_catch:
            yield f"    they {would_catch_text([fault.text for fault in built_in.would_catch])}"


def conclusion_lines(receipt: Receipt) -> Iterator[str]:
    """Say why a run was inconclusive, or what a pass would have caught."""
    if receipt.judgement.inconclusive:
        yield from indented(f"inconclusive: {receipt.judgement.inconclusive}")
    elif caught := would_catch(receipt):
        yield f"  {caught}"
        if receipt.judgement.sharper:
            yield f"  {receipt.judgement.sharper}"


def would_catch(receipt: Receipt) -> str:
    """Return the line that says what a pass could have seen, or nothing for another verdict."""
    return would_catch_text([fault.text for fault in receipt.judgement.would_catch if receipt.verdict == "pass"])


def would_catch_text(faults: list[str]) -> str:
    if not faults:
        return ""
    return "would have caught " + ", or ".join(filter(None, [", ".join(faults[:-1]), faults[-1]]))


def headline(receipt: Receipt) -> str:
    judgement = receipt.judgement
    gate = f"{judgement.gate} gate against the {judgement.against}"
    if not kind_of(receipt).has_goldens:
        return gate
    judged, positions = (sum(getattr(each, name) for each in judgement.prompts) for name in ("judged", "positions"))
    matching = sum(1 for each in judgement.prompts if each.judged and not each.first)
    prompts = count(len(judgement.prompts), "prompt")
    return f"{gate}, {matching} of {prompts} matching, {judged} of {positions} positions judged"


def ran(receipt: Receipt) -> str:
    """Return the engine, dtype and device of a run, and how long it took."""
    identity, runtime = receipt.identity, receipt.identity.runtime
    device = f"{identity.device['name']} ({identity.platform})" if "name" in identity.device else identity.platform
    parts = [receipt.engine, receipt.dtype, device]
    parts += [f"{runtime[name]} {name}" for name in ("attention", "path") if name in runtime]
    parts += ["TF32 on"] if runtime.get("tf32") is True else []
    return ", ".join([*parts, f"{receipt.seconds:.1f} s"])


def caveats(receipt: Receipt) -> list[str]:
    notes = [*receipt.labels, *receipt.judgement.allowances]
    if receipt.scope == "some-cases" and not receipt.has_label(Label.SOME_CASES):
        notes.append(Label.SOME_CASES.text())
    if receipt.tries > 1:
        unstable = ": unstable" if 0 < receipt.failed_tries < receipt.tries else ""
        notes.append(f"{receipt.failed_tries} of {receipt.tries} tries failed{unstable}")
    return notes


def tolerated_divergence_lines(receipt: Receipt) -> Iterator[str]:
    diverging = sum(1 for result in receipt.judgement.prompts if result.first)
    if receipt.verdict == "pass" and diverging:
        within = "the target's own limits" if receipt.judgement.own_limits else "the reference's own noise"
        yield f"  {count(diverging, 'prompt')} chose other tokens, within {within}"


def _divergence_lines(receipt: Receipt, everything: bool) -> Iterator[str]:
    diverging = [result for result in receipt.judgement.prompts if result.first]
    if receipt.verdict == "pass" and not everything:
        yield from tolerated_divergence_lines(receipt)
        return
    for result in diverging if everything else diverging[:_MOST_PROMPTS]:
        for divergence in result.divergences if everything else result.divergences[:1]:
            yield from divergence_lines(result, divergence)
        if not everything and (later := [str(each.position) for each in result.divergences[1:]]):
            positions = ", ".join(later[:12]) + (", ..." if len(later) > 12 else "")
            yield f"    back on the golden's prefix, it also differs at {positions}"
    if not everything and len(diverging) > _MOST_PROMPTS:
        yield f"  and {count(len(diverging) - _MOST_PROMPTS, 'more prompt')}: `parity show` lists them all"


def divergence_lines(result: PromptResult, divergence: Divergence) -> Iterator[str]:
    yield f"  prompt {result.index} ({result.case}), position {divergence.position}, after {quoted(divergence.context)}"
    yield f"    expected {token(divergence.expected, divergence.expected_text)}"
    yield f"    actual   {token(divergence.actual, divergence.actual_text)}"
    if divergence.expected is not None and divergence.actual is not None:
        yield f"    margin   {margin_text(divergence)}"


def margin_text(divergence: Divergence) -> str:
    if divergence.margin is None or divergence.margin_from is None:
        if divergence.margin_from == "imported":
            return "outside the oracle's top 20, as imported: clear"
        return "unknown, as neither side has log-probabilities here"
    closeness = f": {divergence.closeness}" if divergence.closeness else ""
    return f"{divergence.margin:.3g} nats {_MARGIN_SOURCES[divergence.margin_from]}{closeness}"


def problem_text(problem: Problem) -> str:
    places = (("case", problem.case), ("prompt", problem.prompt), ("position", problem.position))
    where = ", ".join(f"{kind} {at}" for kind, at in places if at is not None)
    return f"{problem.code}{f' ({where})' if where else ''}: {problem.message}"


def check_text(check: Check) -> str:
    return f"{check.name} {check.value:.2g} of {check.limit:.2g} ({check.used:.0%})"


def first_failure(judgement: Judgement) -> str:
    """Return the first problem of a failed run, in one line."""
    problem = judgement.problems[0]
    first = next((each.first for each in judgement.prompts if each.index == problem.prompt), None)
    if problem.code != "divergence" or first is None:
        return problem_text(problem).split("\n")[0]
    tokens = f"expected {token(first.expected, first.expected_text)}, got {token(first.actual, first.actual_text)}"
    return f"prompt {problem.prompt}, position {first.position}: {tokens}"


def _first_of_each(problems: list[Problem], limit: int = 3) -> list[Problem]:
    seen: dict[str, list[Problem]] = {}
    for problem in problems:
        seen.setdefault(problem.code, []).append(problem)
    return [problem for alike in seen.values() for problem in alike[:limit]]
