"""The HTML report: one file, with no script and no request to the network."""

import math
from collections import Counter
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from parity.host import words
from parity.host.console import escaped
from parity.report import charts, judgement, matrix
from parity.report.data import ReportData

_MOST_URGENT_FIRST = ("failing", "stale", "passing", "not-run")


def _as_text(value: Any) -> Any:
    """Spell out characters that are invisible or would reverse the text around them. Jinja escapes the markup."""
    return escaped(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _percent(logprob: float) -> float:
    return 100 * math.exp(min(logprob, 0))


def html_report(report: ReportData) -> str:
    templates = Environment(
        loader=PackageLoader("parity.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(charts=charts, judgement=judgement, matrix=matrix, words=words, percent=_percent)
    by_row: dict[str, list[Any]] = {row.row: [] for row in report.overview.rows}
    for each in report.targets:
        by_row[each.row.row].append(each)
    return templates.get_template("report.html").render(
        report=report,
        rows=sorted(report.overview.rows, key=lambda row: _MOST_URGENT_FIRST.index(row.status)),
        statuses=_MOST_URGENT_FIRST,
        by_row=by_row,
        counts=Counter(row.status for row in report.overview.rows),
        backends=[name for name in ("cpu", "cuda", "rocm") if any(each.backend == name for each in report.targets)],
    )
