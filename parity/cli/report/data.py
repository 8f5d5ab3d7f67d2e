"""Everything that a written report shows, gathered in one place."""

from contextlib import suppress
from dataclasses import dataclass, field

from parity.cli.report.review_summary import ReviewSummary, summarize
from parity.errors import BadInput
from parity.explain.layers.stored import latest as latest_comparison
from parity.judge.divergence import candidates, oracle_candidates
from parity.judge.drift import errors_of
from parity.review.log.working_log import WorkingEventLog
from parity.run.measure import LoadedTarget
from parity.run.status.overview import OpenFinding, Overview, RowStatus, TargetStatus, overview
from parity.store.host.console import progress
from parity.store.ledger import receipts
from parity.store.ledger.index import Ledger, ReceiptSummary
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.codec import now
from parity.store.records.judgement import Divergence, Problem, PromptResult, Verdict
from parity.store.records.layers import LayerComparison
from parity.store.records.receipt import Receipt, Source
from parity.store.records.row import Row
from parity.store.records.trace import Output
from parity.store.workspace.items import inputs_of
from parity.store.workspace.job import JobSpec
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import kind_of
from parity.store.workspace.source import describe_source
from parity.store.workspace.token_texts import token_texts

MOST_URGENT_FIRST = ("failing", "stale", "passing", "not-run")
MOST_DETAILED = 50
_MOST_RUNS = 40
_MOST_PROMPTS = 4
_MOST_CANDIDATES = 5
_MOST_CHARACTERS = 240


@dataclass(frozen=True, slots=True)
class Candidate:
    id: int
    text: str | None
    oracle: float | None
    engine: float | None
    """Both are log-probabilities, or None where that side did not list the token."""


@dataclass(frozen=True, slots=True)
class PromptDetail:
    """One prompt of a failing run: the text around its first divergence, the candidates there, and its drift."""

    result: PromptResult
    before: str
    after: str = ""
    candidates: list[Candidate] = field(default_factory=list)
    drifts: list[float] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Those of this prompt, or else those of its case."""


@dataclass(frozen=True, slots=True)
class FailureDetail:
    stored: StoredReceipt
    finding: OpenFinding | None
    prompts: list[PromptDetail]


@dataclass(frozen=True, slots=True)
class TargetDetail:
    row: RowStatus
    target: TargetStatus
    backend: str
    latest: StoredReceipt | None
    """The last run's whole receipt, where it failed or may hold timings. `target.latest` says enough of any other."""
    history: list[ReceiptSummary]
    verdicts: list[Verdict]
    """Those of its last runs, oldest first."""
    failures: list[FailureDetail]
    is_detailed: bool
    """Whether `history`, and each failure's prompts, were gathered."""


@dataclass(frozen=True, slots=True)
class ReportData:
    name: str
    created: str
    source: Source | None
    overview: Overview
    targets: list[TargetDetail]
    reviews: list[ReviewSummary] = field(default_factory=list)
    """The diagnoses and revisions that wait for a second signer."""
    comparisons: list[LayerComparison] = field(default_factory=list)
    """Each row's latest comparison of hidden states."""


def report_data(workspace: Workspace) -> ReportData:
    """Gather the report. Only the most urgent targets get full detail, so that a large page stays usable."""
    standing, ledger = overview(workspace), Ledger(workspace)
    targets = [(row, target) for row in standing.rows for target in row.targets]
    with_runs = [(row, target) for row, target in targets if target.latest or target.status == "failing"]
    with_runs.sort(key=lambda each: MOST_URGENT_FIRST.index(each[1].status))
    detailed = {(row.row, target.target) for row, target in with_runs[:MOST_DETAILED]}
    verdicts, details = ledger.verdicts(), []
    for row, target in progress(targets, "reading runs"):
        key = (row.row, target.target)
        # A target whose runs are all of some cases has no latest run, and still has a history.
        is_detailed = key in detailed or (key in verdicts and len(verdicts) <= MOST_DETAILED)
        history = ledger.last_runs(*key, _MOST_RUNS) if is_detailed else []
        details.append(
            _target_detail(workspace, row, target, history, verdicts.get(key, [])[-_MOST_RUNS:], is_detailed)
        )
    source, reviews = describe_source(workspace), _reviews(workspace, standing)
    comparisons = (
        latest_comparison(workspace, row.row, row.definition.model) for row in standing.rows if row.definition
    )
    return ReportData(workspace.root.name, now(), source, standing, details, reviews, list(filter(None, comparisons)))


def _reviews(workspace: Workspace, standing: Overview) -> list[ReviewSummary]:
    states = (finding.state for row in standing.rows for finding in row.findings)
    diagnoses = {each.diagnosis.id: each.diagnosis for each in states if each.diagnosis and each.stage == "diagnosed"}
    if not (diagnoses or standing.waiting):
        return []
    log = WorkingEventLog(workspace)
    return [summarize(log, each) for each in standing.waiting] + [summarize(log, each) for each in diagnoses.values()]


def _target_detail(
    workspace: Workspace,
    row: RowStatus,
    target: TargetStatus,
    history: list[ReceiptSummary],
    verdicts: list[Verdict],
    is_detailed: bool,
) -> TargetDetail:
    has_timings = row.definition is not None and kind_of(row.definition).has_timings
    run = target.latest
    latest = receipts.find(workspace, run.id) if run and (run.verdict == "fail" or has_timings) else None
    own = [each for each in row.findings if each.state.finding.target == target.target]
    failed: list[tuple[StoredReceipt, OpenFinding | None]] = [
        (each.opening_run, each) for each in own if each.opening_run
    ]
    if latest and latest.receipt.verdict == "fail" and not any(each.matches(latest.receipt) for each in own):
        failed.append((latest, None))
    failures = [
        FailureDetail(each, finding, prompt_details(workspace, row.definition, each.receipt) if is_detailed else [])
        for each, finding in failed
    ]
    defined = row.definition and row.definition.targets.get(target.target)
    backend = defined.backend if defined else failed[0][0].receipt.backend if failed else "cpu"
    return TargetDetail(row, target, backend, latest, history, verdicts, failures, is_detailed)


def prompt_details(workspace: Workspace, row: Row | None, receipt: Receipt) -> list[PromptDetail]:
    """Return the prompts that diverge or, if none does, those that drift most.

    If the goldens have changed since the run, only what the receipt itself holds can be shown.
    """
    failed = {problem.prompt for problem in receipt.judgement.problems}
    results = [result for result in receipt.judgement.prompts if result.first or result.drift or result.index in failed]
    results.sort(key=lambda each: (each.index not in failed, not each.first, 0 if each.first else -(each.drift or 0)))
    with suppress(BadInput):
        if results and row and receipt.target in row.targets:
            loaded = LoadedTarget.load(JobSpec(workspace, receipt.row, row, receipt.target))
            current = inputs_of(
                row_items(workspace, receipt.row, row), receipt.row, receipt.target, receipt.identity.platform
            )
            if all(current.get(key) == value for key, value in receipt.inputs.items() if not key.startswith("target:")):
                return [_prompt_detail(loaded, receipt, result) for result in results[:_MOST_PROMPTS]]
    return [PromptDetail(result, result.first.context) for result in results[:_MOST_PROMPTS] if result.first]


def _prompt_detail(loaded: LoadedTarget, receipt: Receipt, result: PromptResult) -> PromptDetail:
    anchor = loaded.anchor(receipt.identity.platform) if receipt.judgement.against == "anchor" else None
    prompt = (anchor or loaded.oracle.golden).prompts[result.index]
    output = next((Output.restored(each) for each in receipt.outputs if each.index == result.index), None)
    lead = prompt.text or "..." + "".join(f"<{token}>" for token in prompt.prompt_ids[-16:])
    lead = lead if len(lead) <= _MOST_CHARACTERS else "..." + lead[-_MOST_CHARACTERS:]
    texts = [f"<{token}>" if text is None else text for token, text in prompt.output]
    position = result.first.position if result.first else len(texts)
    before, after = lead + "".join(texts[:position]), "".join(texts[position + 1 :])
    problems = [each for each in receipt.judgement.problems if each.prompt == result.index]
    problems = problems or [
        each for each in receipt.judgement.problems if (each.case, each.prompt) == (result.case, None)
    ]
    if output is None:
        return PromptDetail(result, before, after, problems=problems)
    errors = errors_of(loaded.oracle, {result.index: output})
    drifts = [errors.drift(slice(at, at + 1)) or 0 for at in range(len(errors.positions))] if result.drift else []
    listed = _candidates(loaded, result.index, prompt.ids, result.first, output) if result.first else []
    return PromptDetail(result, before, after, listed, drifts, problems)


def _candidates(loaded: LoadedTarget, index: int, ids: list[int], first: Divergence, output: Output) -> list[Candidate]:
    """Return the likeliest tokens at a divergence. A receipt has log-probabilities only along the oracle's output."""
    at, oracle = first.position, loaded.oracle
    if oracle.golden.prompts[index].ids[:at] != ids[:at] or at >= len(output.ids):
        return []
    expected, own = oracle_candidates(oracle, index, ids[:at]), candidates(output.top_ids[at], output.top_logprobs[at])
    if not expected and not own:
        return []
    chosen = [token for token in (first.expected, first.actual) if token is not None]
    shown = list(dict.fromkeys([*list(expected or own)[:_MOST_CANDIDATES], *chosen]))
    texts = token_texts(loaded.job.workspace, loaded.job.row.model, set(shown) - oracle.texts.keys()) | oracle.texts
    return [Candidate(token, texts.get(token), expected.get(token), own.get(token)) for token in shown]
