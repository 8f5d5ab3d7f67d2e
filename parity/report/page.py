"""The HTML report: one file, with no script and no request to the network."""

import math
from collections import Counter
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from parity.host import words
from parity.host.console import escaped
from parity.report import charts, judgement, layers, matrix
from parity.report.data import MOST_DETAILED, MOST_URGENT_FIRST, ReportData
from parity.schema.layers import LayerComparison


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
        loader=PackageLoader("parity.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, judgement=judgement, layers=layers, matrix=matrix, words=words)
    environment.globals.update(percent=_percent, streaks=_streaks)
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
