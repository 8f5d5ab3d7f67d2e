"""The HTML pages, each of which is one file with no script and no request to the network.

A chart's marks are placed in percent of its size.
"""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from parity.cli.report import layers, matrix, result
from parity.cli.report.data import MOST_DETAILED, MOST_URGENT_FIRST, ReportData
from parity.store.host import words
from parity.store.host.console import escaped
from parity.store.records.kernel_report import Samples
from parity.store.records.layers import LayerComparison
from parity.store.records.receipt import Receipt
from parity.store.workspace.row_kind import kind_of

_DECADES = 6
_MOST_LABELS = 12


def _as_text(value: Any) -> Any:
    """Spell out characters that are invisible or would reverse the text around them. Jinja escapes the markup."""
    return escaped(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _percent(logprob: float) -> float:
    return 100 * math.exp(min(logprob, 0))


def _streaks(verdicts: list[str]) -> list[tuple[str, int]]:
    """Return each verdict with the number of runs in a row that gave it."""
    return [(verdict, len(list(runs))) for verdict, runs in groupby(verdicts)]


def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("parity.cli.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(layers=layers, matrix=matrix, result=result, view=result.ResultView, words=words)
    environment.globals.update(percent=_percent, streaks=_streaks)
    environment.globals.update(drift_chart=drift_chart, layer_chart=layer_chart, timing_charts=timing_charts)
    return environment


def comparison_page(comparison: LayerComparison) -> str:
    return templates().get_template("layers_page.html").render(each=comparison)


def html_report(report: ReportData) -> str:
    by_row: dict[str, list[Any]] = {row.row: [] for row in report.overview.rows}
    for each in report.targets:
        by_row[each.row.row].append(each)
    return (
        templates()
        .get_template("report.html")
        .render(
            report=report,
            rows=sorted(report.overview.rows, key=lambda row: MOST_URGENT_FIRST.index(row.status)),
            statuses=MOST_URGENT_FIRST,
            by_row=by_row,
            most_detailed=MOST_DETAILED,
            counts=Counter(row.status for row in report.overview.rows),
            backends=[name for name in ("cpu", "cuda", "rocm") if any(each.backend == name for each in report.targets)],
        )
    )


@dataclass(frozen=True, slots=True)
class DriftChart:
    """Drift by position on a logarithmic scale, since a bug may exceed its limit a thousand times."""

    heights: list[float]
    limit: float | None
    limit_height: float
    top: float
    bottom: float


def drift_chart(drifts: list[float], receipt: Receipt) -> DriftChart:
    limit = next((check.limit for check in receipt.judgement.checks if check.name == "drift"), None)
    values = [value for value in (*drifts, limit) if value] or [1.0]
    top = math.floor(math.log10(max(values))) + 1
    bottom = max(math.ceil(math.log10(min(values))) - 1, min(top - _DECADES, math.floor(math.log10(limit or 1)) - 1))

    def height(value: float | None) -> float:
        return round(max(0, 100 * (math.log10(value) - bottom) / (top - bottom)), 1) if value else 0

    return DriftChart([height(value) for value in drifts], limit, height(limit), 10.0**top, 10.0**bottom)


@dataclass(frozen=True, slots=True)
class LayerChart:
    """Relative errors on a logarithmic scale, between two powers of ten."""

    bottom: int
    top: int
    labels: dict[str, str]
    """By stage. A deep model has room for only some."""

    def height(self, error: float) -> float:
        share = (math.log10(error) - self.bottom) / (self.top - self.bottom) if error else 0
        return round(100 * min(max(share, 0), 1), 1)

    @property
    def ticks(self) -> list[tuple[float, float]]:
        return [(10.0**power, self.height(10.0**power)) for power in range(self.bottom, self.top + 1)]


def layer_chart(comparison: LayerComparison) -> LayerChart:
    limits = [tensor.limit for tensor in comparison.tensors] or [0.1]
    largest = max([*limits, *(max(tensor.error, tensor.accumulated) for tensor in comparison.tensors)])
    bottom = min(math.floor(math.log10(min(limits))) - 2, -2)
    layers = [stage for stage in comparison.stages if stage.startswith("layers.")]
    labels = {stage: stage.partition(".")[2] for stage in layers[:: math.ceil(len(layers) / _MOST_LABELS)]}
    ends = {comparison.stages[0]: "in", comparison.stages[-1]: "out"}
    return LayerChart(bottom, min(math.ceil(math.log10(largest)), 1), labels | ends)


@dataclass(frozen=True, slots=True)
class Interval:
    """The median of a kernel's times, with their 5th and 95th percentiles, in microseconds."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, time: Samples) -> "Interval":
        cuts = statistics.quantiles(time.samples, n=20, method="inclusive")
        return cls(cuts[0], time.median, cuts[-1])


@dataclass(frozen=True, slots=True)
class TimingChart:
    case: str
    roles: dict[str, Interval]
    speedup: float | None

    def share(self, microseconds: float) -> float:
        return round(100 * microseconds / max(interval.high for interval in self.roles.values()), 1)


def timing_charts(receipt: Receipt) -> list[TimingChart]:
    return [
        TimingChart(each.case, {role: Interval.of(time) for role, time in each.roles.items()}, each.speedup)
        for each in kind_of(receipt).timings(receipt)
    ]
