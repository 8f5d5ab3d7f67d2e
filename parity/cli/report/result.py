"""The one view of a run's result. The terminal, JSON, Markdown, JUnit and the web pages are all made from it."""

from collections.abc import Iterator
from typing import Any, Literal

from parity.judge.scorecard import Place
from parity.store.host.words import count, indented, quoted, table, token
from parity.store.records.codec import plain
from parity.store.records.judgement import Divergence, Problem, PromptResult, Stage
from parity.store.records.labels import Label
from parity.store.records.receipt import Receipt
from parity.store.workspace.row_kind import kind_of

Detail = Literal["brief", "verbose", "full"]
"""`brief` leads with the answer, `verbose` gives every reason, and `full` cuts no list of similar problems short."""

_MARGIN_SOURCES = {
    "oracle": "in the oracle",
    "engine": "in the engine's own log-probabilities",
    "bound": "or more",
    "imported": "as imported",
}
_MOST_DIVERGING, _MOST_TABULATED, _MOST_ALIKE, _MOST_REASONS = 24, 5, 3, 3
_WRONG_TOKEN = ("divergence", "gap", "not-argmax")
_LESSER_CAUSES = ("no-logprobs", "short-output")
"""Problems that are listed after a wrong token, because unlike a crash or wrong weights they do not explain it."""


class ResultView:
    """What a receipt says to a reader."""

    def __init__(self, receipt: Receipt) -> None:
        self.receipt, self._judgement = receipt, receipt.judgement
        self._diverging = [result for result in receipt.judgement.prompts if result.first]
        self._has_wrong_tokens = any(problem.code in _WRONG_TOKEN for problem in receipt.judgement.problems)

    @property
    def headline(self) -> str:
        """The gate, and how much it judged."""
        judgement, prompts = self._judgement, self._judgement.prompts
        if judgement.stages and not prompts:
            ran = [name for name, stage in judgement.stages.items() if stage.verdict != "not-applicable"]
            return (
                judgement.stages[ran[0]].summary
                if len(ran) == 1
                else f"{count(len(ran), 'stage')} against the reference"
            )
        gate = f"{judgement.gate} gate against the {judgement.against}"
        if judgement.against == "reference" and not prompts:
            return gate
        matching = sum(1 for each in prompts if each.judged and not each.first)
        judged = f"{sum(each.judged for each in prompts)} of {sum(each.positions for each in prompts)} positions judged"
        return f"{gate}, {matching} of {count(len(prompts), 'prompt')} matching, {judged}"

    @property
    def ran(self) -> str:
        """The engine, dtype and device, and how long the run took."""
        receipt, identity, runtime = self.receipt, self.receipt.identity, self.receipt.identity.runtime
        device = f"{identity.device['name']} ({identity.platform})" if "name" in identity.device else identity.platform
        parts = [receipt.engine, receipt.dtype, device]
        parts += [f"{runtime[name]} {name}" for name in ("attention", "path") if name in runtime]
        parts += ["TF32 on"] if runtime.get("tf32") is True else []
        return ", ".join([*parts, f"{receipt.seconds:.1f} s"])

    @property
    def caveats(self) -> str:
        """What a reader must know before trusting the verdict."""
        receipt = self.receipt
        notes = [*receipt.labels, *self._judgement.allowances]
        if receipt.scope == "some-cases" and not receipt.has_label(Label.SOME_CASES):
            notes.append(Label.SOME_CASES.text())
        if receipt.tries > 1:
            unstable = ": unstable" if 0 < receipt.failed_tries < receipt.tries else ""
            notes.append(f"{receipt.failed_tries} of {receipt.tries} tries failed{unstable}")
        return "; ".join(notes)

    @property
    def model_verdict(self) -> str:
        """That of the comparison with the oracle, which a later stage does not change."""
        model = self._judgement.stages.get("model")
        return model.verdict if model else self.receipt.verdict

    @property
    def would_catch(self) -> str:
        """What a pass could have seen. It is empty for another verdict."""
        faults = self._judgement.would_catch if self.model_verdict == "pass" else []
        return would_catch_text([fault.text for fault in faults])

    @property
    def first_failure(self) -> str:
        """The first problem of a failed run, in one line."""
        problem = self._judgement.problems[0]
        if self._judgement.stage_causes:
            stage = f"in the {problem.case}, " if len(self._judgement.stages) > 1 else ""
            return f"{stage}{problem.message}".split("\n")[0]
        first = next((each.first for each in self._diverging if each.index == problem.prompt), None)
        if problem.code != "divergence" or first is None:
            return _problem_text(problem).split("\n")[0]
        tokens = f"expected {token(first.expected, first.expected_text)}, got {token(first.actual, first.actual_text)}"
        return f"prompt {problem.prompt}, position {first.position}: {tokens}"

    def lines(self, detail: Detail = "brief") -> list[str]:
        if self._judgement.stage_causes:
            lines = self._opening_lines(self.first_failure, [f"  ran: {self.ran}"])
        elif detail == "brief" and self.receipt.verdict == "fail":
            lines = self._failure_lines()
        else:
            lines = self._account_lines(detail)
        return [*lines, *self._stage_lines()]

    def stage_remarks(self, name: str) -> list[str]:
        """What there is to say of a stage besides its verdict and its summary."""
        stage = self._judgement.stages[name]
        return list(filter(None, [would_catch_text([fault.text for fault in stage.would_catch]), *stage.notes]))

    def _stage_lines(self) -> Iterator[str]:
        stages = self._judgement.stages
        if not (self._judgement.prompts or len(stages) > 1):
            for name, stage in stages.items():
                yield from (f"  {text}" for text in [stage.summary] * bool(stage.causes) + self.stage_remarks(name))
        elif any(
            stage.notes or (name != "model" and stage.verdict != "not-applicable") for name, stage in stages.items()
        ):
            for name, stage in stages.items():
                yield f"  {name:<9} {stage.verdict}{': ' if stage.summary else ''}{stage.summary}"
                yield from (f"{'':12}{text}" for text in self.stage_remarks(name))

    def json(self) -> dict[str, Any]:
        receipt, judgement = self.receipt, self._judgement
        return {
            "gate": judgement.gate,
            "against": judgement.against,
            "labels": receipt.labels,
            "commit": receipt.source and receipt.source.revision,
            "dirty": bool(receipt.source and receipt.source.dirty),
            "platform": receipt.identity.platform,
            "weights": receipt.identity.weights,
            "partial": receipt.partial,
            "tries": receipt.tries,
            "failed_tries": receipt.failed_tries,
            "cases": judgement.cases,
            "problems": judgement.problems,
            "inconclusive": judgement.inconclusive,
            "allowances": judgement.allowances,
            "would_catch": judgement.would_catch,
            "sharper": judgement.tokens_for_sharper_verdict,
            "margins": [{**plain(each), "is_rounding": each.is_rounding} for each in judgement.margins],
            "uncommitted": judgement.uncommitted,
            "checks": [{**plain(check), "used": check.used} for check in judgement.checks],
            "prompts": [_prompt_json(prompt, judgement.against) for prompt in judgement.prompts],
            "stages": {name: stage.verdict for name, stage in judgement.stages.items()},
            "stage_details": {name: _stage_json(stage) for name, stage in judgement.stages.items()},
            **(judgement.stages["soak"].figures if "soak" in judgement.stages else {}),
            **kind_of(receipt).receipt_json(receipt),
        }

    def _opening_lines(self, answer: str, more: list[str]) -> Iterator[str]:
        yield f"{self.receipt.verdict.upper():<7} {self.receipt.row} {self.receipt.target}: {answer}"
        yield from more
        if self.caveats:
            yield f"  note: {self.caveats}"

    def _account_lines(self, detail: Detail) -> Iterator[str]:
        judgement = self._judgement
        yield from self._opening_lines(self.headline, [f"  ran: {self.ran}"])
        if detail != "brief" and len(judgement.cases) > 1:
            yield "  cases: " + ", ".join(f"{case} {verdict}" for case, verdict in judgement.cases.items())
        yield from kind_of(self.receipt).receipt_lines(self.receipt)
        yield from self._divergence_lines(detail)
        yield from self._uncommitted_lines()
        if detail != "brief":
            yield from self._problem_lines(detail)
        if judgement.inconclusive and judgement.inconclusive != f"{self.headline}.":
            yield from indented(f"inconclusive: {judgement.inconclusive}")
        if self.would_catch:
            yield from (f"  {text}" for text in (self.would_catch, judgement.tokens_for_sharper_verdict) if text)

    def _divergence_lines(self, detail: Detail) -> Iterator[str]:
        diverging = self._diverging
        if detail == "full":
            yield from (line for each in diverging for one in each.divergences for line in _token_lines(each, one))
        elif diverging and self.model_verdict == "pass":
            within = "the target's own limits" if self._judgement.own_limits else "the reference's own noise"
            yield f"  {count(len(diverging), 'prompt')} chose other tokens, within {within}"
        elif detail == "verbose":
            for result in diverging[:_MOST_DIVERGING]:
                yield from _token_lines(result, result.divergences[0])
                if later := [str(each.position) for each in result.divergences[1:]]:
                    positions = ", ".join(later[:12]) + (", ..." if len(later) > 12 else "")
                    yield f"    back on the golden's prefix, it also differs at {positions}"
            if len(diverging) > _MOST_DIVERGING:
                yield f"  and {count(len(diverging) - _MOST_DIVERGING, 'more prompt')}: `parity show` lists them all"

    def _problem_lines(self, detail: Detail) -> Iterator[str]:
        others = [problem for problem in self._judgement.problems if problem.code != "divergence"]
        shown = others if detail == "full" else _first_of_each_code(others, _MOST_ALIKE)
        yield from (line for problem in shown for line in indented(_problem_text(problem)))
        if len(shown) < len(others):
            yield f"  and {len(others) - len(shown)} more like these: `parity show` lists them all"
        used = [f"{one.name} {one.value:.2g} of {one.limit:.2g} ({one.used:.0%})" for one in self._judgement.checks]
        if used:
            yield "  limits used: " + "; ".join(used)

    def _uncommitted_lines(self) -> Iterator[str]:
        """Say what a reference that was computed for this run adds to a reported golden."""
        for each in self._judgement.margins:
            tokens = f"{token(each.expected, each.expected_text)} over {token(each.actual, each.actual_text)}"
            place = f"prompt {each.prompt}, position {each.position} of {each.target}"
            verdict = f"{'within' if each.is_rounding else 'beyond'} the rounding of {each.dtype}"
            yield f"  float32 margin of {tokens} ({place}): {each.margin:.3g} nats, {verdict}"
        if built_in := self._judgement.uncommitted:
            cases = ", ".join(f"{case} {verdict}" for case, verdict in built_in.cases.items())
            yield f"  built-in cases, {built_in.gate} gate: {'inconclusive' if built_in.inconclusive else cases}"
            if built_in.would_catch:
                yield f"    they {would_catch_text([fault.text for fault in built_in.would_catch])}"

    def _failure_lines(self) -> Iterator[str]:
        judgement = self._judgement
        of_output = {"divergence", *(check.name for check in judgement.checks if judgement.prompts)}
        causes = _first_of_each_code([each for each in judgement.problems if each.code not in of_output], 1)
        reasons = [_problem_text(cause) for cause in causes[:_MOST_REASONS]]
        found = self._first_divergence()
        chose_wrong_token = found and found[1].actual is not None and self._has_wrong_tokens
        if not causes or (chose_wrong_token and all(cause.code in _LESSER_CAUSES for cause in causes)):
            reasons.insert(0, self._mismatch())
        answer, *more = (line for reason in reasons for line in _hanging(reason))
        yield from self._opening_lines(answer.strip(), more)
        if found:
            yield from _token_lines(*found, lead="first divergence: ")
        yield from self._uncommitted_lines()
        if not causes and (breach := self._clearest_breach()):
            yield from indented(_problem_text(breach))
        yield from kind_of(self.receipt).receipt_lines(self.receipt)
        yield from self._prompt_table()

    def _mismatch(self) -> str:
        """Say what is wrong with a run whose engine answered every request."""
        judgement, diverging, prompts = self._judgement, len(self._diverging), len(self._judgement.prompts)
        if self._has_wrong_tokens and diverging:
            share = f" in {diverging} of {prompts} prompts" if prompts > 1 else ""
            return f"the tokens differ from the {judgement.against}'s{share}"
        if judgement.drift is None or all(problem.code == "choices" for problem in judgement.problems):
            return "more tokens differ from the oracle's than rounding can explain"
        tokens = "" if diverging else "the tokens match, but "
        return f"{tokens}the log-probabilities drift too far from the oracle's"

    def _first_divergence(self) -> tuple[PromptResult, Divergence] | None:
        """Return the first divergence that failed the gate or, if the gate tolerated them all, the very first."""
        failed = {(each.prompt, each.position) for each in self._judgement.problems if each.code in _WRONG_TOKEN}
        every = [(result, one) for result in self._diverging for one in result.divergences]
        failing = [(result, one) for result, one in every if (result.index, one.position) in failed]
        return next(iter(failing or every), None)

    def _clearest_breach(self) -> Problem | None:
        """Return one broken limit: a fingerprint, since it hints at a cause, or else the one that was most exceeded."""
        checks = {check.name: check for check in self._judgement.checks}

        def rank(problem: Problem) -> tuple[bool, float, bool]:
            check, place = checks[problem.code], Place(str(problem.case), problem.prompt, problem.position)
            return problem.code == "fingerprint", check.used, check.where == str(place)

        return max((problem for problem in self._judgement.problems if problem.code in checks), key=rank, default=None)

    def _prompt_table(self) -> Iterator[str]:
        """Tabulate the worst prompts: those that failed, and then those that drift most."""
        prompts = self._judgement.prompts
        results = [result for result in prompts if result.first or result.drift is not None]
        if len(prompts) < 2 or not results:
            return
        failed = {problem.prompt for problem in self._judgement.problems}
        worst = sorted(results, key=lambda each: (each.index not in failed, -(each.drift or 0)))[:_MOST_TABULATED]
        has_drift = any(result.drift is not None for result in worst)
        rows = [["prompt", "case", "diverges at", "drift (nats)"]]
        for result in worst:
            position = str(result.first.position) if result.first else "-"
            drift = "-" if result.drift is None else f"{result.drift:.2g}"
            rows.append([str(result.index), result.case, position, drift])
        yield f"  the worst {len(worst)} of {len(prompts)} prompts:" if len(worst) < len(results) else "  by prompt:"
        yield from table(rows if has_drift else [row[:-1] for row in rows], "    ")


def would_catch_text(faults: list[str]) -> str:
    if not faults:
        return ""
    return "would have caught " + ", or ".join(filter(None, [", ".join(faults[:-1]), faults[-1]]))


def margin_text(divergence: Divergence) -> str:
    if divergence.margin is None or divergence.margin_from is None:
        if divergence.margin_from == "imported":
            return "outside the oracle's top 20, as imported: clear"
        return "unknown, as neither side has log-probabilities here"
    closeness = f": {divergence.closeness}" if divergence.closeness else ""
    return f"{divergence.margin:.3g} nats {_MARGIN_SOURCES[divergence.margin_from]}{closeness}"


def _token_lines(result: PromptResult, divergence: Divergence, lead: str = "") -> Iterator[str]:
    place = f"prompt {result.index} ({result.case}), position {divergence.position}"
    yield f"  {lead}{place}, after {quoted(divergence.context)}"
    yield f"    expected {token(divergence.expected, divergence.expected_text)}"
    yield f"    actual   {token(divergence.actual, divergence.actual_text)}"
    if divergence.expected is not None and divergence.actual is not None:
        yield f"    margin   {margin_text(divergence)}"


def _problem_text(problem: Problem) -> str:
    places = (("case", problem.case), ("prompt", problem.prompt), ("position", problem.position))
    where = ", ".join(f"{kind} {at}" for kind, at in places if at is not None)
    return f"{problem.code}{f' ({where})' if where else ''}: {problem.message}"


def _hanging(reason: str) -> list[str]:
    first, *rest = indented(reason, "    ")
    return [f"  {first.strip()}", *rest]


def _first_of_each_code(problems: list[Problem], most: int) -> list[Problem]:
    codes = dict.fromkeys(problem.code for problem in problems)
    return [each for code in codes for each in [problem for problem in problems if problem.code == code][:most]]


def _stage_json(stage: Stage) -> dict[str, Any]:
    """An exhibit is given by its place and the pieces that the model could not have written."""
    impossible = [{"where": each.where, "positions": each.impossible} for each in stage.exhibits if each.impossible]
    return {
        "summary": stage.summary,
        "notes": stage.notes,
        "would_catch": stage.would_catch,
        "impossible": impossible,
    } | stage.figures


def _prompt_json(result: PromptResult, against: str) -> dict[str, Any]:
    details = ("expected", "actual", "expected_text", "actual_text", "margin", "margin_from", "closeness")
    return {
        "index": result.index,
        "case": result.case,
        "first_divergence": result.first and result.first.position,
        **{name: getattr(result.first, name, None) for name in details},
        "against": against,
        "divergences": [each.position for each in result.divergences],
        "positions": result.positions,
        "judged": result.judged,
        "drift": result.drift,
    }
