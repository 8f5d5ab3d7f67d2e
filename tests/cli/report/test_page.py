"""The HTML report in a real browser."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from parity.cli.report.data import report_data
from parity.cli.report.page import html_report
from parity.kernels.files import read_contract
from parity.store.ledger.receipts import find, to_stored
from parity.store.records.codec import now
from parity.store.records.kernel_report import CaseRun, KernelReport, Machine, RoleRun, Samples
from parity.store.workspace.root import Workspace
from testkit.hidden_states import RecordingModel


@pytest.fixture
def visit(browser, troubled):
    def open_report(**settings):
        troubled.parity("report", "--html", "report.html", expect=0)
        page, url = browser.new_page(**settings), (troubled.root / "report.html").as_uri()
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(url)
        assert events == [url]
        return page

    return open_report


def test_the_matrix_findings_and_failure_are_shown(visit, troubled):
    page = visit()
    chips = {name: page.inner_text(f'[data-target="tiny/{name}"] .chip') for name in ("dump", "old", "mine", "rocm")}
    assert chips == {"dump": "dump passing", "old": "old stale", "mine": "mine failing", "rocm": "rocm not-run"}
    assert "parity review" in page.inner_text("#findings") and "first seen" in page.inner_text("#findings")
    assert "position 3" in page.inner_text(".exhibit h4") and page.is_visible(".exhibit mark")
    assert "99%" in page.inner_text(".candidates tr:has(.actual)")
    bars = page.locator(".drift").first.locator("i")
    assert bars.count() == 8 and bars.nth(3).get_attribute("class") == "over"
    assert bars.nth(3).bounding_box()["y"] < page.locator(".drift hr").first.bounding_box()["y"]
    assert page.locator("#history .run").count() == 3


def test_a_model_s_text_stays_text(visit):
    page = visit()
    assert page.locator("script, img").count() == 0
    assert "</script><img src=x onerror=alert(1)>" in page.inner_text(".exhibit .text")
    assert "\\x1b[31m" in page.inner_text("#findings blockquote")


def test_it_fits_a_phone_and_follows_dark_mode(visit):
    page = visit(viewport={"width": 360, "height": 740}, color_scheme="dark")
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    red = "name => parseInt(getComputedStyle(document.body)[name].slice(4))"
    assert page.evaluate(red, "backgroundColor") < 40 and page.evaluate(red, "color") > 200


def test_kernel_timings_are_drawn_with_their_intervals(browser, shipped, team):
    """No GPU is needed to draw them, so the samples are made up."""
    data = report_data(Workspace(shipped.root))
    times = {"baseline": [20.0] * 100, "candidate": [8.0] * 10 + [10.0] * 80 + [12.0] * 10}
    roles = {role: RoleRun({"case": CaseRun([], Samples(1, [], samples, []))}) for role, samples in times.items()}
    contract, machine = read_contract(Workspace(shipped.root), "hgemm"), Machine("sm_90", {}, {})
    report = KernelReport(1, "hgemm", now(), "cuda", contract, "", {}, machine, 0, 1, ["case"], roles, [], [], "pass")
    receipt = replace(find(Workspace(team.root), team.run()["receipt"]).receipt, kernel=report)
    data.targets[0] = dataclasses.replace(data.targets[0], latest=to_stored(receipt))

    (page := browser.new_page()).set_content(html_report(data))

    assert "10.0 µs (8.0–12.0)" in page.inner_text("#timings") and "2.00x" in page.inner_text("#timings")
    bar, interval = (page.locator(f".timing {part}").last.bounding_box() for part in ("i", "u"))
    assert interval["x"] < bar["x"] + bar["width"] < interval["x"] + interval["width"]


def test_beyond_the_most_urgent_targets_the_page_is_brief_and_still_complete(visit, monkeypatch):
    monkeypatch.setattr("parity.cli.report.data.MOST_DETAILED", 1)
    page = visit()
    assert page.locator("#history table").count() == 1 and "position 3" in page.inner_text(".exhibit h4")
    page.click("text=2 more targets")
    assert "tiny dump 1 pass" in page.inner_text("#history")

    monkeypatch.setattr("parity.cli.report.data.MOST_DETAILED", 0)
    page = visit()
    assert "position 3" in page.inner_text("#failures") and "parity show" in page.inner_text("#failures")
    assert page.locator(".exhibit").count() == 0 and page.locator(".target .failing").count() == 1


def test_the_error_by_layer_is_plotted_and_changes_no_status(visit, troubled, tiny_model, tmp_path):
    states = RecordingModel(tiny_model, "float32", "head-mapping", 1).hidden_states(list(range(10, 30)))
    np.savez(tmp_path / "states.npz", **states, **{"<img src=x>": np.ones(1)})
    troubled.parity("layers", "compare", "tiny", tmp_path / "states.npz", "--html", tmp_path / "own.html", expect=1)
    page = visit()
    assert page.inner_text('[data-target="tiny/dump"] .chip') == "dump passing"
    for url in (page.url, (tmp_path / "own.html").as_uri()):
        page.goto(url)
        assert page.inner_text("[data-layers] h3") == "tiny: layers.1.attention is the first part to go wrong"
        assert "<img src=x>" in page.inner_text("[data-layers]") and page.locator("img").count() == 0
        bar, limit = (page.locator(f'[data-stage="layers.1"] .over{each}').bounding_box() for each in ("", " + b"))
        assert bar["y"] < limit["y"] and page.locator(".by-layer .over").count() == 1
        assert [each.get_attribute("data-stage") for each in page.locator(".absent").all()] == ["norm", "logits"]
